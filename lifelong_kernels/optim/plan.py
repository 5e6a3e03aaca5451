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


def _column(entries: Sequence[Any], absent: Any) -> list[Any]:
    """One of an op's lists, which is empty if no member has an entry."""
    if all(entry is None for entry in entries):
        return []
    return [absent if entry is None else entry for entry in entries]


class Batch:
    """The members that share one op call: all groups, on one device."""

    def __init__(
        self,
        op: Callable[..., None],
        moments: Sequence[str],
        members: list[Member],
        places: Mapping[int, int],
    ) -> None:
        self.home = shards.Home.of(members[0].param)
        self.params = [member.param for member in members]
        sizes = Counter(member.group for member in members)
        self.groups, self._sizes = list(sizes), list(sizes.values())
        self._op = op
        self._parts = [*map(shards.local, self.params)]
        self._positions = [member.position for member in members]
        self._sharded = any(map(shards.is_sharded, self.params))
        self._complete = all(param.grad is not None for param in self.params)
        self._penalty = [
            _column(
                [m.penalty and shards.local(getattr(m.penalty, name)) for m in members], ops.ABSENT
            )
            for name in ("importance", "anchor")
        ]
        self._places = [
            _column([places[id(m.state[key])] if key in m.state else None for m in members], 0)
            for key in (*moments, CORRECTION, STEP)
        ]

    def step(self, held: list[Any]) -> ops.Step:
        """`held` is the optimizer's state as one list, which starts with `ops.ABSENT`."""
        if self._sharded:
            held = [*map(shards.local, held)]
        *moments, corrections, steps = [[held[i] for i in places] for places in self._places]
        return ops.Step(
            self._op, self._parts, [*moments, *self._penalty, corrections, steps], self._sizes
        )

    def select(self, grads: list[Any]) -> list[Tensor]:
        """This batch's gradients, out of those of all the optimizer's parameters."""
        if len(grads) != len(self._positions):
            grads = [grads[position] for position in self._positions]
        if self._sharded:
            pairs = zip(grads, self.params, strict=True)
            grads = [g if g is None else shards.part_for(g, param) for g, param in pairs]
        return grads if self._complete else ops.as_list(grads)

    def here(self, flag: Any) -> Tensor | None:
        """One of GradScaler's numbers, on this device. With no gradients at all, it passes a 0."""
        return flag.to(self.home.device) if isinstance(flag, Tensor) else None

    def squared_norm(self, grads: list[Tensor], scale: Tensor | None, backend: str) -> Tensor:
        present = grads if self._complete else [g for g in grads if g is not ops.ABSENT]
        if not present:
            return torch.zeros((), dtype=torch.float64, device=self.home.device)
        return self.home.reduce(
            ops.squared_norm(present, grad_scale=self.here(scale), backend=backend)
        )


def batches(
    op: Callable[..., None], moments: Sequence[str], members: list[Member], held: list[Any]
) -> list[Batch]:
    places = {id(value): place for place, value in enumerate(held)}
    homes = shards.by_home(member.param for member in members).values()
    return [Batch(op, moments, [members[i] for i in positions], places) for positions in homes]
