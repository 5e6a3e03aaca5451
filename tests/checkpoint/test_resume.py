"""Saving and loading an optimizer with its penalty, and the checkpoints that are refused."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch

import lifelong_kernels as lk
from tests.support.checkpoints import saved_and_loaded
from tests.support.oracle import assert_same
from tests.support.training import (
    OPTIMIZERS,
    assert_weights_close,
    attached_optimizer,
    mlp,
    protected_mlp,
    random_importance,
    train,
    weights,
)


def trained_on_two_tasks(kind, dtype=torch.float32, device="cpu", **settings):
    model, penalty, *_ = protected_mlp(dtype, device, compact=settings.get("compact", False))
    penalty.consolidate(random_importance(model))
    model[0].bias.requires_grad_(False)  # protected, but outside the optimizer
    optimizer = attached_optimizer(kind, model, penalty, **settings)
    train(model, optimizer, 3)
    return model, penalty, optimizer


@pytest.mark.parametrize(
    ("kind", "dtype", "settings"),
    [
        (lk.SGD, torch.bfloat16, {"momentum": 0.9, "dampening": 0.1}),
        (lk.SGD, torch.bfloat16, {"momentum": 0.9, "compact": True}),
        (lk.AdamW, torch.float16, {}),
        (lk.AdamW, torch.bfloat16, {"compact": True}),
        (torch.optim.Adam, torch.bfloat16, {}),
    ],
)
def test_a_resume_into_an_empty_penalty_is_bit_identical(device, kind, dtype, settings):
    model, penalty, optimizer = trained_on_two_tasks(kind, dtype, device, lr=0.01, **settings)
    saved = saved_and_loaded([model.state_dict(), optimizer.state_dict()])
    fresh = mlp(dtype, device)
    fresh[0].bias.requires_grad_(False)
    empty = lk.Penalty(fresh, 0.0, compact=penalty.compact)
    resumed = attached_optimizer(kind, fresh, empty, **settings)
    fresh.load_state_dict(saved[0]), resumed.load_state_dict(saved[1])
    train(model, optimizer, 3), train(fresh, resumed, 3)
    assert_same([weights(fresh), empty.value()], [weights(model), penalty.value()])
    assert_same(resumed.state_dict()["state"], optimizer.state_dict()["state"])


RESUME_SCRIPT = """
import sys, torch, lifelong_kernels as lk
from tests.support.training import mlp, train
saved, model = torch.load(sys.argv[1], weights_only=True, map_location="cpu"), mlp(torch.bfloat16)
optimizer = lk.AdamW(model.parameters(), penalty=lk.Penalty(model, 0.0))
model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
train(model, optimizer, 3)
torch.save(model.state_dict(), sys.argv[1])
"""


def test_a_resume_in_a_new_process(tmp_path):
    model, penalty, *_ = protected_mlp(torch.bfloat16)
    optimizer = lk.AdamW(model.parameters(), 0.01, penalty=penalty)
    train(model, optimizer, 3)
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "run.pt")
    subprocess.run([sys.executable, "-c", RESUME_SCRIPT, tmp_path / "run.pt"], check=True)
    train(model, optimizer, 3)
    assert_same(torch.load(tmp_path / "run.pt"), model.state_dict())


@pytest.mark.parametrize(("ours", "theirs", "settings"), OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("first_steps", [0, 2])
def test_checkpoints_pass_to_torch_and_back(device, ours, theirs, settings, first_steps):
    model = mlp(device=device)
    reference_model = copy.deepcopy(model)
    optimizer = ours(model.parameters(), **settings, penalty=lk.Penalty(model, 1.0))
    train(model, optimizer, first_steps)
    for kind, seeds in ((theirs, range(first_steps, 4)), (ours, range(4, 6))):
        saved, optimizer = saved_and_loaded(optimizer.state_dict()), kind(model.parameters())
        optimizer.load_state_dict(saved)
        train(model, optimizer, seeds)
    train(reference_model, theirs(reference_model.parameters(), **settings), 6)
    assert_weights_close(model, reference_model)


def test_a_torch_checkpoint_leaves_the_penalty_alone():
    model, penalty, *_ = protected_mlp()
    value = penalty.value()
    optimizer = lk.Adam(model.parameters(), penalty=penalty)
    optimizer.load_state_dict(torch.optim.Adam(model.parameters(), 0.5).state_dict())
    assert penalty.value() == value > 0 and optimizer.param_groups[0]["lr"] == 0.5


def test_loading_copies_and_keeps_a_tensor_lr():
    model, _, optimizer = trained_on_two_tasks(lk.Adam, lr=0.25)
    saved, lr = optimizer.state_dict(), torch.tensor(1.0)
    before = copy.deepcopy(saved["state"])
    loaded = attached_optimizer(lk.Adam, model, lk.Penalty(model, 0.0), lr=lr)
    loaded.load_state_dict(saved)
    train(model, loaded, 1), loaded.penalty.consolidate(1.0)
    assert_same(saved["state"], before)
    assert loaded.param_groups[0]["lr"] is lr and lr == 0.25


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_optimizer_continues(clone):
    model, _, optimizer = trained_on_two_tasks(lk.AdamW, torch.bfloat16, max_grad_norm=0.1)
    copied_model, copied_optimizer = clone((model, optimizer))
    train(model, optimizer, 2), train(copied_model, copied_optimizer, 2)
    assert_same(weights(copied_model), weights(model))


def saved_penalty(saved):
    return saved["param_groups"][0]["penalty"]


DAMAGE = {
    "no saved optimizer": lambda s: s.pop("state"),
    "groups of sizes": lambda s: s["param_groups"][0]["params"].pop(),
    "lack 'betas'": lambda s: s["param_groups"][0].pop("betas"),
    "amsgrad": lambda s: s["param_groups"][0].update(amsgrad=True),
    "optimizer was saved in format 5": lambda s: s["param_groups"][0].update(lifelong_format=5),
    "penalty was saved in format 5": lambda s: saved_penalty(s).update(format=5),
    "no 'strength'": lambda s: saved_penalty(s).pop("strength"),
    "no 'exp_avg_sq'": lambda s: s["state"][2].pop("exp_avg_sq"),
    "no exp_avg of the parameter's shape": lambda s: s["state"][2].update(exp_avg=torch.ones(2)),
    "step count": lambda s: s["state"][2].update(step=torch.tensor(-1.0)),
    "cast to torch.float16": lambda s: s["state"][2].update(importance=torch.zeros(3).half()),
    "anchor of '2.bias' is missing": lambda s: s["state"][2].pop("anchor"),
    "anchor of '2.bias' has shape": lambda s: s["state"][2].update(anchor=torch.ones(2)[None]),
    "importance of '2.bias' contains NaN": lambda s: s["state"][2]["importance"].fill_(torch.nan),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_failed_load_changes_nothing(message):
    saved = saved_and_loaded(trained_on_two_tasks(lk.Adam, lr=0.5)[2].state_dict())
    DAMAGE[message](saved)
    _, penalty, optimizer = trained_on_two_tasks(lk.Adam, lr=0.01)
    before, value = copy.deepcopy(optimizer.state_dict()["state"]), penalty.value()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict()["state"], before)
    assert optimizer.param_groups[0]["lr"] == 0.01 and penalty.value() == value


def test_a_load_that_would_lose_a_penalty_is_refused():
    model, penalty, *_ = protected_mlp()
    saved = lk.SGD(model.parameters(), penalty=penalty).state_dict()
    with pytest.raises(ValueError, match="would be lost"):
        lk.SGD(model.parameters()).load_state_dict(saved)
    with pytest.raises(ValueError, match="no saved penalty"):
        penalty.load_state_dict(model.state_dict())
    empty = lk.SGD(model.parameters(), penalty=lk.Penalty(model, 1.0)).state_dict()
    with pytest.raises(ValueError, match="would erase"):
        lk.SGD(model.parameters(), penalty=penalty).load_state_dict(empty)


def test_groups_that_share_a_tensor_lr_load_separate_learning_rates():
    params = list(mlp().parameters())
    saved = lk.SGD([{"params": params[0], "lr": 0.5}, {"params": params[1], "lr": 0.25}])
    optimizer = lk.SGD([{"params": params[0]}, {"params": params[1]}], lr=torch.tensor(1.0))
    optimizer.load_state_dict(saved.state_dict())
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.25]
