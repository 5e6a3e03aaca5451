"""Checkpoints that earlier releases wrote still load. The fixtures must never be regenerated."""

from collections import namedtuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close

import lifelong_kernels as lk
from lifelong_kernels.checkpoint import schema
from tests.support.checkpoints import FIXTURES, dcp_resume
from tests.support.lora import lora_mlp_with_batch_norm, with_lora
from tests.support.oracle import assert_same
from tests.support.training import attached_optimizer, mlp, weights


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_formats_1_and_2_open_whole(name, version):
    """The fixtures also hold the results of one step from the saved state."""
    saved = torch.load(FIXTURES / f"format_{version}.pt", weights_only=True)[name]
    model = mlp(torch.bfloat16)
    model[0].bias.requires_grad_(False)
    model.load_state_dict(saved["model"])
    penalty, optimizer_penalty = lk.Penalty(model, 0.0), lk.Penalty(model, 0.0)
    penalty.load_state_dict(saved["penalty"])
    optimizer = attached_optimizer(getattr(lk, name), model, optimizer_penalty)
    optimizer.load_state_dict(saved["optimizer"])
    assert penalty.value() == optimizer_penalty.value() == pytest.approx(saved["value"], rel=1e-12)
    for param, grad in zip(model.parameters(), saved["grads"], strict=True):
        param.grad = grad
    optimizer.step()
    assert_same(weights(model), saved["next_weights"])


def test_format_2_opens_whole_with_kronecker_terms():
    """The fixture also holds the value and the gradient that the saved penalty had."""
    saved = torch.load(FIXTURES / "format_2_kronecker.pt", weights_only=True)
    model = with_lora(mlp(), target_modules=["0", "2"])
    model.load_state_dict(saved["model"])
    penalty, optimizer = (
        lk.Penalty(model, 0.0),
        attached_optimizer(lk.AdamW, model, lk.Penalty(model, 0.0)),
    )
    penalty.load_state_dict(saved["penalty"]), optimizer.load_state_dict(saved["optimizer"])
    penalty.add_to_grads()
    assert_close([p.grad for p in model.parameters()], saved["grads"])
    assert_close([penalty.value(), optimizer.penalty.value()], [saved["value"]] * 2)


def test_format_3_opens_whole():
    """The fixtures have a floor, held running statistics and a budget."""
    saved = torch.load(FIXTURES / "format_3.pt", weights_only=True)
    for way in ("penalty", "optimizer", "file"):
        model = lora_mlp_with_batch_norm()
        model.load_state_dict(saved["model"]), model.train()(saved["x"] + 5)
        penalty = lk.Penalty(model, 0.0)
        optimizer = lk.AdamW(model.parameters(), penalty=penalty)
        if way == "file":
            penalty.load(FIXTURES / "format_3.safetensors")
        else:
            {"penalty": penalty, "optimizer": optimizer}[way].load_state_dict(saved[way])
        budget = lk.Budget(penalty, [saved["x"][:1]], kl=1.0)
        budget.load_state_dict(saved["budget"])
        results = [penalty.value().item(), budget.measure(), model.train()(saved["x"])]
        assert_close(results, saved["results"])
        budget.step()
        assert budget.steps == 7 and len(budget.history) == 7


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


@pytest.mark.parametrize("consolidated", [False, True])
def test_a_new_field_of_extras_passes_through_an_optimizers_state(consolidated, monkeypatch):
    """As the docstring of checkpoint/schema.py promises, and for an empty penalty too."""
    defaults = {**schema.Extras._field_defaults, "note": ""}
    monkeypatch.setattr(
        schema, "Extras", namedtuple("Extras", defaults, defaults=defaults.values())
    )
    penalty = lk.Penalty(model := torch.nn.Linear(2, 2), 1.0)
    if consolidated:
        penalty.consolidate(1.0)
    saved, loaded = penalty.export()._replace(extras=schema.Extras(note="kept")), []
    monkeypatch.setattr(penalty, "export", lambda: saved)
    monkeypatch.setattr(penalty, "prepare_load", lambda state, assign: lambda: loaded.append(state))
    optimizer = lk.AdamW(model.parameters(), penalty=penalty)
    optimizer.load_state_dict(optimizer.state_dict())
    assert loaded[0].extras.note == "kept" and len(loaded[0].terms) == 2 * consolidated
