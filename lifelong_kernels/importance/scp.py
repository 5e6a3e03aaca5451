"""SCP: the mean over directions of the squared gradient of the data set's mean output."""

from collections.abc import Iterable
from functools import partial
from itertools import chain
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed import sharding
from ..distributed.ranks import Ranks
from ..execution.predictions import Prediction, masked
from ..execution.readers import Forward
from ..execution.weights import Sums, new_sum
from .batch_cache import epochs
from .batches import Batch
from .estimation import Estimation, estimating
from .passes import ForwardPass, GradOutputs

# A gradient is summed over all the data before it is squared, so each direction needs its own sum.
# One epoch serves as many directions as have sums that fit in these bytes.
EPOCH_BYTES = 8 << 20


def scp(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    slices: int = 100,
    split: bool = False,
    max_samples: int | None = None,
    generator: torch.Generator | None = None,
    group: Any = None,
) -> dict[str, Tensor]:
    """Sliced Cramér Preservation's importance: how much each weight moves the mean output.

    That is `mean_l (d (xi_l . phi) / d theta)**2`. `phi` is the mean output over all samples, or
    over all valid positions if the targets mark positions. The `xi_l` are random unit vectors.

    Args:
        model: The model. It runs in evaluation mode, and is left as it was.
        batches: An iterable of batches of old data, as for `lk.ewc`. It is read once.
        forward: As for `lk.ewc`. Targets only mark the positions that count.
        slices: The number of directions `xi_l`. Each costs a backward pass for each batch. If
            `phi` has no more elements than that, its basis vectors give the exact limit.
        split: Promises that each tensor in a batch has a row for each sample.
        max_samples: Stop after this many samples, over all ranks.
        generator: The source of the directions.
        group: The process group whose ranks hold different data. DDP and FSDP2 models imply it.

    Returns:
        `{name: importance}` for each trainable parameter, for `Penalty.consolidate`.

    Raises:
        TypeError: If `batches` is a single tensor or mapping.
        ValueError: If no sample counts, the output's size changes between batches, the samples of
            a batch interact and cannot be run alone, or a gradient is not finite.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> lk.scp(model, [torch.randn(8, 4)])["bias"]
        tensor([0.5000, 0.5000])
    """
    if slices < 1:
        raise ValueError(f"slices must be at least 1, not {slices}")
    with estimating("SCP", model, forward, split, group) as estimation:
        ranks, rounds = estimation.ranks, estimation.rounds(batches, max_samples)
        first = next(rounds)
        width = max(ranks.gather_numbers(_width(first.first_pass.prediction) if first else 0))
        directions = _directions(width, slices, generator, ranks)
        totals = {param: new_sum(sharding.local(param)) for param in estimation.weights.params}
        # Under FSDP2 every reduce-scatter goes into one set of sums, so an epoch has one direction.
        sharded = any(map(sharding.is_sharded, totals))
        size = sum(total.nbytes for total in totals.values())
        chunks = directions.split(1 if sharded else max(EPOCH_BYTES // size, 1))
        data = epochs(filter(None, chain([first], rounds)), len(chunks), batches)
        for chunk, epoch in zip(chunks, data, strict=True):
            _add_epoch(totals, chunk, epoch, estimation)
        return estimation.by_name({p: total.div_(len(directions)) for p, total in totals.items()})


def _width(prediction: Prediction) -> int:
    """The number of elements of `phi`."""
    shape = prediction.output.shape
    return prod(shape[1:]) if prediction.counted is None else shape[-1]


def _directions(width: int, slices: int, generator: torch.Generator | None, ranks: Ranks) -> Tensor:
    if width <= slices:
        return torch.eye(width, dtype=torch.float64, device="cpu")
    device = generator.device if generator else "cpu"
    drawn = torch.randn(slices, width, generator=generator, device=device, dtype=torch.float32)
    drawn *= (ranks.rank == 0) / drawn.norm(dim=1, keepdim=True)
    ranks.reduce(drawn)  # so all ranks take the directions of rank 0
    return drawn


def _add_epoch(
    totals: dict[Tensor, Tensor], directions: Tensor, epoch: Iterable[Batch], estimation: Estimation
) -> None:
    """Adds the squared gradient along each of these directions to the totals."""
    weights, positions = estimation.weights, 0
    sums = [weights.sums(signed=True) for _ in directions]
    for batch in epoch:
        positions += sum(batch.positions[n] for n in batch.samples)
        for run in batch.backward_passes(partial(_projections, directions), whole=batch.path.fast):
            run.backward_to_params(weights.params, partial(_add, sums[run.index]), additive=True)
    positions = sum(estimation.ranks.gather_numbers(positions))
    for gradients in sums:
        for param, gradient in gradients.over_ranks().items():
            mean = gradient.div_(positions)
            mean = mean.abs() if mean.is_complex() else mean
            totals[param].addcmul_(mean, mean)


def _projections(directions: Tensor, run: ForwardPass) -> GradOutputs:
    """The objective: for each direction, the sum of its dot products with the output's rows."""
    if _width(run.prediction) != directions.shape[1]:
        raise ValueError(
            "the size of the output changes between batches; for sequences, pass a forward that "
            "returns (output, targets) with a target for each position"
        )
    shape, mask = run.prediction.output.shape, run.mask
    directions = directions.to(run.prediction.output)
    rows = shape.numel() // directions.shape[1]
    tensors = (masked(direction.repeat(rows, 1).view(shape), mask) for direction in directions)
    return GradOutputs(len(directions), tensors)


def _add(sums: Sums, param: Tensor, grad: Tensor) -> None:
    total = sums[param]
    total.add_(grad.to(total.device))
