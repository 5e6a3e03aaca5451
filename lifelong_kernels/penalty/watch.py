"""A cheap test of whether the argument lists that were made for the last step still hold."""

from operator import is_
from typing import Any

from torch import Tensor

from .. import shards

# Parameters, objects to be compared by identity, and anything to be compared by value.
Observation = tuple[list[Tensor], list[Any], Any]


class Watch:
    """Notices a parameter that is replaced, moved, cast, grown, frozen or unfrozen."""

    def __init__(self) -> None:
        self._sharded = False
        self._objects: list[Any] = []
        self._values: Any = None

    def _look(self, params: list[Tensor], objects: list[Any], values: Any) -> tuple[list[Any], Any]:
        parts = [*map(shards.local, params)] if self._sharded else params
        kinds = [part.dtype for part in parts], [param.requires_grad for param in params]
        return parts + objects, ([*map(Tensor.data_ptr, parts)], kinds, values)

    def remember(self, params: list[Tensor], objects: list[Any], values: Any) -> None:
        self._sharded = any(map(shards.is_sharded, params))
        self._objects, self._values = self._look(params, objects, values)

    def unchanged(self, params: list[Tensor], objects: list[Any], values: Any) -> bool:
        if len(params) + len(objects) != len(self._objects):
            return False
        objects, values = self._look(params, objects, values)
        return all(map(is_, objects, self._objects)) and values == self._values
