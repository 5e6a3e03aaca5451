"""The argument lists of a step, made once and reused until something about them changes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops, shards
from ..penalty.terms import Bound
from .state import CORRECTION, STEP


class Member(NamedTuple):
    """A parameter that takes part in the step."""

    position: int  # among all of the optimizer's parameters
    group: int
    param: Tensor
    state: Mapping[str, Tensor]
    penalty: Bound | None


def _column(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    if all(tensor is None for tensor in tensors):
        return []
    return [ops.ABSENT if tensor is None else shards.local(tensor) for tensor in tensors]


class Batch:
    """The members that share one op call: all groups, on one device."""

    def __init__(
        self, op: Callable[..., None], moments: Sequence[str], members: list[Member]
    ) -> None:
        self.home = shards.Home.of(members[0].param)
        self.params = [member.param for member in members]
        self._positions = [member.position for member in members]
        self._sharded = any(map(shards.is_sharded, self.params))
        self._complete = all(param.grad is not None for param in self.params)
        sizes = Counter(member.group for member in members)
        self.groups = list(sizes)
        columns = [
            *([member.state.get(key) for member in members] for key in moments),
            [member.penalty and member.penalty.importance for member in members],
            [member.penalty and member.penalty.anchor for member in members],
            *([member.state.get(key) for member in members] for key in (CORRECTION, STEP)),
        ]
        self.step = ops.Step(op, _column(self.params), [*map(_column, columns)], [*sizes.values()])

    def select(self, grads: list[Any]) -> list[Tensor]:
        """This batch's gradients, out of those of all the optimizer's parameters."""
        if len(grads) != len(self._positions):
            grads = [grads[position] for position in self._positions]
        if self._sharded:
            pairs = zip(grads, self.params, strict=True)
            grads = [g if g is None else shards.part_for(g, param) for g, param in pairs]
        return grads if self._complete else ops.as_list(grads)

    def squared_norm(self, grads: list[Tensor], backend: str) -> Tensor:
        present = grads if self._complete else [g for g in grads if g is not ops.ABSENT]
        if not present:
            return torch.zeros((), dtype=torch.float64, device=self.home.device)
        return self.home.reduce(ops.squared_norm(present, backend=backend))


def batches(op: Callable[..., None], moments: Sequence[str], members: list[Member]) -> list[Batch]:
    homes = shards.by_home(member.param for member in members)
    return [Batch(op, moments, [members[i] for i in positions]) for positions in homes.values()]
