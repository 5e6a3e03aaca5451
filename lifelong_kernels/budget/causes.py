"""Why a budget cannot be met."""

from collections.abc import Iterator

import torch

from .._compat import peft
from ..distributed import sharding
from ..penalty import BasePenalty
from ..penalty.diagonal import is_trained
from ..penalty.kronecker import LayerTerm
from ..penalty.names import Names

_FREE = 1e-3  # of the mean importance. Any useful floor lies above it.
LEARNING_RATE = "the learning rate is too high for any strength to hold the weights; lower it"


def in_the_penalty(penalty: BasePenalty, off_anchor: bool) -> Iterator[str]:
    """Each that applies. All ranks must call it."""
    if not penalty.applied:
        yield "no optimizer applies the penalty; pass it as penalty=, or attach it"
    rows, known = penalty.summary(), penalty.terms
    moved = [name for name, row in rows.items() if name not in known and row.drift]
    if moved and not penalty.holds_statistics:
        yield (
            f"running statistics such as {moved[0]!r} have drifted, which no penalty stops; "
            "call penalty.hold_statistics()"
        )
    if free := unprotected(penalty):
        yield (
            f"nothing protects {free[0]!r} (weights that train unprotected: {len(free)}); "
            "consolidate or freeze them"
        )
    if has_free_weights(penalty) or any(map(_has_free_directions, penalty.held[1].values())):
        yield (
            "the importance has no floor, so more strength only squeezes the learning into weights "
            "that it calls free; consolidate with floor=0.05"
        )
    if off_anchor:
        yield (
            "the penalty pulls toward an anchor that is not the budget's reference; consolidate "
            "with online=True"
        )


def unprotected(penalty: BasePenalty) -> list[str]:
    terms, layers = penalty.held
    covered = {*terms, *(param for layer in layers for param in peft.lora_parameters(layer))}
    places = Names(penalty.model).places
    return [place.name for p, place in places.items() if is_trained(p) and p not in covered]


def _has_free_directions(term: LayerTerm) -> bool:
    spectra = [own for part in term.parts for own in (part.inputs, part.outputs)]
    damped = all(own.rest.min() > 0.1 * own.diagonal().mean() for own in spectra)
    return not (damped or any(part.floor for part in term.parts))


@torch.no_grad()
def has_free_weights(penalty: BasePenalty) -> bool:
    """Whether the diagonal terms lack a floor. All ranks must call it."""
    terms, total, least = penalty.follow(), 0.0, torch.inf
    for param, term in terms.items():
        home, own = sharding.ShardGroup.of(param), sharding.local(term.importance).real
        total += home.reduce(own.sum().double()).item()
        lowest = own.min() if own.numel() else own.new_full((), torch.inf)
        least = min(least, home.reduce(lowest.double(), "MIN").item())
    return least * sum(param.numel() for param in terms) <= _FREE * total
