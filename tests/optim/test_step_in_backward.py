"""`optimizer.step_in_backward()`, compared with the ordinary step."""

import copy
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lifelong_kernels as lk
from tests.support import lora
from tests.support.oracle import assert_same
from tests.support.training import OPTIMIZERS, weights


class Model(nn.Module):
    """Tied weights, a checkpointed layer that runs twice, and a layer that is sometimes idle."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 24), nn.Linear(24, 7)
        self.twice, self.idle = nn.Sequential(nn.Linear(24, 24), nn.Tanh()), nn.Linear(24, 24)
        self.head.weight = self.embedding.weight

    def forward(self, seed):
        ids = torch.randint(7, (8,), generator=torch.Generator().manual_seed(seed))
        x = self.embedding(ids.to(self.head.weight.device))
        for _ in range(2):
            x = checkpoint(self.twice, x, use_reentrant=False)
        return self.head(self.idle(x) if seed % 2 else x).float().square().mean()


def model_and_optimizer(kind="AdamW", compact="8bit", device="cpu", **options):
    torch.manual_seed(0)
    model = Model().to(device, torch.bfloat16)
    penalty = lk.Penalty(model, 1.0, compact=compact)
    penalty.consolidate(0.5)
    make, _, settings = OPTIMIZERS[kind]
    params = [*model.parameters()]
    groups = [{"params": params[:2], "lr": 0.003}, {"params": params[2:]}]
    return model, make(groups, **settings, penalty=penalty, compact=compact, **options)


def train(model, optimizer, seeds):
    for seed in seeds:
        model(seed).backward()
        optimizer.step(), optimizer.zero_grad()
        optimizer.param_groups[1]["lr"] *= 0.9


@pytest.mark.parametrize("compact", [False, True, "8bit"])
@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_step_in_backward_equals_the_ordinary_step_bit_for_bit(device, kind, compact):
    runs = (model, optimizer), (reference_model, ordinary_optimizer) = [
        model_and_optimizer(kind, compact, device) for _ in range(2)
    ]
    with optimizer.step_in_backward():
        for run in runs:
            train(*run, range(4))
            run[1].penalty.consolidate(0.2)
            run[1].load_state_dict(copy.deepcopy(run[1].state_dict()))
            run[1].step(lambda model=run[0]: model(4).backward()), run[1].zero_grad()
    for run in runs:
        train(*run, [5])
    assert_same(weights(model), weights(reference_model))
    assert_same(optimizer.state_dict()["state"], ordinary_optimizer.state_dict()["state"])


def test_no_gradient_outlives_its_step():
    model, optimizer = model_and_optimizer()
    optimizer.step_in_backward()
    live_gradients = []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: live_gradients.append(sum(p.grad is not None for p in model.parameters()))
        )
    model(1).backward()
    assert live_gradients == [0] * 6


def test_parameters_may_be_unfrozen_later_and_the_handle_removed_before_the_step():
    runs = (model, optimizer), (reference_model, _) = model_and_optimizer(), model_and_optimizer()
    for net, _ in runs:
        net.idle.requires_grad_(False)
    handle = optimizer.step_in_backward()
    for net, net_optimizer in runs:
        net.idle.requires_grad_(True)
        train(net, net_optimizer, [1])
        net(3).backward()
    assert model.idle.weight.grad is None
    handle.remove()
    for _, net_optimizer in runs:
        net_optimizer.step()
    assert_same(weights(model), weights(reference_model))


def test_a_second_gradient_is_refused_when_it_arrives():
    model, optimizer = model_and_optimizer()
    with optimizer.step_in_backward():
        model(0).backward()
        before = weights(model)
        with pytest.raises(RuntimeError, match="second gradient"):
            model(0).backward()
        with pytest.raises(RuntimeError, match="already"):
            optimizer.step_in_backward()
    assert_same(weights(model), before)


def test_clipping_and_loss_scaling_are_refused_before_a_weight_moves():
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        model_and_optimizer(max_grad_norm=1.0)[1].step_in_backward()
    model, optimizer = model_and_optimizer()
    before = weights(model)
    optimizer.step_in_backward()
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.scale(model(0)).backward()
    assert_same(weights(model), before)


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_kronecker_gradients_are_computed_before_any_lora_factor_moves(kind):
    results = []
    for in_backward in (False, True):
        torch.manual_seed(0)
        model = lora.with_lora(lora.llama(), torch.float32)
        penalty = lk.Penalty(model, 1.0, compact="8bit")
        penalty.consolidate(lora.curvature_of(model)), penalty.consolidate(0.1)
        make, _, settings = OPTIMIZERS[kind]
        optimizer = make(model.parameters(), **settings, penalty=penalty, compact="8bit")
        with optimizer.step_in_backward() if in_backward else nullcontext():
            lora.train_on_texts(model, optimizer, range(3))
        results.append(weights(model))
    assert_same(*results)


@pytest.mark.parametrize("how", ["leave", "load"])
def test_a_backward_pass_that_raised_does_not_make_the_next_step_skip_weights(how):
    model, optimizer = model_and_optimizer()
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    handle = optimizer.step_in_backward()
    with pytest.raises(ZeroDivisionError), handle if how == "leave" else nullcontext():
        model(1).backward()
        raise ZeroDivisionError
    handle.remove()
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1]) if how == "load" else optimizer.state.clear()
    reference_model, reference_optimizer = model_and_optimizer()
    train(model, optimizer, [1]), train(reference_model, reference_optimizer, [1])
    assert_same(weights(model), weights(reference_model))


def test_a_second_optimizer_and_aliased_weights_are_refused():
    model, optimizer = model_and_optimizer()
    with optimizer.step_in_backward():
        for call in ("step", "step_in_backward"):
            with pytest.raises(RuntimeError, match="another optimizer"):
                getattr(lk.SGD(model.parameters()), call)()
    model.idle.weight.data = model.twice[0].weight.data
    with pytest.raises(RuntimeError, match="share memory"):
        optimizer.step_in_backward()


@pytest.mark.parametrize("made", ["after a step", "before the handle"])
@pytest.mark.parametrize("several", [False, True])
def test_a_scaled_loss_is_refused_whenever_its_scaler_was_made(made, several):
    model, optimizer = model_and_optimizer()
    if made == "after a step":
        handle = optimizer.step_in_backward()
        train(model, optimizer, [0])
    before, scaler = weights(model), torch.amp.GradScaler("cpu")
    loss = scaler.scale([model(1)])[0] if several else scaler.scale(model(1))
    if made == "before the handle":
        handle = optimizer.step_in_backward()
    with handle:
        with pytest.raises(RuntimeError, match="GradScaler"):
            (loss / 2).backward()
        assert_same(weights(model), before)
    with optimizer.step_in_backward():  # the refusal ends with its handle
        train(model, optimizer, [1])
    assert not torch.equal(weights(model)[0], before[0])


class OwnScale(torch.amp.GradScaler):
    """Like FSDP's ShardedGradScaler, it does not call the `scale` that it replaces."""

    def scale(self, outputs):
        return outputs * self._init_scale


SCALED_LOSSES = {
    "by a subclass": lambda model, _: OwnScale("cpu").scale(model(0)),
    "compiled": lambda model, scaler: torch.compile(scaler.scale, backend="eager")(model(0)),
    "in part": lambda model, scaler: scaler.scale(model(0)) + model.idle.weight.sum(),
    "by hand": lambda model, scaler: model(0) * scaler.get_scale(),
}


@pytest.mark.parametrize("name", SCALED_LOSSES)
def test_a_loss_is_refused_however_it_was_scaled(name):
    model, optimizer = model_and_optimizer()
    before = weights(model)
    with optimizer.step_in_backward(), pytest.raises(RuntimeError, match="GradScaler"):
        SCALED_LOSSES[name](model, torch.amp.GradScaler("cpu")).backward()
    assert_same(weights(model), before)


def test_compiled_autograd_works_beside_the_detection_of_scalers_and_ddp():
    model, scaler = torch.nn.Linear(4, 2), torch.amp.GradScaler("cpu", init_scale=8.0)
    lk.SGD(model.parameters())
    loss = scaler.scale(model(torch.ones(4)).sum())
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(loss.backward, backend="eager")()
    assert model.bias.grad.tolist() == [8.0, 8.0]


def test_a_disabled_scaler_or_one_of_another_model_is_allowed():
    (model, optimizer), (reference_model, ordinary_optimizer), (other_model, other_optimizer) = (
        model_and_optimizer(),
        model_and_optimizer(),
        model_and_optimizer(),
    )
    with optimizer.step_in_backward():
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(other_model(0)).backward()
        scaler.step(other_optimizer), scaler.update()
        torch.amp.GradScaler("cpu", enabled=False).scale(model(0)).backward()
        optimizer.step()
    reference_model(0).backward(), ordinary_optimizer.step()
    assert_same(weights(model), weights(reference_model))


DDP_SCRIPT = """
import sys, pytest, torch, torch.distributed as dist
dist.init_process_group("gloo", f"file://{sys.argv[1]}", world_size=1, rank=0)
early = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
import lifelong_kernels as lk

late = torch.nn.Linear(2, 2)
for model, wrap in (early, lambda m: m), (late, torch.nn.parallel.DistributedDataParallel):
    before = [param.detach().clone() for param in model.parameters()]
    with lk.SGD(model.parameters(), 1.0).step_in_backward():
        wrapped = wrap(model)
        with pytest.raises(RuntimeError, match="DDP"):
            wrapped(torch.ones(2)).sum().backward()
    assert all(map(torch.equal, model.parameters(), before))
unwrapped = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)).module
lk.SGD(unwrapped.parameters()).step_in_backward()
dist.destroy_process_group()
"""


def test_ddp_is_refused_whether_it_came_before_the_import_or_after_the_handle(tmp_path):
    subprocess.run([sys.executable, "-c", DDP_SCRIPT, tmp_path / "store"], check=True)
