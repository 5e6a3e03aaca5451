"""A cheap test of whether the argument lists that were made for the last step still hold."""

from operator import is_
from typing import Any

from torch import Tensor, nn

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


class ModelWatch:
    """A Watch on a whole model, which also notices a module or parameter that comes or goes."""

    def __init__(self, model: nn.Module, facts: Any) -> None:
        self._tables = [table for m in model.modules() for table in (m._modules, m._parameters)]
        self._kept = list(model.modules())  # so that their ids are not reused
        self._params: list[Tensor] = list(model.parameters())
        self._watch = Watch()
        self._watch.remember(self._params, self._with_members(facts))

    def _with_members(self, facts: Any) -> Any:
        return [id(member) for table in self._tables for member in table.values()], facts

    def unchanged(self, facts: Any) -> bool:
        return self._watch.unchanged(self._params, self._with_members(facts))
