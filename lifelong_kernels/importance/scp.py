"""SCP: the mean over directions of the squared gradient of the data set's mean output."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from math import prod
from tempfile import SpooledTemporaryFile
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed import sharding
from ..execution.predictions import Prediction, masked
from ..execution.readers import Forward
from ..execution.weights import Sums, zeros
from .batch_cache import SPOOL_BYTES, Spool
from .batches import Batch
from .cotangents import Cotangents
from .estimation import Measurement, measuring
from .passes import Run

# The square is taken of a sum over all the data, so each direction in flight holds one gradient.
# As many share a pass as fit in these bytes.
PASS_BYTES = 8 << 20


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
    """Sliced Cramér Preservation, `mean_l (d (xi_l . phi) / d theta)**2`.

    `phi` is the mean output over all samples, or over all their valid positions if the targets mark
    positions. The `xi_l` are `slices` random unit vectors from `generator`, or the basis vectors,
    which give the exact limit, if there are no more of them. The other arguments are `ewc`'s.
    """
    if slices < 1:
        raise ValueError(f"slices must be at least 1, not {slices}")
    with (
        measuring(model, forward, split, group) as measurement,
        SpooledTemporaryFile(SPOOL_BYTES) as file,
    ):
        rounds = measurement.rounds(batches, max_samples, "SCP")
        first = next(rounds)
        outputs = max(measurement.ranks.each(_outputs(first.prediction) if first else 0))
        directions = _directions(outputs, slices, generator, measurement)
        importances = {param: zeros(sharding.local(param)) for param in measurement.weights.params}
        # Under FSDP2 all ranks scatter into one set of sums.
        sharded = any(map(sharding.is_sharded, importances))
        size = sum(total.nbytes for total in importances.values())
        groups = directions.split(1 if sharded else max(PASS_BYTES // size, 1))

        spool = Spool(None if isinstance(batches, list | tuple) else file)
        stream: Iterable[Batch] = filter(None, chain([first], rounds))
        for index, chosen in enumerate(groups):
            if len(groups) > 1:
                stream = spool.again() if index else spool.keeping(stream)
            _add_pass(importances, chosen, stream, measurement)
        return measurement.named(
            {p: total.div_(len(directions)) for p, total in importances.items()}
        )


def _outputs(prediction: Prediction) -> int:
    """The length of `phi`."""
    shape = prediction.output.shape
    return prod(shape[1:]) if prediction.counted is None else shape[-1]


def _directions(
    outputs: int, slices: int, generator: torch.Generator | None, measurement: Measurement
) -> Tensor:
    if outputs <= slices:
        return torch.eye(outputs, dtype=torch.float64)
    source = generator.device if generator else "cpu"
    drawn = torch.randn(slices, outputs, generator=generator, device=source, dtype=torch.float32)
    drawn *= (measurement.ranks.rank == 0) / drawn.norm(dim=1, keepdim=True)
    measurement.ranks.reduce(drawn)  # so all take the first rank's
    return drawn


def _add_pass(
    importances: dict[Tensor, Tensor],
    directions: Tensor,
    stream: Iterable[Batch],
    measurement: Measurement,
) -> None:
    sums = [measurement.weights.sums(signed=True) for _ in directions]
    positions = 0
    for batch in stream:
        positions += sum(batch.positions[n] for n in batch.members)
        for make in [batch.whole] if batch.together else batch.apart():
            _add_gradients(sums, directions, make, measurement.weights.params)
    positions = sum(measurement.ranks.each(positions))
    for own in sums:
        for param, total in own.over_ranks().items():
            mean = total.div_(positions)
            mean = mean.abs() if mean.is_complex() else mean
            importances[param].addcmul_(mean, mean)


def _add_gradients(
    sums: list[Sums], directions: Tensor, make: Callable[[], Run], params: list[Tensor]
) -> None:
    first = make()
    if _outputs(first.prediction) != directions.shape[1]:
        raise ValueError(
            "the size of the output changes between batches; for sequences, pass a forward that "
            "returns (output, targets) with a target for each position"
        )
    shape, taken = first.prediction.output.shape, first.taken
    rows = (shape.numel() // directions.shape[1], 1)
    directions = directions.to(first.prediction.output)
    each = (masked(direction.repeat(rows).view(shape), taken) for direction in directions)
    for own, run in zip(sums, Cotangents(len(sums), each).aimed(first, make), strict=False):
        run.gradients(params, partial(_add, own), linear=True)


def _add(sums: Sums, param: Tensor, grad: Tensor) -> None:
    sums[param].add_(grad)
