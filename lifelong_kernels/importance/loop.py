"""The general path, which is the definition: a forward and a backward pass for each sample."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from .batches import Batch, Objective, passes
from .factors import add_power
from .weights import Sums


def add(
    sums: Sums, power: int, batch: Batch, objective: Objective, params: Sequence[Tensor]
) -> None:
    def consume(weight: float, param: Tensor, grad: Tensor) -> None:
        total = sums[param]
        add_power(total, grad.abs() if grad.is_complex() else grad.to(total.dtype), power, weight)

    for sample in batch.apart():
        cotangents = objective(first := sample())
        for run, cotangent, keep in passes(first, sample, cotangents):
            run.gradients(cotangent, params, partial(consume, cotangents.weight), keep)
            del cotangent
        del cotangents  # which is as large as the logits
