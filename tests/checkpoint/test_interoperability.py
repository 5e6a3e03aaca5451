"""Checkpoints that pass through other optimizers, wrappers and loaders."""

import copy

import bitsandbytes
import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import lifelong_kernels as lk
from lifelong_kernels.checkpoint.optimizer_state import _PickledOnHost
from tests.support.checkpoints import FIXTURES, dcp_resume, dcp_save, saved_and_loaded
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


def squares(dtype=torch.float32):
    return nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(2))).to(dtype)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("kind", "options"), [(lk.AdamW, {"compact": True}), (torch.optim.Adam, {})]
)
def test_parameters_in_another_order_are_matched_by_name(kind, options, steps):
    model = squares(torch.bfloat16)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(random_importance(model))
    optimizer = attached_optimizer(kind, model, penalty, lr=0.01, **options)
    train(model, optimizer, steps)
    twin, other = model, optimizer
    for order in (-1, -1, 1):  # the rounding noise follows each row through any number of resumes
        saved, twin = saved_and_loaded(other.state_dict()), copy.deepcopy(twin)
        other = kind([*twin.parameters()][::order], **options)
        lk.Penalty(twin, 0.0).attach(other)
        other.load_state_dict(saved)
        train(model, optimizer, 2), train(twin, other, 2)
        assert_same(weights(twin), weights(model))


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
    twin = copy.deepcopy(model)
    other = attached_optimizer(bitsandbytes.optim.AdamW8bit, twin, lk.Penalty(twin, 0.0), **options)
    other.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    train(model, optimizer, 2), train(twin, Accelerator(cpu=True).prepare(other), 2)
    assert_same(weights(twin), weights(model))
    assert other.penalty.value() == penalty.value() > 0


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
def test_a_penalty_that_rode_along_in_torch_does_not_replace_the_live_one(ours, theirs, settings):
    model, penalty, *_ = protected_mlp()
    optimizer, stock = (
        ours(model.parameters(), **settings, penalty=penalty),
        theirs(model.parameters()),
    )
    train(model, optimizer, 1)
    stock.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    train(model, stock, 5)
    penalty.consolidate(1.0)
    penalty.strength = 3.0
    value = penalty.value()
    optimizer.load_state_dict(saved_and_loaded(stock.state_dict()))
    assert (penalty.value(), penalty.strength, penalty.tasks) == (value, 3.0, 2)
    assert not any("anchor" in entry for entry in optimizer.state.values())


def test_what_schedulers_and_wrappers_leave_in_a_checkpoint_loads():
    model, _, twin, _ = protected_mlp()
    stock = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(stock, 0.1, 5, anneal_strategy="linear")
    for _ in range(5):
        train(model, stock, 1), schedule.step()
    assert stock.param_groups[0]["lr"] < 0
    stock.state["k"] = torch.ones(1)
    stock.state[model[0].bias].update(slow=torch.ones(7), step=5)
    stock.state[model[2].bias].clear()
    optimizer = lk.Adam(twin.parameters())
    optimizer.load_state_dict(saved_and_loaded(stock.state_dict()))
    saved = optimizer.state_dict()["state"]
    assert saved["k"] == 1 and saved[1]["slow"].sum() == 7 and saved[1]["step"] == 5
    optimizer.param_groups[0]["lr"] = stock.param_groups[0]["lr"] = 0.1
    stock.state[model[0].bias]["step"] = torch.tensor(5.0)
    twin.load_state_dict(model.state_dict())
    train(model, stock, 1), train(twin, optimizer, 1)
    torch.testing.assert_close(weights(twin), weights(model))


@pytest.mark.parametrize("steps", [0, 1])
@each_kind
def test_accelerates_round_trip_copies_nothing(kind, steps):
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


def test_a_round_trip_leaves_a_new_optimizer_without_state():
    model = mlp()
    optimizer = lk.AdamW(model.parameters(), penalty=lk.Penalty(model, 1.0))
    Accelerator(cpu=True).prepare(optimizer)
    assert not optimizer.state


@pytest.mark.parametrize("frozen", [False, True])
@each_kind
def test_a_full_distributed_state_dict_resumes(kind, frozen):
    model, penalty, twin, _ = protected_mlp()
    for net in (model, twin):
        net[0].bias.requires_grad_(not frozen)
    optimizer, other = (
        attached_optimizer(kind, model, penalty),
        attached_optimizer(kind, twin, lk.Penalty(twin, 0.0)),
    )
    train(model, optimizer, 2), model.zero_grad()
    twin.load_state_dict(model.state_dict())
    options = StateDictOptions(full_state_dict=True)
    saved = saved_and_loaded(get_optimizer_state_dict(model, optimizer, options=options))
    set_optimizer_state_dict(twin, other, saved, options=options)
    train(model, optimizer, 2), train(twin, other, 2)
    assert_same([weights(twin), other.penalty.value()], [weights(model), penalty.value()])


def test_a_distributed_checkpoint_needs_a_penalty_to_receive_its_own(tmp_path):
    model, penalty, *_ = protected_mlp()
    dcp_save(model, lk.AdamW(model.parameters(), penalty=penalty), tmp_path)
    with pytest.raises(ValueError, match="would be lost"):
        dcp_resume(model, lk.AdamW(model.parameters()), tmp_path)


@each_kind
def test_an_empty_distributed_checkpoint_does_not_touch_a_full_penalty(kind, tmp_path):
    model, penalty, *_ = protected_mlp()
    dcp_save(model, attached_optimizer(kind, model, lk.Penalty(model, 1.0)), tmp_path)
    value = penalty.value()
    with pytest.raises(dcp.CheckpointException, match="penalty"):
        dcp_resume(model, attached_optimizer(kind, model, penalty), tmp_path)
    assert penalty.value() == value > 0


@pytest.mark.parametrize("consolidated", [False, True])
def test_format_1_opens_as_a_distributed_checkpoint(consolidated, tmp_path):
    saved = torch.load(FIXTURES / "format_1.pt", weights_only=True)["AdamW"]
    names, state = ["0.weight", "2.weight", "2.bias"], saved["optimizer"]
    state["state"] = {names[key]: entry for key, entry in state["state"].items()}
    state["param_groups"][0]["params"] = names
    dcp.save({"optimizer": state}, checkpoint_id=tmp_path, no_dist=True)
    model = mlp(torch.bfloat16)
    model[0].bias.requires_grad_(False)
    model.load_state_dict(saved["model"])
    penalty = lk.Penalty(model, 0.0)
    if consolidated:
        penalty.consolidate(1.0)
    dcp_resume(model, attached_optimizer(lk.AdamW, model, penalty), tmp_path)
    assert penalty.value().item() == pytest.approx(saved["value"], rel=1e-12)


def test_a_tensor_for_the_header_is_pickled_and_copied_as_a_plain_one():
    wrapped = torch.arange(3.0).as_subclass(_PickledOnHost)
    for other in (saved_and_loaded((wrapped,))[0], copy.deepcopy(wrapped)):
        assert type(other) is torch.Tensor and other.tolist() == [0, 1, 2]


def load_partially(state, folder):
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=folder, planner=planner, no_dist=True)


def resume_partially(model, optimizer, folder):
    state = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    load_partially(state, folder)
    set_optimizer_state_dict(model, optimizer, state["optimizer"])


def terms_of(penalty):
    return copy.deepcopy([dict(term) for term in penalty.terms.values()])


@each_kind
@pytest.mark.parametrize("compact", [False, "8bit"])
def test_a_partial_load_of_an_empty_penalty_leaves_the_terms_intact(kind, compact, tmp_path):
    model = nn.Linear(32, 3)
    penalty, empty = (lk.Penalty(model, 1.0, compact=compact) for _ in range(2))
    penalty.consolidate(random_importance(model))
    before = terms_of(penalty)
    dcp_save(model, attached_optimizer(kind, model, empty), tmp_path)
    with pytest.raises(ValueError, match="would erase"):
        resume_partially(model, attached_optimizer(kind, model, penalty), tmp_path)
    assert_same(terms_of(penalty), before)


def test_a_partial_load_of_an_empty_penalty_alone_leaves_the_terms_intact(tmp_path):
    model, penalty, *_ = protected_mlp()
    dcp.save(lk.Penalty(model, 1.0).state_dict(), checkpoint_id=tmp_path, no_dist=True)
    before, state = terms_of(penalty), penalty.state_dict()
    load_partially(state, tmp_path)
    with pytest.raises(ValueError, match="would erase"):
        penalty.load_state_dict(state)
    assert_same(terms_of(penalty), before)


@each_kind
@pytest.mark.parametrize("load", [dcp_resume, resume_partially])
def test_a_load_with_another_parameter_frozen_leaves_the_terms_intact(kind, load, tmp_path):
    (source, saved, *_), (model, penalty, *_) = protected_mlp(), protected_mlp()
    dcp_save(source, attached_optimizer(kind, source, saved), tmp_path)
    model[0].bias.requires_grad_(False)
    before = terms_of(penalty)
    with pytest.raises(ValueError, match=r"'0\.bias' is missing"):
        load(model, attached_optimizer(kind, model, penalty), tmp_path)
    assert_same(terms_of(penalty), before)


def test_a_partial_load_takes_the_saved_term_of_a_parameter_that_has_thawed(tmp_path):
    (source, saved, *_), (model, penalty, *_) = protected_mlp(), protected_mlp()
    source[0].bias.requires_grad_(False)
    dcp_save(source, attached_optimizer(lk.AdamW, source, saved), tmp_path)
    resume_partially(model, attached_optimizer(lk.AdamW, model, penalty), tmp_path)
    assert_same(terms_of(penalty), terms_of(saved))


@pytest.mark.parametrize("consolidated", [False, True])
def test_a_partial_load_of_another_storage_is_refused(consolidated, tmp_path):
    model = nn.Linear(32, 3)
    saved, penalty = lk.Penalty(model, 1.0, compact="8bit"), lk.Penalty(model, 1.0)
    for each in (saved, penalty)[: 1 + consolidated]:
        each.consolidate(random_importance(model))
    dcp_save(model, attached_optimizer(lk.AdamW, model, saved), tmp_path)
    before = terms_of(penalty)
    with pytest.raises(ValueError, match="importance of 'weight' is missing"):
        resume_partially(model, attached_optimizer(lk.AdamW, model, penalty), tmp_path)
    assert_same(terms_of(penalty), before)


@each_kind
def test_a_distributed_checkpoint_replaces_a_penalty_that_has_tasks(kind, tmp_path):
    (source, saved, *_), (model, penalty, *_) = protected_mlp(), protected_mlp()
    dcp_save(source, attached_optimizer(kind, source, saved), tmp_path)
    dcp_resume(model, attached_optimizer(kind, model, penalty), tmp_path)
    assert_same(terms_of(penalty), terms_of(saved))
