"""EWC and MAS: the mean over samples of a gradient's square, or of its absolute value.

Each sample's gradient is `cotangent[n] . d output[n] / d theta`. The estimators differ only in the
cotangent and the power.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import forwards, loop
from .batched import BatchedPath
from .forwards import Forward
from .survey import Batch, masked, surveying

LABELS = ("true", "predicted", "sampled", "expected")
MAX_PASSES = 4096  # backward passes for one batch, with labels="expected"


def ewc(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    labels: str = "true",
    log_prob: Callable[[nn.Module, Any], Tensor] | None = None,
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
        log_prob: `(model, batch) -> [samples]`, instead of `forward` and `labels`, for likelihoods
            other than softmax.
        max_samples: Stop after this many, over all ranks.
        group: The process group whose ranks hold different data. DDP and FSDP2 models imply it.
    """
    if labels not in LABELS:
        raise ValueError(f"labels must be one of {LABELS}, not {labels!r}")
    if log_prob is not None and (forward is not None or labels != "true"):
        raise ValueError("log_prob replaces forward and labels; pass it alone")
    scores: Callable[[Batch], loop.Cotangents] = _ones
    if log_prob is None:
        scores = partial(_softmax_scores, labels=labels, generator=generator, guessed=not forward)
    forward = log_prob or forward or forwards.default
    return _mean(model, batches, forward, scores, 2, max_samples, group, "EWC")


def mas(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    max_samples: int | None = None,
    group: Any = None,
) -> dict[str, Tensor]:
    """Memory Aware Synapses, `mean_n |d ||f(x_n)||**2 / d theta|`. The arguments are `ewc`'s."""

    forward = forward or forwards.default
    return _mean(model, batches, forward, _doubled, 1, max_samples, group, "MAS")


def _mean(
    model: nn.Module,
    batches: Iterable[Any],
    forward: Forward,
    cotangents_of: Callable[[Batch], loop.Cotangents],
    power: int,
    max_samples: int | None,
    group: Any,
    label: str,
) -> dict[str, Tensor]:
    with surveying(model, group) as survey:
        sums = survey.zeros()
        batched = BatchedPath(sums, power)
        for batch in survey.batches(batches, forward, max_samples, label):
            output, cotangents = batch.result.output, cotangents_of(batch)
            if rest := batched.add(output, cotangents):
                rerun = partial(forwards.run, forward, survey.model)
                loop.add({p: sums[p] for p in rest}, power, batch.data, output, cotangents, rerun)
            del batch, output, cotangents
        count = survey.total(survey.samples)
        return survey.named({p: survey.replicas.reduce(s).div_(count) for p, s in sums.items()})


def _single(cotangent: Tensor) -> loop.Cotangents:
    return loop.Cotangents(1, lambda samples: iter([cotangent[samples]]))


def _doubled(batch: Batch) -> loop.Cotangents:
    output = masked(batch.result.output.detach().clone(), batch.taken)
    # In float16 the gradients of large outputs would overflow, so they go back at a size near 1.
    exponent = int(output.abs().max().frexp().exponent) if output.dtype == torch.float16 else 0
    scale = 2.0 ** max(exponent, 0)
    return _single(output.div_(scale) if scale > 1 else output)._replace(weight=2 * scale)


def _ones(batch: Batch) -> loop.Cotangents:
    output = batch.result.output
    if output.numel() != len(output):
        raise ValueError(
            f"log_prob must give one number for each sample, not {tuple(output.shape)}"
        )
    return _single(masked(torch.ones_like(output), batch.taken))


def _softmax_scores(
    batch: Batch, labels: str, generator: torch.Generator | None, guessed: bool
) -> loop.Cotangents:
    """The gradient of `log softmax(logits)[y]` is `onehot(y) - p`."""
    logits, taken = batch.result.output.detach(), batch.taken
    if logits.dim() < 2 or logits.shape[-1] < 2:
        raise ValueError("the output has no classes to take a softmax over; pass log_prob=")
    if guessed and logits.dim() > 2:
        raise ValueError(
            f"an output of shape {tuple(logits.shape)} has several predictions a sample; pass "
            "forward=lk.causal_lm, or a forward that returns (logits, targets) with classes last"
        )
    p = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    if labels == "expected":
        return _every_class(p, taken, logits.dtype)
    if labels == "true":
        classes = _true_classes(batch.result)
    else:
        classes = logits.argmax(-1) if labels == "predicted" else _draw(p, taken, generator)
    score = p.neg_().scatter_add_(-1, classes[..., None], p.new_ones(*classes.shape, 1))
    return _single(masked(score, taken).to(logits.dtype))


def _true_classes(result: forwards.Result) -> Tensor:
    output, targets = result
    if targets is None:
        raise ValueError(
            "labels='true' needs numeric targets, which the batch lacks; try labels='sampled'"
        )
    if targets.shape != output.shape[:-1]:
        raise ValueError(
            f"targets of shape {tuple(targets.shape)} are not a class for each row of the output, "
            f"of shape {tuple(output.shape)}; for other likelihoods pass log_prob="
        )
    classes = targets.long()
    if (
        ((classes != targets) | (classes < 0) | (classes >= output.shape[-1]))
        .logical_and(classes != forwards.IGNORED)
        .any()
    ):
        raise ValueError(f"targets must be classes from 0 to {output.shape[-1] - 1}, or -100")
    return classes.clamp(min=0)


def _draw(p: Tensor, taken: Tensor | None, generator: torch.Generator | None) -> Tensor:
    """One uniform number for each position that counts, so batching does not change the draws."""
    chosen = torch.ones(p.shape[:-1], dtype=torch.bool, device=p.device)
    chosen = masked(chosen, taken)
    source = generator.device if generator else "cpu"
    uniform = p.new_zeros(chosen.shape)
    uniform[chosen] = torch.rand(int(chosen.sum()), generator=generator, device=source).to(p)
    classes = torch.searchsorted(p.cumsum(-1), uniform[..., None], right=True)
    return classes.squeeze(-1).clamp_(max=p.shape[-1] - 1)


def _every_class(p: Tensor, taken: Tensor | None, dtype: torch.dtype) -> loop.Cotangents:
    """A pass for each position and class. In expectation, positions have no cross terms."""
    weights = masked(p.sqrt(), taken).flatten(1)
    if weights.shape[1] > MAX_PASSES:
        raise ValueError(
            f"labels='expected' would take {weights.shape[1]} backward passes for each batch, and "
            f"the limit is {MAX_PASSES}; labels='sampled' has the same expectation"
        )
    classes = p.shape[-1]

    def cotangents(samples: slice) -> Iterator[Tensor]:
        own = p[samples].reshape(len(p[samples]), -1, classes)
        for index in range(weights.shape[1]):
            position, label = divmod(index, classes)
            score = torch.zeros_like(own)
            score[:, position] = -own[:, position]
            score[:, position, label] += 1
            score[:, position] *= weights[samples, index, None]
            yield score.reshape(p[samples].shape).to(dtype)

    return loop.Cotangents(weights.shape[1], cotangents)
