"""Finds out why shrinking does the work that the penalty should do."""

from collections.abc import Iterator

import torch

from .._checks import is_trainable
from .._compat import peft
from ..distributed import sharding
from ..penalty import Penalty
from ..penalty.kronecker import KroneckerTerm

_NEGLIGIBLE = 1e-3  # of the mean importance. Any useful floor is higher.
_LEARNING_RATE = "the learning rate is too high for the penalty to hold the weights; lower it"


def likely_causes(penalty: Penalty, off_anchor: bool) -> str:
    """Describes what lets the KL grow whatever the strength is. All ranks must call it."""
    return ". Also, ".join(_penalty_problems(penalty, off_anchor)) or _LEARNING_RATE


def _penalty_problems(penalty: Penalty, off_anchor: bool) -> Iterator[str]:
    if not penalty.usage.applied:
        yield "no optimizer applies the penalty; pass it as penalty=, or attach it"
    rows, terms = penalty.summary(), penalty.terms
    moved = [name for name, row in rows.items() if name not in terms and row.drift]
    if moved and not penalty.holds_statistics:
        yield (
            f"running statistics such as {moved[0]!r} have drifted, which no penalty stops; "
            "call penalty.hold_statistics()"
        )
    if free := unprotected_names(penalty):
        yield (
            f"nothing protects {free[0]!r} (weights that train unprotected: {len(free)}); "
            "consolidate or freeze them"
        )
    if _lacks_floor(penalty) or any(map(_is_undamped, penalty.term_set().kronecker.values())):
        yield (
            "the importance has no floor, so more strength only moves the learning into weights "
            "whose importance is near zero; consolidate with floor=0.05"
        )
    if penalty.term_set().low_rank.keys() - penalty.term_set().diagonal.keys():
        yield (
            "the weights have moved in directions that the low-rank terms leave free; lower the "
            "learning rate, raise rank=, or consolidate with low_rank_floor=0.05"
        )
    if off_anchor:
        yield (
            "the penalty pulls toward an anchor that is not the budget's reference; consolidate "
            "with online=True"
        )


def unprotected_names(penalty: Penalty) -> list[str]:
    """The names of the trainable parameters that no term covers."""
    terms, names = penalty.term_set(), penalty.parameter_names()
    covered = {*terms.entries}.union(*map(peft.lora_parameters, terms.kronecker))
    return [name for param, name in names.items() if is_trainable(param) and param not in covered]


def _is_undamped(term: KroneckerTerm) -> bool:
    factors = [factor for part in term.parts for factor in (part.inputs, part.outputs)]
    damped = all(factor.rest.min() > 0.1 * factor.diagonal().mean() for factor in factors)
    return not (damped or any(part.floor for part in term.parts))


@torch.no_grad()
def _lacks_floor(penalty: Penalty) -> bool:
    """Whether some weight's diagonal importance is negligible. All ranks must call it."""
    terms, total, least = penalty.term_set().diagonal, 0.0, torch.inf
    for param, term in terms.items():
        group, importance = sharding.ShardGroup.of(param), sharding.local(term.importance).real
        total += group.reduce(importance.sum().double()).item()
        lowest = importance.min() if importance.numel() else importance.new_full((), torch.inf)
        least = min(least, group.reduce(lowest.double(), "MIN").item())
    return least * sum(param.numel() for param in terms) <= _NEGLIGIBLE * total
