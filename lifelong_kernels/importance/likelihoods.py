"""EWC's cotangents: the gradient of a sample's log-likelihood with respect to the output."""

from collections.abc import Iterator
from functools import partial
from math import prod

import torch
from torch import Tensor, nn

from ..distributed import sharding
from ..execution.packing import IGNORED
from ..execution.predictions import AS_POSITIONS, Prediction, masked
from .batches import Batch
from .cotangents import Cotangents, Objective
from .passes import Run

LABELS = ("true", "predicted", "sampled", "expected")
LIKELIHOODS = (None, "softmax", "bernoulli")
MAX_PASSES = 4096  # backward passes for one batch, with labels="expected"
_CHUNK = 1 << 20  # logits that are widened at a time


class Scores:
    """The gradient is `y - p` for both likelihoods, where `y` is one-hot for a class."""

    def __init__(self, likelihood: str | None, labels: str, generator: torch.Generator | None):
        if labels not in LABELS:
            raise ValueError(f"labels must be one of {LABELS}, not {labels!r}")
        self._likelihood, self._labels, self._generator = likelihood, labels, generator

    def __call__(self, batch: Batch) -> Objective:
        prediction = batch.prediction
        self._likelihood = resolve_likelihood(self._likelihood, prediction)
        bernoulli = self._likelihood == "bernoulli"
        draws: dict[int, Tensor] = {}
        if self._labels == "sampled":
            # One number for each prediction that counts, so batching does not change the draws.
            shape = prediction.output.shape
            rows = prod(shape[1:-1]) if prediction.counted is None else 1
            each = rows * (shape[-1] if bernoulli and len(shape) > 1 else 1)
            sizes = [batch.positions[n] * each for n in batch.members]
            source = self._generator.device if self._generator else "cpu"
            uniform = torch.rand(sum(sizes), generator=self._generator, device=source)
            draws = dict(zip(batch.members, uniform.split(sizes), strict=True))
        return partial(_bernoulli if bernoulli else _softmax, self._labels, draws)


def declared_likelihood(model: nn.Module, likelihood: str | None) -> str | None:
    """The user's, or else the one that the model's configuration names."""
    if likelihood not in LIKELIHOODS:
        raise ValueError(f"likelihood must be one of {LIKELIHOODS}, not {likelihood!r}")
    problem = getattr(getattr(sharding.unwrap(model), "config", None), "problem_type", None)
    return likelihood or ("bernoulli" if problem == "multi_label_classification" else None)


def resolve_likelihood(likelihood: str | None, prediction: Prediction) -> str | None:
    """That one, or else the one that the targets show. It raises if the output does not suit it."""
    if (likelihood := likelihood or _inferred(prediction)) != "bernoulli":
        _check_classes(prediction)
    return likelihood


def _inferred(prediction: Prediction) -> str | None:
    """None for softmax, which each batch shows anew."""
    output, targets = prediction.output, prediction.targets
    if targets is None or targets.shape != output.shape or output.dim() < 2 or output.shape[-1] < 2:
        return None
    hot = targets == 1
    binary = (hot | (targets == 0) | (targets == IGNORED)).all()
    if binary and all((hot.sum(dim) > 1).any() for dim in (1, -1)):  # wherever the classes lie
        return "bernoulli"
    raise ValueError(
        f"targets of the output's shape, {tuple(targets.shape)}, could be one class or several, or "
        "numbers; pass likelihood='softmax' or 'bernoulli', or log_prob= for another"
    )


def _check_classes(prediction: Prediction) -> None:
    shape = tuple(prediction.output.shape)
    if len(shape) < 2 or shape[-1] < 2:
        raise ValueError(
            "the output has no classes to take a softmax over; pass likelihood='bernoulli' for a "
            "single logit, or log_prob="
        )
    if not prediction.classes_last:
        raise ValueError(
            f"it is unclear where an output of shape {shape} has its classes; {AS_POSITIONS}"
        )


def _given(run: Run) -> Tensor:
    if run.prediction.targets is None:
        raise ValueError(
            "labels='true' needs numeric targets, which the batch lacks; try labels='sampled'"
        )
    return run.prediction.targets


def _uniform(run: Run, draws: dict[int, Tensor], shape: torch.Size) -> Tensor:
    """Each member's draws, at its positions that count."""
    places = masked(run.scratch.new_ones(shape, dtype=torch.bool), run.taken)
    numbers = torch.cat([draws[n] for n in run.members]).to(places.device)
    return numbers.new_zeros(shape).masked_scatter_(places, numbers)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _softmax(labels: str, draws: dict[int, Tensor], run: Run) -> Cotangents:
    """In the logits' own memory, a few rows at a time."""
    logits = run.scratch
    if labels == "expected":
        return _every_class(logits.softmax(-1, dtype=_wide(logits.dtype)), run.taken, logits.dtype)
    if labels == "sampled":
        given = _uniform(run, draws, logits.shape[:-1])
    else:
        given = _true(run) if labels == "true" else logits.argmax(-1)
    rows = logits.view(-1, logits.shape[-1])
    height = max(_CHUNK // rows.shape[1], 1)
    givens = given.reshape(len(rows), -1).split(height)
    for chunk, y in zip(rows.split(height), givens, strict=True):
        p = chunk.softmax(-1, dtype=_wide(chunk.dtype))
        if labels == "sampled":
            y = torch.searchsorted(p.cumsum(-1), y.to(p), right=True).clamp_(max=p.shape[1] - 1)
        if y.shape == p.shape:  # the share of each class
            chunk.copy_(y - p * y.sum(-1, keepdim=True))
        else:
            chunk.copy_(p.neg_().scatter_add_(-1, y, p.new_ones(y.shape)))
    return Cotangents.single(masked(logits, run.taken))


def _true(run: Run) -> Tensor:
    targets, shape = _given(run), run.prediction.output.shape
    if targets.shape == shape:
        return _shares(targets)
    if targets.shape != shape[:-1]:
        raise ValueError(
            f"targets of shape {tuple(targets.shape)} are not a class for each row of the output, "
            f"of shape {tuple(shape)}; for other likelihoods pass log_prob="
        )
    classes = targets.long()
    valid = (classes == targets) & (classes >= 0) & (classes < shape[-1])
    if not (valid if targets.is_floating_point() else valid | (classes == IGNORED)).all():
        raise ValueError(f"targets must be classes from 0 to {shape[-1] - 1}, or the integer -100")
    return classes.clamp(min=0)


def _shares(targets: Tensor) -> Tensor:
    if not ((targets >= 0) & (targets <= 1)).all():
        raise ValueError("targets of the output's shape must lie from 0 to 1; else pass log_prob=")
    return targets


def _bernoulli(labels: str, draws: dict[int, Tensor], run: Run) -> Cotangents:
    logits, targets = run.scratch, run.prediction.targets
    if targets is not None and targets.squeeze().shape == logits.squeeze().shape:
        targets = targets.reshape(logits.shape)
    known = masked(torch.ones_like(logits, dtype=torch.bool), run.taken)
    if targets is not None and targets.shape == logits.shape:
        known &= targets != IGNORED
    elif labels == "true":
        raise ValueError(
            f"likelihood='bernoulli' needs a target for each logit, {tuple(logits.shape)}, not "
            f"{tuple(_given(run).shape)}"
        )
    p = logits.to(_wide(logits.dtype)).sigmoid()
    if labels == "expected":
        return _every_logit(masked((p * (1 - p)).sqrt(), known).to(logits.dtype))
    if labels == "true":
        assert targets is not None
        y = _shares(masked(targets.clone(), known))
    else:
        y = logits > 0 if labels == "predicted" else _uniform(run, draws, logits.shape) < p
    return Cotangents.single(masked(logits.copy_(y.to(p) - p), known))


def _limited(passes: int) -> int:
    if passes > MAX_PASSES:
        raise ValueError(
            f"labels='expected' would take {passes} backward passes for each batch, and the limit "
            f"is {MAX_PASSES}; labels='sampled' has the same expectation"
        )
    return passes


def _every_class(p: Tensor, taken: Tensor | None, dtype: torch.dtype) -> Cotangents:
    """A pass for each position and class. In expectation, positions have no cross terms."""
    rows = p.view(len(p), -1, p.shape[-1])
    weights = masked(p.sqrt(), taken).view_as(rows)

    def scores() -> Iterator[Tensor]:
        for position in range(rows.shape[1]):
            for label in range(rows.shape[2]):
                score = torch.zeros_like(rows)
                score[:, position] = -rows[:, position]
                score[:, position, label] += 1
                score[:, position] *= weights[:, position, label, None]
                yield masked(score.view_as(p), taken).to(dtype)

    return Cotangents(_limited(p[0].numel()), scores())


def _every_logit(deviations: Tensor) -> Cotangents:
    """A pass for each logit, as the variance of `y - p` is `p (1 - p)` and they are independent."""
    indices = torch.arange(deviations[0].numel(), device=deviations.device).view_as(deviations[0])
    passes = _limited(indices.numel())
    return Cotangents(passes, (deviations * (indices == index) for index in range(passes)))
