"""The general path, which is the definition: a forward and a backward pass for each sample."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ..execution.weights import Sums
from .batches import Batch
from .passes import Objective
from .per_sample.factors import add_power


def add(
    sums: Sums, power: int, batch: Batch, objective: Objective, params: Sequence[Tensor]
) -> None:
    """Adds `|gradient| ** power` of each sample to the sums of these parameters."""

    def consume(scale: float, param: Tensor, grad: Tensor) -> None:
        total = sums[param]  # on another device than `grad` if the forward pass moved the weight
        add_power(total, (grad.abs() if grad.is_complex() else grad).to(total), power, scale)

    for run in batch.backward_passes(objective, whole=False):
        run.backward_to_params(params, partial(consume, run.scale))
