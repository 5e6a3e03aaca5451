"""EWC and MAS: the mean over samples of a gradient's square, or of its absolute value.

Sample n's gradient is `grad_output[n] . d output[n] / d theta`. The two estimators differ only in
`grad_output` and in the power.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..execution.predictions import masked
from ..execution.readers import Forward
from ..execution.weights import Sums
from . import general_path
from .batches import Batch
from .estimation import Estimation, estimating
from .likelihoods import LogLikelihood, declared_likelihood
from .passes import ForwardPass, GradOutputs, Objective
from .per_sample import fast_path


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
    """Elastic Weight Consolidation's importance: the diagonal of the Fisher information.

    That is `mean_n (d log p(y_n | x_n) / d theta)**2`, as if each sample ran alone. The model runs
    in evaluation mode, and is left as it was. Most models need one backward pass for each batch,
    and some one for each sample. After `logging.basicConfig(level="INFO")`, the log tells why.

    Args:
        model: The model. It may be wrapped by DDP, FSDP2, PEFT or `torch.compile`.
        batches: An iterable of batches of old data. A batch is `(x, y)`, a tensor, a mapping of
            keyword arguments and `labels`, or whatever `forward` takes.
        forward: `lk.causal_lm`, or any `(model, batch) -> logits` or `(logits, targets)`, with
            samples along dimension 0 and classes along the last. A sample's positions are summed,
            and a target of -100 is ignored.
        labels: "true", "predicted" (the most likely class), "sampled" (from the model), or
            "expected" (all classes, weighted by probability: the exact Fisher).
        likelihood: "softmax", "bernoulli", or "gaussian" for outputs that are no logits, such as
            embeddings. By default multi-hot targets mean Bernoulli, and others softmax.
        log_prob: `(model, batch) -> [samples]`, for any other likelihood. It takes the place of
            `forward`, `labels` and `likelihood`.
        split: Promises that each tensor in a batch has a row for each sample, so that samples can
            be run alone with your own `forward` or `log_prob`.
        max_samples: Stop after this many samples, over all ranks.
        generator: The source of the draws for `labels="sampled"`.
        group: The process group whose ranks hold different data. DDP and FSDP2 models imply it.

    Returns:
        `{name: importance}` for each trainable parameter, for `Penalty.consolidate`. Each tensor
        has its parameter's shape and sharding, in at least float32.

    Raises:
        TypeError: If `batches` is a single tensor or mapping.
        ValueError: If no sample counts, the targets do not suit the output, the samples of a batch
            interact and cannot be run alone, or a gradient is not finite.

    Example:
        >>> model = torch.nn.Linear(4, 3)
        >>> batches = [(torch.randn(8, 4), torch.randint(3, (8,)))]
        >>> lk.ewc(model, batches)["weight"].shape
        torch.Size([3, 4])
    """
    if log_prob is not None and (forward or likelihood or labels != "true"):
        raise ValueError("log_prob replaces forward, labels and likelihood; pass it alone")
    builtin = LogLikelihood(declared_likelihood(model, likelihood), labels, generator)
    objective_for = builtin.objective_for if log_prob is None else lambda _: _output_itself
    with estimating("EWC", model, log_prob or forward, split, group) as estimation:
        totals = _summed_power(estimation, batches, max_samples, objective_for, power=2)
        divisor = estimation.samples * builtin.divisor(estimation.ranks)
        return estimation.by_name({param: total.div_(divisor) for param, total in totals.items()})


def mas(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    split: bool = False,
    max_samples: int | None = None,
    group: Any = None,
) -> dict[str, Tensor]:
    """Memory Aware Synapses' importance: how much each weight moves the size of the output.

    That is `mean_n |d ||f(x_n)||**2 / d theta|`, as if each sample ran alone. It needs no labels.

    Args:
        model: The model. It runs in evaluation mode, and is left as it was.
        batches: An iterable of batches of old data, as for `lk.ewc`.
        forward: As for `lk.ewc`. Targets only mark the positions that count.
        split: Promises that each tensor in a batch has a row for each sample.
        max_samples: Stop after this many samples, over all ranks.
        group: The process group whose ranks hold different data. DDP and FSDP2 models imply it.

    Returns:
        `{name: importance}` for each trainable parameter, for `Penalty.consolidate`.

    Raises:
        TypeError: If `batches` is a single tensor or mapping.
        ValueError: If no sample counts, the samples of a batch interact and cannot be run alone,
            or a gradient is not finite.

    Example:
        >>> model = torch.nn.Linear(4, 3)
        >>> sorted(lk.mas(model, [torch.randn(8, 4)]))
        ['bias', 'weight']
    """
    with estimating("MAS", model, forward, split, group) as estimation:
        totals = _summed_power(estimation, batches, max_samples, lambda _: _squared_norm, power=1)
        divisor = estimation.samples
        return estimation.by_name({param: total.div_(divisor) for param, total in totals.items()})


def _summed_power(
    estimation: Estimation,
    batches: Iterable[Any],
    max_samples: int | None,
    objective_for: Callable[[Batch], Objective],
    power: int,
) -> dict[Tensor, Tensor]:
    sums = estimation.weights.sums()
    for batch in filter(None, estimation.rounds(batches, max_samples, needs_full_trace)):
        add_powers(estimation, sums, power, batch, objective_for(batch), estimation.weights.params)
    return sums.over_ranks()


def add_powers(
    estimation: Estimation,
    sums: Sums,
    power: int,
    batch: Batch,
    objective: Objective,
    params: list[Tensor],
) -> None:
    """Adds `|gradient| ** power` of each sample to `sums`. The batch's node hooks see it once."""
    if not batch.path.fast:
        return general_path.add(sums, power, batch, objective, params)
    if left_out := fast_path.add(sums, power, batch, objective, params):
        _log_left_out(estimation, left_out)
        plain = replace(batch, node_hooks=lambda _: ())
        general_path.add(sums, power, plain, objective, [p for p in params if p in left_out])


def needs_full_trace(run: ForwardPass) -> str:
    return run.trace.lost_at and f"no batch-dimension rule covers this use of {run.trace.lost_at}"


def _log_left_out(estimation: Estimation, left_out: dict[Tensor, str]) -> None:
    names = defaultdict(list)
    for param, reason in left_out.items():
        names[reason].append(estimation.weights.names[param])
    for reason, group in names.items():
        listed = ", ".join(map(repr, group[:3])) + ", ..." * (len(group) > 3)
        estimation.log_general_path(f"{len(group)} parameter(s) ({listed}) take", reason)


def _squared_norm(run: ForwardPass) -> GradOutputs:
    """MAS's objective, whose gradient is twice the output."""
    output = masked(run.scratch, run.mask)
    if output.dtype != torch.float16:
        return GradOutputs.single(output.mul_(2))
    # The gradients of large outputs would overflow float16, so we scale the output to about 1.
    scale = 2.0 ** max(int(output.norm(torch.inf).frexp().exponent), 0)
    return GradOutputs.single(output.div_(scale), scale=2 * scale)


def _output_itself(run: ForwardPass) -> GradOutputs:
    """The objective for `log_prob`, whose output is the log-likelihood already."""
    if run.scratch.numel() != len(run.scratch):
        shape = tuple(run.scratch.shape)
        raise ValueError(
            f"log_prob must give one number for each sample, not {shape}; sum the rest"
        )
    return GradOutputs.single(masked(run.scratch.fill_(1), run.mask))
