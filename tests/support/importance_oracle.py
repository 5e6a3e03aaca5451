"""The oracle of the estimators: their definitions, with each sample run alone on a fresh model."""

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
    return [one for batch in batches for one in zip(*(t.split(1) for t in batch), strict=True)]


def log_softmax(rows, targets):
    return -F.cross_entropy(rows, targets, reduction="sum")


def reference_importance(
    method, model, samples, predict=classify, log_prob=log_softmax, training=False
):
    """`predict(model, sample)` gives the rows of the output that count, and their targets."""

    def gradients(sample, value):
        twin = copy.deepcopy(model).train(training)
        value(*predict(twin, sample)).backward()
        trainable = ((name, p) for name, p in twin.named_parameters() if p.requires_grad)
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
    """Relative to each tensor's largest, unless that is only the rounding of an exact zero."""
    assert actual.keys() == expected.keys()
    floor = max(total.max() for total in expected.values()) * 1e-9
    for name, total in expected.items():
        error = (actual[name].cpu() - total).abs().max()
        assert error <= tolerance * (total.max() + floor / tolerance**0.5) + floor * 1e-3, name
