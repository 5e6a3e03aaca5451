"""Saving and loading low-rank terms."""

import pytest
import torch
from torch.testing import assert_close

import lifelong_kernels as lk
from tests.support.checkpoints import FIXTURES, dcp_resume, dcp_save, saved_and_loaded
from tests.support.low_rank import (
    protected_weights,
    random_curvature,
    set_gradients,
    weights_of_each_layout,
)
from tests.support.oracle import assert_same
from tests.support.training import attached_optimizer, weights


@pytest.mark.parametrize(
    "way", ["optimizer", "dcp", "dcp over terms", "dcp over equal terms", "penalty", "file"]
)
@pytest.mark.parametrize("kind", [lk.AdamW, torch.optim.AdamW, torch.optim.SGD])
def test_a_resumed_run_repeats_the_original(device, kind, way, tmp_path):
    model, penalty, _, _ = protected_weights(torch.bfloat16, device, tasks=2)
    penalty.consolidate({"tied": random_curvature()["tied"]}, floor=0.1)
    optimizer = attached_optimizer(kind, model, penalty)
    if way not in ("penalty", "file"):
        set_gradients(0, model), optimizer.step(), optimizer.zero_grad()

    again = weights_of_each_layout(torch.bfloat16, device)
    loaded = lk.Penalty(again, 0.0)
    resumed = attached_optimizer(kind, again, loaded)
    if way == "dcp over terms":
        loaded.consolidate(random_curvature(3), floor=0.1)
    if way == "dcp over equal terms":
        loaded.load_state_dict(penalty.state_dict())
    if way.startswith("dcp"):
        dcp_save(model, optimizer, tmp_path), dcp_resume(again, resumed, tmp_path)
    elif way == "optimizer":
        resumed.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    elif way == "penalty":
        loaded.load_state_dict(saved_and_loaded(penalty.state_dict()))
    else:
        penalty.save(tmp_path / "penalty"), loaded.load(tmp_path / "penalty")
    again.load_state_dict(model.state_dict())
    set_gradients(1, model, again), optimizer.step(), resumed.step()
    assert_same([weights(again), loaded.value()], [weights(model), penalty.value()])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda term: term.pop("roles"), "has no 'roles'"),
        (lambda term: term["tensors"].pop("anchor"), "incomplete"),
        (lambda term: term.update(transposed=True), "do not fit together"),
        (lambda term: term.update(shape=(54, 37)), "has shape"),
        (lambda term: term["tensors"]["anchor"].fill_(torch.nan), "NaN"),
    ],
)
def test_damaged_state_is_refused_and_changes_nothing(damage, message):
    _, penalty, _, _ = protected_weights()
    state, before = saved_and_loaded(penalty.state_dict()), penalty.value()
    damage(state["low_rank"]["linear"])
    with pytest.raises(ValueError, match=message):
        penalty.load_state_dict(state)
    assert penalty.value() == before


@pytest.mark.parametrize("way", ["penalty", "optimizer", "file"])
def test_format_4_opens_whole(way):
    """Every layout has two tasks, but for a weight that is still at its anchor and has a floor."""
    saved, model = torch.load(FIXTURES / "format_4.pt", weights_only=True), weights_of_each_layout()
    model.load_state_dict(saved["model"])
    penalty = lk.Penalty(model, 0.0)
    optimizer = lk.AdamW(model.parameters(), penalty=penalty)
    if way == "file":
        penalty.load(FIXTURES / "format_4.safetensors")
    else:
        {"penalty": penalty, "optimizer": optimizer}[way].load_state_dict(saved[way])
    assert_close(penalty.value(), saved["value"], rtol=1e-5, atol=0)
    assert penalty.terms["one_row"].is_anchored_at(model.one_row)
    if way == "optimizer":
        optimizer.step()
        assert_close(weights(model), saved["next_weights"])
