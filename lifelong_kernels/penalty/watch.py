"""A cheap test of whether the argument lists that were made for the last step still hold."""

from operator import is_
from typing import Any

from torch import Tensor

from .. import shards


class Watch:
    """Notices a parameter that is replaced, moved, cast, grown, frozen or unfrozen, and a change in
    whatever else the caller passes as `facts`."""

    def __init__(self) -> None:
        self._sharded = False
        self._parts: list[Tensor] = []
        self._facts: Any = None

    def _look(self, params: list[Tensor], facts: Any) -> tuple[list[Tensor], Any]:
        parts = [*map(shards.local, params)] if self._sharded else params
        memory = [*map(Tensor.data_ptr, parts)], [part.nbytes for part in parts]
        return parts, (memory, [param.requires_grad for param in params], facts)

    def remember(self, params: list[Tensor], facts: Any) -> None:
        self._sharded = any(map(shards.is_sharded, params))
        self._parts, self._facts = self._look(params, facts)

    def unchanged(self, params: list[Tensor], facts: Any) -> bool:
        if len(params) != len(self._parts):
            return False
        parts, facts = self._look(params, facts)
        return all(map(is_, parts, self._parts)) and facts == self._facts
