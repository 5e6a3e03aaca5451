"""BatchNorm's running statistics: their drift in the summary, and `hold_statistics`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import lifelong_kernels as lk
from tests.support.checkpoints import dcp_resume, dcp_save, saved_and_loaded
from tests.support.oracle import assert_same

X = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))


def batch_norm_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def drifted_model():
    """The model, its penalty, and what it predicted when it was consolidated."""
    model = batch_norm_mlp()
    model(X)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1.0)
    before = model.eval()(X)
    model.train()(X + 5)
    return model, penalty, before


def is_held(model, before):
    """Whether the model still predicts `before` after a training-mode pass over shifted data."""
    model.train()(X + 5)
    return model.train()(X).equal(before)


def test_the_summary_shows_drifted_statistics_and_holding_restores_them():
    model, penalty, before = drifted_model()
    row = penalty.summary()["1.running_mean"]
    assert row.drift > 0.1 and row.unprotected_share == 1 and not is_held(model, before)
    penalty.hold_statistics()
    assert is_held(model, before) and penalty.summary()["1.running_var"] == (0, 0, 0)
    model(X).sum().backward()
    assert model[1].weight.grad.any() and model.training and model[0].training
    penalty.hold_statistics(False)
    assert model[1].training and not is_held(model, before)


def test_update_bn_keeps_held_statistics_and_any_penalty_can_release_them():
    model, penalty, before = drifted_model()
    penalty.hold_statistics()
    torch.optim.swa_utils.update_bn([X + 5], model)
    assert is_held(model, before)
    lk.Penalty(model, 1.0).hold_statistics(False)
    assert not is_held(model, before)


def test_statistics_held_before_the_first_task_stay_held():
    model = batch_norm_mlp()
    penalty, before = lk.Penalty(model, 1.0), model.eval()(X)
    penalty.hold_statistics()
    for _ in range(2):
        penalty.consolidate(lk.mas(model, [X]))
        assert is_held(model, before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_model_is_held_independently(clone):
    model, penalty, before = drifted_model()
    penalty.hold_statistics()
    copied_model, copied_penalty = clone((model, penalty))
    assert is_held(copied_model, before)
    copied_penalty.hold_statistics(False)
    assert is_held(model, before) and not is_held(copied_model, before)


def test_a_converted_layer_stays_held_and_a_fresh_one_is_free():
    model, penalty, before = drifted_model()
    penalty.hold_statistics()
    nn.SyncBatchNorm.convert_sync_batchnorm(model).train()(X + 5)
    penalty.value()
    assert is_held(model, before)
    model[1] = nn.BatchNorm1d(4)
    penalty.release(*penalty.lost)
    assert model.train()[1].training and "1.running_mean" not in penalty.summary()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("way", ["state_dict", "file", "optimizer", "distributed"])
def test_every_kind_of_checkpoint_restores_the_statistics(way, held, tmp_path):
    (model, penalty, before), fresh = drifted_model(), batch_norm_mlp()
    penalty.hold_statistics(held)
    loaded = lk.Penalty(fresh, 0.0)
    if way == "state_dict":
        loaded.load_state_dict(saved_and_loaded(penalty.state_dict()))
    elif way == "file":
        penalty.save(tmp_path / "a"), loaded.load(tmp_path / "a")
    else:
        old, new = (lk.AdamW(each.model.parameters(), penalty=each) for each in (penalty, loaded))
        if way == "optimizer":
            new.load_state_dict(saved_and_loaded(old.state_dict()))
        else:
            dcp_save(model, old, tmp_path), dcp_resume(fresh, new, tmp_path)
    assert loaded.holds_statistics == held == (not fresh.train()[1].training)
    loaded.hold_statistics(), penalty.hold_statistics()
    assert_same([*fresh.buffers()][:2], [*model.buffers()][:2])
    assert is_held(fresh, before)
