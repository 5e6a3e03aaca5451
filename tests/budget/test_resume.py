"""Saving and loading a `lk.Budget`."""

import copy
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import lifelong_kernels as lk
from lifelong_kernels.budget.digests import digest
from tests.support.checkpoints import FIXTURES, saved_and_loaded
from tests.support.lora import lora_mlp_with_batch_norm
from tests.support.oracle import assert_same
from tests.support.training import weights
from tests.support.two_tasks import (
    HELD_OUT,
    OPTIMIZERS,
    measuring_budget,
    perturb,
    pretrained_with_penalty,
    task_batch,
    train_on_task,
)


def rebuilt_from(saved, batches=HELD_OUT, **options):
    model, _ = pretrained_with_penalty()
    penalty = lk.Penalty(model, 0.0)
    optimizer = lk.AdamW(model.parameters(), penalty=penalty)
    model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
    return model, optimizer, lk.Budget(penalty, batches, kl=1.0, **options)


def trained_and_saved(steps):
    model, penalty = pretrained_with_penalty()
    optimizer, budget = (
        OPTIMIZERS["lk.AdamW"](model.parameters(), penalty),
        lk.Budget(penalty, HELD_OUT, kl=0.02),
    )
    train_on_task(model, optimizer, range(steps), budget)
    parts = model, optimizer, budget
    return *parts, saved_and_loaded([part.state_dict() for part in parts])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [0, 5, 43])
def test_a_resume_is_bit_for_bit_even_in_a_budget_made_with_other_batches(steps):
    model, optimizer, budget, saved = trained_and_saved(steps)
    resumed_model, resumed_optimizer, resumed_budget = rebuilt_from(saved, [task_batch(1, 7, 0)])
    resumed_budget.load_state_dict(saved[2])
    (
        train_on_task(model, optimizer, range(steps, 90), budget),
        train_on_task(resumed_model, resumed_optimizer, range(steps, 90), resumed_budget),
    )
    assert_same(weights(resumed_model), weights(model))
    assert resumed_budget.history == budget.history


def test_state_saved_without_batches_needs_the_same_batches_to_load():
    _, _, budget, saved = trained_and_saved(20)
    state = saved_and_loaded(budget.state_dict(batches=False))
    with pytest.raises(ValueError, match="same batches"):
        rebuilt_from(saved, HELD_OUT[1:])[2].load_state_dict(state)
    resumed_budget = rebuilt_from(saved, HELD_OUT[::-1])[2]
    resumed_budget.load_state_dict(state)
    assert "batches" not in state["reference"] and resumed_budget.measure() == budget.measure()


def test_format_4_opens_whole():
    """The fixture must never be regenerated. Loading it also checks the digest of the batches."""
    saved = torch.load(FIXTURES / "format_4_budget.pt", weights_only=True)
    model = nn.Linear(3, 4).double()
    model.load_state_dict(saved["model"])
    budget = measuring_budget(model, saved["batches"])
    budget.load_state_dict(saved["budget"])
    assert budget.measure() == pytest.approx(saved["kl"], rel=1e-6) and budget.steps == 3


def test_format_5_opens_whole():
    """The fixture must never be regenerated. It has copies, anchors, a free head and a variance."""
    saved = torch.load(FIXTURES / "format_5_model.pt", weights_only=True)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).double()
    model.load_state_dict(saved["model"])
    penalty = lk.Penalty(model, 0.0)
    penalty.load_state_dict(saved["penalty"])
    options = {"forward": lambda m, x: m[:2](x), "likelihood": "gaussian"}
    budget = lk.Budget(penalty, saved["batches"], kl=None, **options)
    budget.load(FIXTURES / "format_5_budget.pt")
    assert budget.measure() == pytest.approx(saved["kl"], rel=1e-9) and budget.steps == 5
    budget.kl = 1e-14
    budget.enforce()
    torch.testing.assert_close(model.state_dict(), saved["shrunk"], atol=1e-5, rtol=0)


def test_a_budget_in_format_3_is_enforced_by_scaling_the_b_of_lora_alone():
    saved = torch.load(FIXTURES / "format_3.pt", weights_only=True)
    model = lora_mlp_with_batch_norm()
    model.load_state_dict(saved["model"])
    penalty = lk.Penalty(model, 0.0)
    budget = lk.Budget(penalty, [saved["x"][:1]], kl=1.0)
    budget.load_state_dict(saved["budget"]), penalty.load_state_dict(saved["penalty"])
    budget.kl = budget.measure() / 4
    assert 0.8 <= budget.enforce() / budget.kl <= 1
    for name, tensor in model.state_dict().items():
        if "lora_" in name:
            assert tensor.equal(saved["model"][name]) == ("lora_A" in name)


def test_a_file_resumes_bit_for_bit_and_holds_no_weight_that_the_penalty_has(tmp_path):
    model, penalty = pretrained_with_penalty()
    penalty.release("3.bias")
    optimizer = lk.AdamW(model.parameters(), 5e-3, penalty=penalty)
    budget = lk.Budget(penalty, HELD_OUT, kl=0.01)
    train_on_task(model, optimizer, range(9), budget)
    budget.save(tmp_path / "budget")
    assert [*torch.load(tmp_path / "budget")["weights"]["copies"]] == ["3.bias"]
    other_model, other_optimizer, other = rebuilt_from(
        saved_and_loaded([model.state_dict(), optimizer.state_dict()])
    )
    other.load(tmp_path / "budget")
    shrinks = budget.shrinks
    train_on_task(model, optimizer, range(9, 20), budget)
    train_on_task(other_model, other_optimizer, range(9, 20), other)
    assert_same(weights(other_model), weights(model))
    assert other.shrinks == budget.shrinks > shrinks


def test_a_file_with_a_flipped_bit_or_cut_short_is_refused_or_loads_unharmed(tmp_path):
    model, path = nn.Linear(3, 4), tmp_path / "budget"
    budget = lk.Budget(lk.Penalty(model, 1.0), [torch.randn(5, 3)], kl=0.1)
    budget.save(path)
    content, expected, refused = path.read_bytes(), copy.deepcopy(budget.state_dict()), 0
    for at in range(0, len(content), 3):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        try:
            budget.load(path)
        except ValueError:
            refused += 1
        assert digest(budget.state_dict()) == digest(expected)
    assert refused > len(content) / 3 / 3  # the rest of a zip archive is padding and dates
    for size in 0, 10, len(content) // 2, len(content) - 1:
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="truncated"):
            budget.load(path)


def test_batches_that_would_not_load_are_refused_when_they_are_saved(tmp_path):
    batches = [{"x": torch.randn(5, 3), "file": tmp_path}]
    budget = measuring_budget(nn.Linear(3, 4), batches, forward=lambda m, b: m(b["x"]))
    with pytest.raises(ValueError, match="batches=False"):
        budget.save(tmp_path / "budget")
    assert not [*tmp_path.iterdir()]


def test_reference_weights_of_another_model_are_refused():
    saved = lk.Budget(lk.Penalty(nn.Linear(3, 4), 1), [torch.randn(5, 3)], kl=1).state_dict()
    with pytest.raises(ValueError, match="'weight', of shape"):
        measuring_budget(nn.Linear(2, 4), [torch.randn(5, 2)]).load_state_dict(saved)


def test_a_drifted_model_never_silently_becomes_the_reference():
    saved = trained_and_saved(20)[3]
    with pytest.raises(RuntimeError, match=r"budget\.load_state_dict"):
        rebuilt_from(saved)[2].step()
    with warnings.catch_warnings(action="error"):
        rebuilt_from(saved, restart=True)[2].step()

    model, penalty = pretrained_with_penalty()
    early = copy.deepcopy(penalty.state_dict())
    model.load_state_dict(saved[0]), penalty.load_state_dict(early)
    with pytest.warns(RuntimeWarning, match="had left the loaded penalty's anchor"):
        lk.Budget(penalty, HELD_OUT, kl=0.1).step()


@dataclass
class Sample:
    x: torch.Tensor
    ids: np.ndarray


def test_batches_of_any_class_can_be_saved_and_loaded():
    model, batches = nn.Linear(2, 3), [Sample(torch.randn(4, 2), np.arange(4))]
    saved = saved_and_loaded(
        measuring_budget(model, batches, forward=lambda m, b: m(b.x)).state_dict()
    )
    perturb(model, 0.1)
    budget = measuring_budget(model, batches, forward=lambda m, b: m(b.x))
    budget.load_state_dict(saved)
    assert budget.measure() > 0


def test_a_failed_load_changes_nothing():
    *_, budget, saved = trained_and_saved(9)
    history, kl = [*budget.history], budget.measure()
    for key in saved[2]:
        with pytest.raises(ValueError, match=r"saved budget"):
            budget.load_state_dict(
                {k: v for k, v in trained_and_saved(0)[3][2].items() if k != key}
            )
    assert (budget.history, budget.measure()) == (history, kl)
