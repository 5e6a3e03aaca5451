"""Checkpoints that pass through other optimizers, wrappers and loaders."""

import copy

import bitsandbytes
import pytest
import torch
from accelerate import Accelerator
from torch import nn

import lifelong_kernels as lk
from tests.support.checkpoints import saved_and_loaded
from tests.support.oracle import assert_same
from tests.support.training import (
    OPTIMIZERS,
    attached_optimizer,
    mlp,
    protected_mlp,
    random_importance,
    train,
    weights,
)

each_kind = pytest.mark.parametrize("kind", [lk.AdamW, torch.optim.AdamW])


def equal_shaped_layers(dtype=torch.float32):
    return nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(2))).to(dtype)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("kind", "options"), [(lk.AdamW, {"compact": True}), (torch.optim.Adam, {})]
)
def test_parameters_in_another_order_are_matched_by_name(kind, options, steps):
    model = equal_shaped_layers(torch.bfloat16)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(random_importance(model))
    optimizer = attached_optimizer(kind, model, penalty, lr=0.01, **options)
    train(model, optimizer, steps)
    resumed_model, resumed_optimizer = model, optimizer
    for order in (-1, -1, 1):  # each parameter must keep its stochastic rounding seed
        saved, resumed_model = (
            saved_and_loaded(resumed_optimizer.state_dict()),
            copy.deepcopy(resumed_model),
        )
        resumed_optimizer = kind([*resumed_model.parameters()][::order], **options)
        lk.Penalty(resumed_model, 0.0).attach(resumed_optimizer)
        resumed_optimizer.load_state_dict(saved)
        train(model, optimizer, 2), train(resumed_model, resumed_optimizer, 2)
        assert_same(weights(resumed_model), weights(model))


def test_groups_in_another_order_keep_their_settings():
    model, penalty, *_ = protected_mlp()
    body, head = [*model[0].parameters()], [*model[2].parameters()]
    saved = lk.SGD(
        [{"params": body, "lr": 1.0}, {"params": head}], 2.0, penalty=penalty
    ).state_dict()
    optimizer = lk.SGD([{"params": head}, {"params": body}], penalty=penalty)
    optimizer.load_state_dict(saved)
    assert [group["lr"] for group in optimizer.param_groups] == [2, 1]
    mixed = lk.SGD([{"params": pair} for pair in zip(body, head, strict=True)], penalty=penalty)
    with pytest.raises(ValueError, match="different groups"):
        mixed.load_state_dict(saved)


def test_an_attached_optimizers_checkpoint_opens_in_a_plain_one():
    model, penalty, *_ = protected_mlp()
    model.idle = nn.Parameter(torch.ones(1))
    optimizer, plain = (
        attached_optimizer(torch.optim.AdamW, model, penalty),
        torch.optim.AdamW(model.parameters()),
    )
    model(torch.ones(5).double()).sum().backward()
    optimizer.step()
    plain.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    assert len(plain.state) == 4


@pytest.mark.parametrize("steps", [0, 2])
def test_bitsandbytes_resumes_with_its_penalty(steps):
    model, penalty, *_ = protected_mlp(torch.float32)
    options = {"lr": 0.01, "min_8bit_size": 1}
    optimizer = attached_optimizer(bitsandbytes.optim.AdamW8bit, model, penalty, **options)
    train(model, optimizer, steps)
    resumed_model = copy.deepcopy(model)
    resumed_optimizer = attached_optimizer(
        bitsandbytes.optim.AdamW8bit, resumed_model, lk.Penalty(resumed_model, 0.0), **options
    )
    resumed_optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    (
        train(model, optimizer, 2),
        train(resumed_model, Accelerator(cpu=True).prepare(resumed_optimizer), 2),
    )
    assert_same(weights(resumed_model), weights(model))
    assert resumed_optimizer.penalty.value() == penalty.value() > 0


def test_state_that_was_cast_to_float16_is_refused():
    model = mlp(torch.float32)
    penalty = lk.Penalty(model, 1e9)
    penalty.consolidate(1e-9)
    cast = lambda x: x.half() if isinstance(x, torch.Tensor) else x  # noqa: E731
    optimizer = lk.SGD(model.parameters(), penalty=penalty)
    for owner in (penalty, optimizer):
        with pytest.raises(ValueError, match=r"cast to torch\.float16"):
            owner.load_state_dict(torch.utils._pytree.tree_map(cast, owner.state_dict()))


@pytest.mark.parametrize(("ours", "theirs", "settings"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_stale_penalty_from_a_torch_optimizers_checkpoint_is_ignored(ours, theirs, settings):
    model, penalty, *_ = protected_mlp()
    optimizer, torch_optimizer = (
        ours(model.parameters(), **settings, penalty=penalty),
        theirs(model.parameters()),
    )
    train(model, optimizer, 1)
    torch_optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    train(model, torch_optimizer, 5)
    penalty.consolidate(1.0)
    penalty.strength = 3.0
    value = penalty.value()
    optimizer.load_state_dict(saved_and_loaded(torch_optimizer.state_dict()))
    assert (penalty.value(), penalty.strength, penalty.tasks) == (value, 3.0, 2)
    assert not any("anchor" in entry for entry in optimizer.state.values())


def test_what_schedulers_and_wrappers_leave_in_a_checkpoint_loads():
    model, _, loaded_model, _ = protected_mlp()
    torch_optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        torch_optimizer, 0.1, 5, anneal_strategy="linear"
    )
    for _ in range(5):
        train(model, torch_optimizer, 1), schedule.step()
    assert torch_optimizer.param_groups[0]["lr"] < 0
    torch_optimizer.state["k"] = torch.ones(1)
    torch_optimizer.state[model[0].bias].update(slow=torch.ones(7), step=5)
    torch_optimizer.state[model[2].bias].clear()
    optimizer = lk.Adam(loaded_model.parameters())
    optimizer.load_state_dict(saved_and_loaded(torch_optimizer.state_dict()))
    saved = optimizer.state_dict()["state"]
    assert saved["k"] == 1 and saved[1]["slow"].sum() == 7 and saved[1]["step"] == 5
    optimizer.param_groups[0]["lr"] = torch_optimizer.param_groups[0]["lr"] = 0.1
    torch_optimizer.state[model[0].bias]["step"] = torch.tensor(5.0)
    loaded_model.load_state_dict(model.state_dict())
    train(model, torch_optimizer, 1), train(loaded_model, optimizer, 1)
    torch.testing.assert_close(weights(loaded_model), weights(model))


@pytest.mark.parametrize("steps", [0, 1])
@each_kind
def test_accelerate_prepare_copies_no_state(kind, steps):
    model, penalty, *_ = protected_mlp()
    optimizer = attached_optimizer(kind, model, penalty)
    train(model, optimizer, steps)

    def held():
        entries = *optimizer.state.values(), *penalty.terms.values()
        return [tensor for entry in entries for tensor in entry.values()]

    before, value = held(), penalty.value()
    assert len(optimizer.state_dict()["state"]) == 4 * steps
    Accelerator(cpu=True).prepare(optimizer)
    assert [*map(id, held())] == [*map(id, before)] and penalty.value() == value


def test_accelerate_prepare_leaves_a_new_optimizer_without_state():
    model = mlp()
    optimizer = lk.AdamW(model.parameters(), penalty=lk.Penalty(model, 1.0))
    Accelerator(cpu=True).prepare(optimizer)
    assert not optimizer.state
