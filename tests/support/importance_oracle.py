"""EWC, MAS and SCP by their definitions, with each sample run alone on a copy of the model."""

import copy

import pytest
import torch
import torch.nn.functional as F

import lifelong_kernels as lk

each_estimator = pytest.mark.parametrize(
    "method", [lk.ewc, lk.mas, lk.scp], ids=["ewc", "mas", "scp"]
)


def classify(model, sample):
    return model(sample[0]), sample[1]


def single_samples(*batches):
    """Splits batches, which are tuples of tensors, into batches of one sample."""
    return [one for batch in batches for one in zip(*(t.split(1) for t in batch), strict=True)]


def log_softmax(rows, targets):
    return -F.cross_entropy(rows, targets, reduction="sum")


def reference_importance(
    method, model, samples, predict=classify, log_prob=log_softmax, training=False
):
    """The importance that `method` should return. SCP is taken along the basis vectors.

    `predict(model, sample)` returns the rows of the output that count, and their targets.
    """

    def gradients(sample, value):
        copied = copy.deepcopy(model).train(training)
        value(*predict(copied, sample)).backward()
        trainable = ((name, p) for name, p in copied.named_parameters() if p.requires_grad)
        return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trainable}

    def mean(values):
        return {name: sum(each[name] for each in values) / len(values) for name in values[0]}

    def raised(values, power):
        return {name: value.abs() ** power for name, value in values.items()}

    if method is lk.ewc:
        return mean([raised(gradients(sample, log_prob), 2) for sample in samples])
    if method is lk.mas:
        return mean([raised(gradients(s, lambda rows, _: rows.square().sum()), 1) for s in samples])
    shapes = [predict(copy.deepcopy(model), sample)[0].shape for sample in samples]
    share = len(samples) / sum(shape[0] for shape in shapes)
    slices = [
        mean([gradients(s, lambda rows, _, c=c: rows[:, c].sum() * share) for s in samples])
        for c in range(shapes[0][1])
    ]
    return mean([raised(each, 2) for each in slices])


def assert_importance_close(actual, expected, tolerance=1e-9):
    """The tolerance is relative to each tensor's largest value.

    A small absolute tolerance is added for tensors that are zero but for rounding error.
    """
    assert actual.keys() == expected.keys()
    floor = max(total.max() for total in expected.values()) * 1e-9
    for name, total in expected.items():
        error = (actual[name].cpu() - total).abs().max()
        assert error <= tolerance * (total.max() + floor / tolerance**0.5) + floor * 1e-3, name
