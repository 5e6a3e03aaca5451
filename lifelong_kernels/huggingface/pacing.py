"""Chooses how much a Budget measures, and how often, from the size of a training step.

Sizes are in tokens for each rank, or in samples if the batches have no tokens. The clock plays no
part, so that a resumed run repeats the original.
"""

from collections.abc import Mapping
from math import ceil
from typing import Any, NamedTuple

from torch import Tensor

from ..budget import Budget
from ..execution import trees

PROBE_TOKENS = 256  # fewer would not be faster, as each forward pass has a fixed cost
PROBE_POSITIONS = 64  # fewer predictions would measure mostly noise
_STEP_OVER_PROBE = 32  # a step costs 2 or 3 forward passes, so measuring adds 1% to 1.5%
_MAX_INTERVAL = 16  # steps; the strength could not follow training with rarer measurements


class _Unit(NamedTuple):
    least_allowance: int  # what each step may spend on measuring, however small the step is
    tiny_step: int  # a smaller step is so noisy that each one measures, whatever that costs


_TOKENS, _SAMPLES = _Unit(64, 512), _Unit(16, 0)


def tokens_in(batch: Any) -> int:
    """The number of token ids in a batch or a row, padding included."""
    keys = (
        [key for key in batch if str(key).endswith("input_ids")]
        if isinstance(batch, Mapping)
        else []
    )
    return sum(
        batch[key].numel() if isinstance(batch[key], Tensor) else len(batch[key]) for key in keys
    )


def size_of(batch: Any) -> int:
    """A batch's tokens, or else its samples."""
    lengths = (len(tensor) for tensor in trees.leaves(batch) if tensor.dim())
    return tokens_in(batch) or next(lengths, 0)


def set_pace(budget: Budget, step_size: int) -> None:
    """Sets the budget's probes and interval, given this rank's step. All ranks must call it."""
    reference = budget.reference
    ranks, batches = reference.ranks, reference.batches
    step_size = sum(ranks.gather_numbers(step_size)) // ranks.size
    unit = _TOKENS if any(map(tokens_in, batches)) else _SAMPLES
    allowance = max(step_size // _STEP_OVER_PROBE, unit.least_allowance)
    # A rank takes whole batches, so more ranks than batches save nothing.
    size = sum(map(size_of, batches)) / min(ranks.size, len(batches))
    least = max(allowance, PROBE_TOKENS if unit is _TOKENS else 0)
    probes = budget.split_into(min(int(size / least), sum(reference.positions) // PROBE_POSITIONS))
    every = min(ceil(size / probes / allowance), _MAX_INTERVAL)
    budget.every = 1 if step_size < unit.tiny_step else max(every, 1)
    budget.adaptive = True
