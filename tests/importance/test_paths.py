"""The log tells why a batch or a parameter takes the general path, and a new rule mends that."""

import logging
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import lifelong_kernels as lk
from lifelong_kernels._compat.autograd import saved
from lifelong_kernels.importance.per_sample import layer_rules
from tests.support.architectures import Net
from tests.support.importance_oracle import (
    assert_importance_close,
    reference_importance,
    single_samples,
)

ESTIMATORS = {"EWC": lk.ewc, "MAS": lk.mas, "SCP": lk.scp, "Kronecker": lk.kronecker}


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def with_hook(tensor):
    if tensor.requires_grad:
        tensor.register_hook(lambda grad: grad)
    return tensor


def model_of(function, **parts):
    base = Net(function, layer=nn.Linear(5, 3), **parts)
    config = LoraConfig(r=2, target_modules=["layer"], init_lora_weights=False)
    return get_peft_model(base, config).double()


def batch(*shape):
    return torch.randn(4, *shape).double(), torch.arange(4) % 3


@pytest.fixture
def logged(caplog):
    """Runs an estimator on one batch, and returns what it logged."""

    def run(name, model, data):
        with caplog.at_level(logging.INFO, "lifelong_kernels"):
            ESTIMATORS[name](model, [data])
        return [r.getMessage() for r in caplog.records if r.name == "lifelong_kernels"]

    return run


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, x: Doubling.apply(m.layer(x)), "custom autograd function DoublingBackward"),
        (lambda m, x: with_hook(m.layer(x)), "registers a gradient hook"),
        (lambda m, x: m.layer(x).cumsum(0), "samples may interact at CumsumBackward0"),
        (lambda m, x: m.layer(x - x.mean(0) / 2), "changes when it is run alone"),
    ],
    ids=["custom function", "hook", "mixing in the graph", "mixing in the input"],
)
def test_every_estimator_logs_why_a_batch_is_slow(name, function, reason, logged):
    (message,) = logged(name, model_of(function), batch(5))
    assert message.startswith(f"{name}: a batch of 4 takes the general path") and reason in message


def with_backward_hook():
    layer = nn.Linear(5, 5)
    layer.register_full_backward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: Net(lambda _, x: x.softmax(0)),
        lambda: Net(lambda _, x: x - x.mean(0)),
        lambda: Net(lambda _, x: torch.fft.fft(x).real),
        lambda: Net(lambda _, x: Doubling.apply(x)),
        lambda: Net(lambda _, x: with_hook(x + 1)),
        with_backward_hook,
    ],
    ids=["softmax", "mean", "no rule", "custom function", "tensor hook", "module hook"],
)
def test_the_log_names_the_module_at_fault_once(make, caplog):
    blocks = [nn.Sequential(nn.Linear(5, 5), nn.Softmax(-1)) for _ in range(4)]
    blocks[2].insert(1, make())
    with caplog.at_level(logging.INFO, "lifelong_kernels"):
        lk.ewc(nn.Sequential(*blocks).double(), [batch(5)] * 3)
    (message,) = caplog.messages
    assert "in the module '2.1'" in message


def test_a_rule_that_declines_names_the_setting(logged):
    shift = nn.Parameter(torch.ones(5).double())
    (message,) = logged("EWC", Net(lambda m, x: x.add(m.shift, alpha=2), shift=shift), batch(5))
    assert "AddBackward0 does not cover alpha=2" in message


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_batch_norm_with_no_statistics_is_named(name, logged):
    norm = nn.BatchNorm1d(2, track_running_stats=False)
    model = model_of(lambda m, x: m.layer(m.norm(x)[:, 0]), norm=norm)
    assert "BatchNorm 'base_model.model.norm'" in logged(name, model, batch(2, 5))[0]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_fast_path_logs_nothing(name, logged):
    assert not logged(name, model_of(lambda m, x: m.layer(x)), batch(5))


@pytest.mark.parametrize("name", ["EWC", "MAS"])
def test_an_operation_that_the_trace_cannot_follow_is_named(name, logged):
    model = model_of(lambda m, x: torch.fft.fft(m.layer(x)).real)
    (message,) = logged(name, model, batch(5))
    assert "no batch-dimension rule covers this use of FftR2CBackward0" in message


@pytest.mark.parametrize(
    ("name", "named"), [("EWC", "layer.lora_A.default.weight'"), ("Kronecker", "layer 'layer'")]
)
def test_a_layer_whose_rows_all_samples_share_is_named(name, named, logged):
    model = model_of(lambda m, x: x[:, :3] * m.layer(m.queries).sum(0), queries=torch.randn(2, 5))
    messages = logged(name, model, batch(5))
    assert any(named in each and "do not each belong to one sample" in each for each in messages)


def test_the_rule_that_the_docstring_of_layer_rules_shows(logged, general_path_params, monkeypatch):
    model = nn.Sequential(nn.Linear(5, 6), nn.PReLU(6), nn.Linear(6, 3)).double()
    (message,) = logged("EWC", model, data := batch(5))
    assert "'1.weight'" in message
    assert "no per-sample rule covers argument 1 of PreluKernelBackward0" in message

    rule = partial(layer_rules._elementwise, lambda n: saved(n, "self").clamp(max=0))
    monkeypatch.setitem(layer_rules.LAYER_RULES, ("PreluKernelBackward0", 1), rule)
    general_path_params.clear()
    expected = reference_importance(lk.ewc, model, single_samples(data))
    assert_importance_close(lk.ewc(model, [data]), expected)
    assert not general_path_params
