"""Saving and loading a `lk.Budget`."""

import copy
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import lifelong_kernels as lk
from tests.support.checkpoints import FIXTURES, saved_and_loaded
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
