"""EWC's objective: the gradient of a sample's log-likelihood with respect to the output."""

from collections.abc import Iterator
from functools import partial
from math import prod

import torch
from torch import Tensor, nn

from .._compat.modules import unwrap
from ..distributed.ranks import Ranks
from ..execution.packing import IGNORED
from ..execution.predictions import PUT_CLASSES_LAST, Prediction, masked
from ..execution.readers import config_value
from ..execution.variance import OutputVariance
from .batches import Batch
from .passes import ForwardPass, GradOutputs, Objective

LABELS = ("true", "predicted", "sampled", "expected")
LIKELIHOODS = (None, "softmax", "bernoulli", "gaussian")
MAX_PASSES = 4096  # backward passes for one batch, with labels="expected"
_CHUNK = 1 << 20  # logits that are cast to float32 at a time


class LogLikelihood:
    """For softmax and Bernoulli alike the gradient is `y - p`, where `y` is one-hot for a class.

    A Gaussian's is `(y - f) / variance`. The variance is known only after the last batch, so the
    objective leaves it out, and the sum of squared gradients must be divided by `divisor`.
    """

    def __init__(self, likelihood: str | None, labels: str, generator: torch.Generator | None):
        if labels not in LABELS:
            raise ValueError(f"labels must be one of {LABELS}, not {labels!r}")
        if likelihood == "gaussian" and labels == "predicted":
            raise ValueError(
                "a Gaussian's gradient is zero at the predicted value; pass labels='sampled'"
            )
        self._likelihood, self._labels, self._generator = likelihood, labels, generator
        self._variance = OutputVariance()

    def objective_for(self, batch: Batch) -> Objective:
        """Draws the batch's random numbers now, so that all its passes sample the same labels."""
        prediction = batch.first_pass.prediction
        self._likelihood = resolve_likelihood(self._likelihood, prediction)
        objective = {"bernoulli": _bernoulli, "gaussian": _gaussian}.get(self._likelihood or "")
        if objective is _gaussian:
            self._variance.add(prediction, batch.samples[-1] + 1)
        draws: dict[int, Tensor] = {}
        if self._labels == "sampled":
            # One number for each prediction that counts, so batching does not change the draws.
            shape = prediction.output.shape
            rows = prod(shape[1:-1]) if prediction.counted is None else 1
            each = rows * (shape[-1] if objective and len(shape) > 1 else 1)
            sizes = [batch.positions[n] * each for n in batch.samples]
            source = self._generator.device if self._generator else "cpu"
            uniform = torch.rand(sum(sizes), generator=self._generator, device=source)
            drawn = uniform < 0.5 if objective is _gaussian else uniform
            draws = dict(zip(batch.samples, drawn.split(sizes), strict=True))
        return partial(objective or _softmax, self._labels, draws)

    def divisor(self, ranks: Ranks) -> float:
        """What the objectives have left out of a squared gradient. All ranks must call it, once."""
        if self._likelihood != "gaussian":
            return 1.0
        # A `y` from the model lies one standard deviation from `f`, which cancels one variance.
        return self._variance.over_ranks(ranks) ** (2 if self._labels == "true" else 1)


def declared_likelihood(model: nn.Module, likelihood: str | None) -> str | None:
    """The likelihood that the user names, or else the model's configuration. None if neither."""
    if likelihood not in LIKELIHOODS:
        raise ValueError(f"likelihood must be one of {LIKELIHOODS}, not {likelihood!r}")
    problem = config_value(unwrap(model), "problem_type")
    return likelihood or ("bernoulli" if problem == "multi_label_classification" else None)


def resolve_likelihood(likelihood: str | None, prediction: Prediction) -> str | None:
    """`likelihood`, or else the one that the targets show. Raises if the output does not suit it.

    None stands for a softmax that was not declared, which the next batch may still overrule.
    """
    if (likelihood := likelihood or _infer_likelihood(prediction)) in ("bernoulli", "gaussian"):
        return likelihood
    shape = tuple(prediction.output.shape)
    if len(shape) < 2 or shape[-1] < 2:
        raise ValueError(
            f"an output of shape {shape} has no classes to take a softmax over; pass "
            "likelihood='bernoulli' for a single logit, or 'gaussian' for a number"
        )
    if not prediction.classes_last:
        raise ValueError(
            f"it is unclear where an output of shape {shape} has its classes; {PUT_CLASSES_LAST}"
            ". For an output that has no classes, pass likelihood='gaussian'"
        )
    return likelihood


def _infer_likelihood(prediction: Prediction) -> str | None:
    """Bernoulli for multi-hot targets, and None for classes."""
    output, targets = prediction.output, prediction.targets
    if targets is None or targets.shape != output.shape or output.dim() < 2 or output.shape[-1] < 2:
        return None
    hot = targets == 1
    binary = (hot | (targets == 0) | (targets == IGNORED)).all()
    if binary and all((hot.sum(dim) > 1).any() for dim in (1, -1)):  # wherever the classes lie
        return "bernoulli"
    raise ValueError(
        f"targets of the output's shape, {tuple(targets.shape)}, could be one class or several, or "
        "numbers; pass likelihood='softmax', 'bernoulli' or 'gaussian', or log_prob= for another"
    )


def _targets(run: ForwardPass) -> Tensor:
    if run.prediction.targets is None:
        raise ValueError(
            "labels='true' needs numeric targets, which the batch lacks; try labels='sampled'"
        )
    return run.prediction.targets


def _place_draws(run: ForwardPass, draws: dict[int, Tensor], shape: torch.Size) -> Tensor:
    """A tensor of `shape` with each sample's draws at its positions that count."""
    places = masked(run.scratch.new_ones(shape, dtype=torch.bool), run.mask)
    numbers = torch.cat([draws[n] for n in run.samples]).to(places.device)
    return numbers.new_zeros(shape).masked_scatter_(places, numbers)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _softmax(labels: str, draws: dict[int, Tensor], run: ForwardPass) -> GradOutputs:
    """Overwrites the logits with their gradient, a few rows at a time, to save memory."""
    logits = run.scratch
    if labels == "expected":
        return _every_class(logits.softmax(-1, dtype=_wide(logits.dtype)), run.mask, logits.dtype)
    if labels == "sampled":
        given = _place_draws(run, draws, logits.shape[:-1])
    else:
        given = _true_labels(run) if labels == "true" else logits.argmax(-1)
    rows = logits.view(-1, logits.shape[-1])
    height = max(_CHUNK // rows.shape[1], 1)
    labels_by_chunk = given.reshape(len(rows), -1).split(height)
    for chunk, y in zip(rows.split(height), labels_by_chunk, strict=True):
        p = chunk.softmax(-1, dtype=_wide(chunk.dtype))
        if labels == "sampled":
            y = torch.searchsorted(p.cumsum(-1), y.to(p), right=True).clamp_(max=p.shape[1] - 1)
        if y.shape == p.shape:  # soft targets
            chunk.copy_(y - p * y.sum(-1, keepdim=True))
        else:
            chunk.copy_(p.neg_().scatter_add_(-1, y, p.new_ones(y.shape)))
    return GradOutputs.single(masked(logits, run.mask))


def _true_labels(run: ForwardPass) -> Tensor:
    targets, shape = _targets(run), run.prediction.output.shape
    if targets.shape == shape:
        return _probabilities(targets)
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


def _probabilities(targets: Tensor) -> Tensor:
    if not ((targets >= 0) & (targets <= 1)).all():
        raise ValueError("targets of the output's shape must lie from 0 to 1; else pass log_prob=")
    return targets


def _bernoulli(labels: str, draws: dict[int, Tensor], run: ForwardPass) -> GradOutputs:
    logits, targets = run.scratch, run.prediction.targets
    if targets is not None and targets.squeeze().shape == logits.squeeze().shape:
        targets = targets.reshape(logits.shape)
    known = masked(torch.ones_like(logits, dtype=torch.bool), run.mask)
    if targets is not None and targets.shape == logits.shape:
        known &= targets != IGNORED
    elif labels == "true":
        raise ValueError(
            f"likelihood='bernoulli' needs a target for each logit, {tuple(logits.shape)}, not "
            f"{tuple(_targets(run).shape)}"
        )
    p = logits.to(_wide(logits.dtype)).sigmoid()
    if labels == "expected":
        return _every_output(masked((p * (1 - p)).sqrt(), known).to(logits.dtype))
    if labels == "true":
        assert targets is not None
        y = _probabilities(masked(targets.clone(), known))
    else:
        y = logits > 0 if labels == "predicted" else _place_draws(run, draws, logits.shape) < p
    return GradOutputs.single(masked(logits.copy_(y.to(p) - p), known))


def _gaussian(labels: str, draws: dict[int, Tensor], run: ForwardPass) -> GradOutputs:
    """`y - f`, which for a `y` from the model is in units of the standard deviation."""
    output = run.scratch
    if labels == "expected":
        return _every_output(masked(torch.ones_like(output), run.mask))
    if labels == "sampled":
        # Random signs have the covariance of normal draws, and give a less noisy estimate.
        signs = output.copy_(_place_draws(run, draws, output.shape)).mul_(2).sub_(1)
        return GradOutputs.single(masked(signs, run.mask))
    if (targets := _targets(run)).squeeze().shape != output.squeeze().shape:
        raise ValueError(
            f"likelihood='gaussian' needs a target for each output, {tuple(output.shape)}, not "
            f"{tuple(targets.shape)}; for an output with no targets, pass labels='sampled'"
        )
    residuals = output.copy_(targets.reshape(output.shape) - output)
    return GradOutputs.single(masked(residuals, run.mask))


def _check_passes(passes: int) -> int:
    if passes > MAX_PASSES:
        raise ValueError(
            f"labels='expected' would take {passes} backward passes for each batch, and the limit "
            f"is {MAX_PASSES}; labels='sampled' has the same expectation"
        )
    return passes


def _every_class(p: Tensor, mask: Tensor | None, dtype: torch.dtype) -> GradOutputs:
    """The exact Fisher, from a pass for each position and class.

    Positions are labelled independently, so their cross terms vanish in expectation.
    """
    rows = p.view(len(p), -1, p.shape[-1])
    weights = masked(p.sqrt(), mask).view_as(rows)

    def scores() -> Iterator[Tensor]:
        for position in range(rows.shape[1]):
            for label in range(rows.shape[2]):
                score = torch.zeros_like(rows)
                score[:, position] = -rows[:, position]
                score[:, position, label] += 1
                score[:, position] *= weights[:, position, label, None]
                yield masked(score.view_as(p), mask).to(dtype)

    return GradOutputs(_check_passes(p[0].numel()), scores())


def _every_output(deviations: Tensor) -> GradOutputs:
    """The exact Fisher, from a pass for each output with the standard deviation of its gradient."""
    indices = torch.arange(deviations[0].numel(), device=deviations.device).view_as(deviations[0])
    passes = _check_passes(indices.numel())
    return GradOutputs(passes, (deviations * (indices == index) for index in range(passes)))
