"""`likelihood="gaussian"` in the estimators, against its definition."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lifelong_kernels as lk
from tests.support.importance_oracle import reference_importance, single_samples
from tests.support.lora import dense_factors, with_lora


def regressor(outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs)).double()


def variance_of(outputs):
    return outputs.detach().var(0, correction=0).sum()


def exact_fisher(model, samples, predict, variance):
    """The sum over outputs of the squared gradient, over the variance, as a mean over samples."""
    total = {name: 0 for name, _ in model.named_parameters()}
    for sample in samples:
        for output in predict(sample).flatten():
            grads = torch.autograd.grad(output, model.parameters(), retain_graph=True)
            for name, grad in zip(total, grads, strict=True):
                total[name] += grad.square() / variance / len(samples)
    return total


X = torch.randn(12, 4, generator=torch.Generator().manual_seed(1)).double()


def test_true_labels_give_the_squared_gradient_of_the_log_likelihood(device):
    model, y = regressor(), torch.randn(12, 3).double()
    variance = variance_of(model(X))
    expected = reference_importance(
        lk.ewc,
        model,
        single_samples((X, y)),
        log_prob=lambda f, y: -(f - y).square().sum() / 2 / variance,
    )
    batches = zip(X.split(5), y.split(5), strict=True)
    assert_close(
        lk.ewc(model.to(device), batches, likelihood="gaussian"), expected, check_device=False
    )


@pytest.mark.parametrize(("labels", "outputs"), [("expected", 3), ("sampled", 1)])
@pytest.mark.parametrize("samples", [12, 7])
def test_labels_from_the_model_give_the_fisher(labels, outputs, samples, device):
    model = regressor(outputs)
    expected = exact_fisher(model, X[:samples], model, variance_of(model(X[:samples])))
    options = {"labels": labels, "likelihood": "gaussian", "max_samples": samples}
    assert_close(lk.ewc(model.to(device), X.split(5), **options), expected, check_device=False)


def test_sampled_labels_are_unbiased_and_do_not_depend_on_the_batch_size():
    model, many = regressor(), X.repeat(500, 1)
    first, second = (
        lk.ewc(
            model, many.split(size), labels="sampled", likelihood="gaussian",
            generator=torch.Generator().manual_seed(0),
        )
        for size in (1000, 700)
    )  # fmt: skip
    assert_close(first, second)
    assert_close(first, exact_fisher(model, X, model, variance_of(model(X))), rtol=0.1, atol=0)


def test_padding_counts_neither_in_the_gradient_nor_in_the_variance():
    model, texts, lengths = regressor(), X.view(4, 3, 4), [3, 1, 2, 3]
    targets = torch.where(torch.arange(3) < torch.tensor(lengths)[:, None], 0, -100)
    rows = [text[:length] for text, length in zip(texts, lengths, strict=True)]
    expected = exact_fisher(model, rows, model, variance_of(model(torch.cat(rows))))
    options = {"forward": lambda m, b: (m(b[0]), b[1]), "labels": "expected", "split": True}
    assert_close(lk.ewc(model, [(texts, targets)], likelihood="gaussian", **options), expected)


def test_the_scale_and_offset_of_the_outputs_do_not_matter():
    options = {"labels": "expected", "likelihood": "gaussian"}
    scaled = lk.ewc(regressor(), [X], forward=lambda m, x: 1e3 + 50 * m(x), **options)
    assert_close(scaled, lk.ewc(regressor(), [X], **options))


def test_kronecker_factors():
    model = with_lora(regressor(1), target_modules=["0", "2"])
    deviation = variance_of(model(X)).sqrt()
    expected = dense_factors(model, (model(x[None]).sum() / deviation for x in X))
    found = lk.kronecker(model, X.split(5), labels="sampled", likelihood="gaussian")
    for name, (_, outputs) in expected.items():
        top, rest = found[name]["outputs"], found[name]["output_diagonal"]
        assert_close(top.T @ top + rest.diag(), outputs)


REFUSED = {
    "zero at the predicted value": ([X], {"labels": "predicted"}),
    "needs numeric targets": ([X], {}),
    "a target for each output": ([(X, torch.zeros(12))], {}),
    "the same for every sample": ([X[:1].repeat(5, 1)], {"labels": "sampled"}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_has_no_fisher_is_refused(message):
    batches, options = REFUSED[message]
    with pytest.raises(ValueError, match=message):
        lk.ewc(regressor(), batches, likelihood="gaussian", **options)
