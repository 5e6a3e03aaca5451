"""`torch.distributed.checkpoint` in one process. tests/distributed covers several ranks."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import lifelong_kernels as lk
from lifelong_kernels.checkpoint.optimizer_state import _PickledOnHost
from tests.support.checkpoints import dcp_resume, dcp_save, saved_and_loaded
from tests.support.oracle import assert_same
from tests.support.training import (
    attached_optimizer,
    protected_mlp,
    random_importance,
    train,
    weights,
)

each_kind = pytest.mark.parametrize("kind", [lk.AdamW, torch.optim.AdamW])


@pytest.mark.parametrize("frozen", [False, True])
@each_kind
def test_a_full_distributed_state_dict_resumes(kind, frozen):
    model, penalty, resumed_model, _ = protected_mlp()
    for net in (model, resumed_model):
        net[0].bias.requires_grad_(not frozen)
    optimizer, resumed_optimizer = (
        attached_optimizer(kind, model, penalty),
        attached_optimizer(kind, resumed_model, lk.Penalty(resumed_model, 0.0)),
    )
    train(model, optimizer, 2), model.zero_grad()
    resumed_model.load_state_dict(model.state_dict())
    options = StateDictOptions(full_state_dict=True)
    saved = saved_and_loaded(get_optimizer_state_dict(model, optimizer, options=options))
    set_optimizer_state_dict(resumed_model, resumed_optimizer, saved, options=options)
    train(model, optimizer, 2), train(resumed_model, resumed_optimizer, 2)
    assert_same(
        [weights(resumed_model), resumed_optimizer.penalty.value()],
        [weights(model), penalty.value()],
    )


def test_a_checkpoint_with_a_penalty_is_refused_by_an_optimizer_without_one(tmp_path):
    model, penalty, *_ = protected_mlp()
    dcp_save(model, lk.AdamW(model.parameters(), penalty=penalty), tmp_path)
    with pytest.raises(ValueError, match="would be lost"):
        dcp_resume(model, lk.AdamW(model.parameters()), tmp_path)


@each_kind
def test_a_checkpoint_with_no_terms_does_not_erase_a_consolidated_penalty(kind, tmp_path):
    model, penalty, *_ = protected_mlp()
    dcp_save(model, attached_optimizer(kind, model, lk.Penalty(model, 1.0)), tmp_path)
    value = penalty.value()
    with pytest.raises(dcp.CheckpointException, match="penalty"):
        dcp_resume(model, attached_optimizer(kind, model, penalty), tmp_path)
    assert penalty.value() == value > 0


def test_a_tensor_for_the_header_is_pickled_and_copied_as_a_plain_one():
    wrapped = torch.arange(3.0).as_subclass(_PickledOnHost)
    for copied in (saved_and_loaded((wrapped,))[0], copy.deepcopy(wrapped)):
        assert type(copied) is torch.Tensor and copied.tolist() == [0, 1, 2]


def load_partially(state, folder):
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=folder, planner=planner, no_dist=True)


def resume_partially(model, optimizer, folder):
    state = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    load_partially(state, folder)
    set_optimizer_state_dict(model, optimizer, state["optimizer"])


def copied_terms(penalty):
    return copy.deepcopy([dict(term) for term in penalty.terms.values()])


@each_kind
@pytest.mark.parametrize("compact", [False, "8bit"])
def test_a_partial_load_of_an_empty_penalty_leaves_the_terms_intact(kind, compact, tmp_path):
    model = nn.Linear(32, 3)
    penalty, empty = (lk.Penalty(model, 1.0, compact=compact) for _ in range(2))
    penalty.consolidate(random_importance(model))
    before = copied_terms(penalty)
    dcp_save(model, attached_optimizer(kind, model, empty), tmp_path)
    with pytest.raises(ValueError, match="would erase"):
        resume_partially(model, attached_optimizer(kind, model, penalty), tmp_path)
    assert_same(copied_terms(penalty), before)


def test_a_partial_load_of_an_empty_penalty_alone_leaves_the_terms_intact(tmp_path):
    model, penalty, *_ = protected_mlp()
    dcp.save(lk.Penalty(model, 1.0).state_dict(), checkpoint_id=tmp_path, no_dist=True)
    before, state = copied_terms(penalty), penalty.state_dict()
    load_partially(state, tmp_path)
    with pytest.raises(ValueError, match="would erase"):
        penalty.load_state_dict(state)
    assert_same(copied_terms(penalty), before)


@each_kind
@pytest.mark.parametrize("load", [dcp_resume, resume_partially])
def test_a_load_with_another_parameter_frozen_leaves_the_terms_intact(kind, load, tmp_path):
    (source, saved, *_), (model, penalty, *_) = protected_mlp(), protected_mlp()
    dcp_save(source, attached_optimizer(kind, source, saved), tmp_path)
    model[0].bias.requires_grad_(False)
    before = copied_terms(penalty)
    with pytest.raises(ValueError, match=r"'0\.bias' is missing"):
        load(model, attached_optimizer(kind, model, penalty), tmp_path)
    assert_same(copied_terms(penalty), before)


def test_a_partial_load_takes_the_saved_term_of_a_parameter_that_was_unfrozen(tmp_path):
    (source, saved, *_), (model, penalty, *_) = protected_mlp(), protected_mlp()
    source[0].bias.requires_grad_(False)
    dcp_save(source, attached_optimizer(lk.AdamW, source, saved), tmp_path)
    resume_partially(model, attached_optimizer(lk.AdamW, model, penalty), tmp_path)
    assert_same(copied_terms(penalty), copied_terms(saved))


@pytest.mark.parametrize("consolidated", [False, True])
def test_a_partial_load_of_another_storage_is_refused(consolidated, tmp_path):
    model = nn.Linear(32, 3)
    saved, penalty = lk.Penalty(model, 1.0, compact="8bit"), lk.Penalty(model, 1.0)
    for each in (saved, penalty)[: 1 + consolidated]:
        each.consolidate(random_importance(model))
    dcp_save(model, attached_optimizer(lk.AdamW, model, saved), tmp_path)
    before = copied_terms(penalty)
    with pytest.raises(ValueError, match="importance of 'weight' is missing"):
        resume_partially(model, attached_optimizer(lk.AdamW, model, penalty), tmp_path)
    assert_same(copied_terms(penalty), before)


@each_kind
def test_a_distributed_checkpoint_replaces_a_penalty_that_has_tasks(kind, tmp_path):
    (source, saved, *_), (model, penalty, *_) = protected_mlp(), protected_mlp()
    dcp_save(source, attached_optimizer(kind, source, saved), tmp_path)
    dcp_resume(model, attached_optimizer(kind, model, penalty), tmp_path)
    assert_same(copied_terms(penalty), copied_terms(saved))


def test_a_flattened_state_dict_that_would_lose_the_penalty_is_refused():
    model, penalty, *_ = protected_mlp()
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    saved = get_optimizer_state_dict(
        model, lk.AdamW(model.parameters(), penalty=penalty), options=options
    )
    fresh = lk.AdamW(model.parameters(), penalty=lk.Penalty(model, 0.0))
    with pytest.raises((ValueError, KeyError), match="penalty"):
        set_optimizer_state_dict(model, fresh, saved, options=options)
