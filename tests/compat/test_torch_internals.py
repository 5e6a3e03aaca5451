"""Each use that the optimizers and the penalty make of private names of torch."""

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.optim.optimizer import register_optimizer_step_pre_hook

import lifelong_kernels as lk
from lifelong_kernels._compat.compiler import uncompiled
from lifelong_kernels._compat.modules import module_buffers, module_members
from lifelong_kernels._compat.optimizers import low_overhead_step, without_hooks
from tests.support.training import mlp, protected_mlp, train


def test_members_are_the_live_dicts():
    model = nn.Module()
    children, params = module_members(model)
    model.child, model.weight = nn.Identity(), nn.Parameter(torch.ones(1))
    assert children == {"child": model.child} and params["weight"] is model.weight


def test_buffers_are_a_modules_own():
    layer = nn.BatchNorm1d(2)
    assert module_buffers(layer)["running_var"] is layer.running_var
    assert not module_buffers(nn.Sequential(layer))


def test_an_uncompiled_function_runs_eagerly():
    seen = []
    eager = uncompiled(lambda: seen.append(torch.compiler.is_compiling()))
    torch.compile(lambda x: (eager(), x + 1), backend="eager")(torch.ones(1))
    assert seen == [False]


@pytest.mark.parametrize("kind", [lk.SGD, torch.optim.SGD])
def test_step_hooks_and_the_profiler_see_the_step(kind):
    model, penalty, *_ = protected_mlp()
    penalty.attach(optimizer := kind(model.parameters()))
    calls = []
    with optimizer.register_step_post_hook(lambda *_: calls.append("own")):
        train(model, optimizer, 1)
    with register_optimizer_step_pre_hook(lambda *_: calls.append("global")):
        train(model, optimizer, 1)
    with torch.autograd.profiler.profile() as profile:
        train(model, optimizer, 1)
    assert calls == ["own", "global"]
    assert "Optimizer.step#SGD.step" in {event.name for event in profile.function_events}


def test_torchs_wrapper_around_a_step_is_recognized():
    torch.optim.SGD(mlp().parameters())  # the first instance wraps its class's step
    bare_step = without_hooks(torch.optim.SGD.step)
    assert bare_step is not None and without_hooks(bare_step) is None


def test_a_step_can_do_without_torchs_private_names(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(torch, "_disable_dynamo")

        class Plain(torch.optim.SGD):
            step = low_overhead_step(lambda self: "stepped")

    optimizer, calls = Plain(mlp().parameters()), []
    monkeypatch.delattr(torch.autograd, "_profiler_enabled")
    assert optimizer.step() == "stepped"
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    assert optimizer.step() == "stepped" and calls == ["hook"]


@pytest.mark.parametrize("kind", [lk.AdamW, torch.optim.AdamW])
def test_the_step_that_primes_a_checkpoint_keeps_the_penalty_out_of_the_moments(kind):
    model, penalty, *_ = protected_mlp()
    optimizer = kind(model.parameters())
    penalty.attach(optimizer)
    state = get_optimizer_state_dict(model, optimizer)["state"]
    assert len(state) == 4 and not any(entry["exp_avg"].any() for entry in state.values())
