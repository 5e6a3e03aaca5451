"""EWC and MAS: the mean over samples of a gradient's square, or of its absolute value.

Each sample's gradient is `cotangent[n] . d output[n] / d theta`. The estimators differ only in the
cotangent and the power.
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..execution.predictions import masked
from ..execution.readers import Forward
from . import general_path
from .batches import Batch
from .cotangents import Cotangents, Objective
from .estimation import Measurement, measuring
from .likelihoods import Scores, declared_likelihood
from .passes import Run
from .per_sample import fast_path

log = logging.getLogger("lifelong_kernels")


def ewc(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    labels: str = "true",
    likelihood: str | None = None,
    log_prob: Callable[[nn.Module, Any], Tensor] | None = None,
    split: bool = False,
    max_samples: int | None = None,
    generator: torch.Generator | None = None,
    group: Any = None,
) -> dict[str, Tensor]:
    """The diagonal Fisher information, `mean_n (d log p(y_n | x_n) / d theta)**2`.

    Args:
        forward: `(model, batch) -> logits` or `(logits, targets)`, with samples along dimension 0
            and classes along the last. A sample's positions are summed; target -100 is ignored.
        labels: "true", "predicted" (the most likely class), "sampled" (from the model, using
            `generator`), or "expected" (all classes, weighted by probability: the exact Fisher).
        likelihood: "softmax" or "bernoulli". By default multi-hot targets mean Bernoulli.
        log_prob: `(model, batch) -> [samples]`, instead of the three above, for any likelihood.
        split: Promises that each tensor in a batch has a row for each sample, so that samples can
            be run alone with a `forward` or `log_prob` of your own.
        max_samples: Stop after this many, over all ranks.
        group: The process group whose ranks hold different data. DDP and FSDP2 models imply it.
    """
    if log_prob is not None and (forward or likelihood or labels != "true"):
        raise ValueError("log_prob replaces forward, labels and likelihood; pass it alone")
    likelihood = declared_likelihood(model, likelihood)
    scores = Scores(likelihood, labels, generator) if log_prob is None else lambda _: _ones
    with measuring(model, log_prob or forward, split, group) as measurement:
        return _mean(measurement, measurement.rounds(batches, max_samples, "EWC"), scores, power=2)


def mas(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    split: bool = False,
    max_samples: int | None = None,
    group: Any = None,
) -> dict[str, Tensor]:
    """Memory Aware Synapses, `mean_n |d ||f(x_n)||**2 / d theta|`. The arguments are `ewc`'s."""
    with measuring(model, forward, split, group) as measurement:
        rounds = measurement.rounds(batches, max_samples, "MAS")
        return _mean(measurement, rounds, lambda _: _doubled, power=1)


def _mean(
    measurement: Measurement,
    rounds: Iterable[Batch | None],
    objective_for: Callable[[Batch], Objective],
    power: int,
) -> dict[str, Tensor]:
    weights = measurement.weights
    sums, count = weights.sums(), len(weights.params)
    for batch in filter(None, rounds):
        objective = objective_for(batch)
        if rest := fast_path.add(sums, power, batch, objective, weights):
            if batch.size > 1:
                log.info("%d of %d parameters take the general path", len(rest), count)
            general_path.add(sums, power, batch, objective, rest)
    totals = sums.over_ranks().items()
    return measurement.named({param: total.div_(measurement.samples) for param, total in totals})


def _doubled(run: Run) -> Cotangents:
    output = masked(run.scratch, run.taken)
    if output.dtype != torch.float16:
        return Cotangents.single(output.mul_(2))
    # The gradients of large outputs would overflow, so they go back at a size near 1.
    scale = 2.0 ** max(int(output.norm(torch.inf).frexp().exponent), 0)
    return Cotangents.single(output.div_(scale), weight=2 * scale)


def _ones(run: Run) -> Cotangents:
    output = run.scratch
    if output.numel() != len(output):
        raise ValueError(
            f"log_prob must give one number for each sample, not {tuple(output.shape)}"
        )
    return Cotangents.single(masked(output.fill_(1), run.taken))
