"""A cheap test of whether anything about a list of parameters has changed since the last step."""

from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from .. import shards

_PLAIN = {Tensor, nn.Parameter}
_dtype, _requires_grad = attrgetter("dtype"), attrgetter("requires_grad")


def fingerprint(params: list[Tensor]) -> list[Any]:
    """Differs once a parameter is replaced, moved, cast, grown, frozen or unfrozen.

    Whoever keeps a fingerprint must keep the parameters too, or their ids could be reused.
    """
    parts = params if _PLAIN.issuperset(map(type, params)) else list(map(shards.local, params))
    return [
        *map(id, parts),
        *map(Tensor.data_ptr, parts),
        *map(_dtype, parts),
        *map(_requires_grad, params),
    ]
