"""The likelihood and the curvature that `protect` uses."""

from typing import Any

from torch import Tensor, nn

from .._compat import peft
from ..execution import config_value
from ..importance import kronecker
from ..penalty import Penalty

FLOOR, DAMPING, RANK = 0.05, 0.3, 32
# A low-rank term on shorter rows saves little memory, and leaves few directions free to learn in.
MIN_WIDTH = 2 * RANK + 1


def default_likelihood(model: nn.Module) -> str | None:
    """Gaussian for a model that Hugging Face trains as a regression, as a reward model is."""
    classifies = type(peft.base_model(model)).__name__.endswith("Classification")
    problem = config_value(model, "problem_type")
    one_score = classifies and not problem and config_value(model, "num_labels") == 1
    return "gaussian" if problem == "regression" or one_score else None


def consolidate(penalty: Penalty, batches: list[Any], **options: Any) -> None:
    """Adds the curvature of all that trains, from `lk.kronecker`.

    Labels are sampled from the model, as that Fisher is the curvature of the KL. Terms that the
    penalty has already keep their curvature, and are anchored at the current weights.
    """
    settings: Any = {"labels": "sampled", "rank": RANK, "damping": DAMPING, "min_width": MIN_WIDTH}
    found = kronecker(penalty.model, batches, **settings, **options)
    # Damping acts as a floor for LoRA's terms, and an explicit one doubles their cost in a step.
    floor = FLOOR if any(isinstance(entry, Tensor) for entry in found.values()) else 0.0
    penalty.consolidate(found, floor=floor, low_rank_floor=0.0, online=bool(penalty.terms))


def add_missing_floors(penalty: Penalty) -> None:
    """For a run with no budget, in which nothing else holds the free directions of low-rank terms.

    The floors are anchored at the current weights.
    """
    terms = penalty.term_set()
    floors = {
        term.location.name: term.anchor.new_tensor(FLOOR * term.trace() / p.numel()).expand(p.shape)
        for p, term in terms.low_rank.items()
        if p not in terms.diagonal
    }
    if floors:
        penalty.consolidate(floors)
