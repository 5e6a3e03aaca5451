"""How closely the strength holds the KL to the budget, and the warning when it does not."""

import pytest
import torch
from torch import nn

import lifelong_kernels as lk
from bench.common.markov import markov_loss, markov_model, markov_texts
from lifelong_kernels.huggingface import curvature
from tests.support.training import weights
from tests.support.two_tasks import (
    HELD_OUT,
    OPTIMIZERS,
    attached_factory,
    perturb,
    pretrained_with_penalty,
    task_batch,
    train_on_task,
    true_kl,
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("strength", "decay", "least"), [(1e-6, True, 0.75), (1e6, False, 0.6)])
@pytest.mark.parametrize("estimator", [lk.ewc, lk.mas, lk.scp])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_final_kl_is_near_the_budget(name, estimator, strength, decay, least):
    """At a constant rate the KL moves within a band, so the last step may end anywhere in it."""
    model, penalty = pretrained_with_penalty(estimator, strength)
    x, _ = task_batch(0, 4096, 4000)
    before, budget = model(x), lk.Budget(penalty, HELD_OUT, kl=0.05)
    train_on_task(
        model, OPTIMIZERS[name](model.parameters(), penalty), range(200), budget, decay=decay
    )
    assert least < true_kl(before, model(x)).mean() / 0.05 < 1.25


@pytest.mark.parametrize("lr", [2.25e-4, 3e-4, 4.5e-4])
def test_a_low_learning_rate_does_not_overshoot_the_budget(lr):
    model, penalty = pretrained_with_penalty()
    budget = lk.Budget(penalty, HELD_OUT, kl=0.05)
    train_on_task(model, lk.AdamW(model.parameters(), lr, penalty=penalty), range(200), budget)
    assert 0.75 < budget.measure() / 0.05 < 1.25


@pytest.mark.parametrize(
    "sizes", [[1000, *[3] * 7], [512, 256, 128, 64, 32, 16, 8, 4], [500, 0, 500]]
)
def test_batches_may_differ_in_size(sizes):
    model, penalty = pretrained_with_penalty()
    budget = lk.Budget(penalty, task_batch(0, sum(sizes), 1)[0].split(sizes), kl=0.05)
    train_on_task(
        model, lk.AdamW(model.parameters(), 2e-3, penalty=penalty), range(500), budget, decay=True
    )
    assert 0.75 < budget.measure() / 0.05 < 1.25


def test_a_very_large_budget_does_not_slow_learning():
    (model, penalty), (free, _) = pretrained_with_penalty(strength=1e6), pretrained_with_penalty()
    budget = lk.Budget(penalty, HELD_OUT, kl=1e3)
    train_on_task(model, lk.Adam(model.parameters(), 2e-3, penalty=penalty), range(100), budget)
    train_on_task(free, lk.Adam(free.parameters(), 2e-3), range(100))
    torch.testing.assert_close(weights(model), weights(free), atol=0.01, rtol=0)


@pytest.mark.filterwarnings("error")
def test_the_budget_is_met_when_the_anchor_lies_between_two_tasks():
    model, penalty = pretrained_with_penalty(strength=30.0)
    train_on_task(model, lk.Adam(model.parameters(), 2e-3, penalty=penalty), range(100))
    penalty.consolidate(lk.ewc(model, [task_batch(1, 512, 2000)]), floor=0.05)
    penalty.strength = 1e6
    budget = lk.Budget(penalty, HELD_OUT, kl=0.1)
    assert penalty.strength < 1e3
    train_on_task(model, lk.Adam(model.parameters(), 2e-3, penalty=penalty), range(300), budget)
    assert 0.075 < budget.measure() < 0.125


def test_a_step_measures_one_probe_and_seldom_all_batches():
    model, penalty = pretrained_with_penalty()
    calls = []

    def forward(model, batch):
        calls.append(1)
        return model(batch[0])

    budget = lk.Budget(penalty, HELD_OUT, kl=0.05, forward=forward, probes=8)
    train_on_task(model, OPTIMIZERS["lk.AdamW"](model.parameters(), penalty), range(400), budget)
    assert len(budget.history) == 400 and len(calls) < 2 * 400


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("calm_steps", [0, 150])
def test_a_language_model_stays_in_the_band_with_few_shrinkings(calm_steps):
    """After `calm_steps` on its old language, the data shifts to a new one."""
    model, old = markov_model(), markov_texts(0, 144, seed=5)
    penalty = lk.Penalty(model, 1.0)
    curvature.consolidate(penalty, [old[16:]], forward=lk.causal_lm)
    optimizer = lk.AdamW(model.parameters(), 1e-3, penalty=penalty)
    budget, shrinks = lk.Budget(penalty, [old[:16]], kl=0.1, forward=lk.causal_lm), []
    texts = torch.cat([markov_texts(0, 16 * calm_steps or 1, seed=6), markov_texts(1, 16 * 200)])
    for ids in texts.split(16)[: calm_steps + 200]:
        model(ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad(), budget.step()
        shrinks.append(budget.shrinks)
    kls = [row.kl for row in budget.history[calm_steps + 20 :]]
    assert min(kls) >= 0.06 and max(kls) <= 0.1
    assert shrinks[-1] - shrinks[-150] <= 0.05 * 150 and markov_loss(model, 1) < 2.6


def test_the_every_argument_sets_the_interval_of_full_measurements():
    model, penalty = pretrained_with_penalty()
    budget = lk.Budget(penalty, HELD_OUT, kl=0.05, every=10)
    train_on_task(model, OPTIMIZERS["lk.AdamW"](model.parameters(), penalty), range(30), budget)
    assert [row.step for row in budget.history] == [1, 2, 4, 8, 10, 20, 30]
    assert budget.history[-1] == (30, budget.measure(), penalty.strength)


def test_an_adaptive_budget_measures_each_step_for_a_while_after_a_shrinking():
    model, penalty = pretrained_with_penalty()
    optimizer = lk.AdamW(model.parameters(), 0.0, penalty=penalty)
    budget = lk.Budget(penalty, HELD_OUT, kl=0.05, every=10, adaptive=True)
    train_on_task(model, optimizer, range(15), budget)
    perturb(model, 0.3)
    train_on_task(model, optimizer, range(35), budget)
    assert [row.step for row in budget.history] == [1, 2, 4, 8, 10, *range(20, 37), 40, 50]


def with_zero_importances():
    model, penalty = pretrained_with_penalty()
    importance = lk.ewc(model, [task_batch(0, 512, 2000)])
    importance["0.weight"][:8] = 0
    penalty.consolidate(importance, decay=0, online=True)
    return model, penalty


def with_a_released_weight():
    model, penalty = pretrained_with_penalty()
    penalty.release("3.weight")
    return model, penalty


UNMEETABLE = {
    "no floor": (with_zero_importances, OPTIMIZERS["lk.AdamW"]),
    "nothing protects '3.weight'": (with_a_released_weight, OPTIMIZERS["lk.AdamW"]),
    "running statistics": (
        lambda: pretrained_with_penalty(norm=nn.BatchNorm1d),
        OPTIMIZERS["lk.SGD"],
    ),
    "no optimizer applies": (pretrained_with_penalty, lambda params, _: lk.AdamW(params, 2e-3)),
    "learning rate": (pretrained_with_penalty, attached_factory(torch.optim.SGD, lr=0.3)),
}


@pytest.mark.parametrize("cause", UNMEETABLE)
def test_a_budget_that_shrinking_must_keep_warns_once_with_the_cause(cause):
    model, penalty = UNMEETABLE[cause][0]()
    budget = lk.Budget(penalty, HELD_OUT, kl=1e-3)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        train_on_task(model, UNMEETABLE[cause][1](model.parameters(), penalty), range(100), budget)
    assert len(caught) == 1 and cause in budget.reason and budget.enforce() <= 1e-3


@pytest.mark.filterwarnings("error")
def test_a_budget_that_is_tightened_holds_at_once_and_blames_nothing():
    model, penalty = pretrained_with_penalty()
    optimizer = lk.AdamW(model.parameters(), 5e-4, penalty=penalty)
    budget = lk.Budget(penalty, HELD_OUT, kl=0.2)
    train_on_task(model, optimizer, range(150), budget)
    budget.kl = 0.02
    train_on_task(model, optimizer, range(150, 151), budget)
    assert budget.measure() <= 0.02
    train_on_task(model, optimizer, range(151, 250), budget)
    assert 0.015 < budget.enforce() <= 0.02


def test_held_statistics_bring_the_budget_within_reach():
    model, penalty = pretrained_with_penalty(norm=nn.BatchNorm1d)
    penalty.hold_statistics()
    budget = lk.Budget(penalty, HELD_OUT, kl=0.05)
    train_on_task(
        model.train(), OPTIMIZERS["lk.AdamW"](model.parameters(), penalty), range(200), budget
    )
    assert 0.75 < budget.measure() / 0.05 < 1.25 and budget.reason is None


BAD_CALLS = {
    "above 0": lambda p: lk.Budget(p, HELD_OUT, kl=0),
    "finite": lambda p: lk.Budget(p, HELD_OUT, kl=float("nan")),
    "probes": lambda p: lk.Budget(p, HELD_OUT, kl=1, probes=0),
    "every": lambda p: lk.Budget(p, HELD_OUT, kl=1, every=0),
    "no sample": lambda p: lk.Budget(p, [], kl=1),
    r"pass \[batch\]": lambda p: lk.Budget(p, HELD_OUT[0][0], kl=1),
    "no classes": lambda p: lk.Budget(p, HELD_OUT, kl=1, forward=lambda m, b: m(b[0])[:, :1]),
    "lk.Penalty": lambda p: lk.Budget(p.model, HELD_OUT, kl=1),
    "penalty is empty": lambda p: lk.Budget(lk.Penalty(p.model, 1), HELD_OUT, kl=1).step(),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_refused_and_leave_the_strength_alone(message):
    _, penalty = pretrained_with_penalty(strength=3.0)
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message](penalty)
    assert penalty.strength == 3
