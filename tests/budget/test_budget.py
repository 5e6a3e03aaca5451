"""`lk.Budget`: what it measures, how well it steers, and when it gives up."""

import copy
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lifelong_kernels as lk
from lifelong_kernels.budget import reference
from tests.support.checkpoints import FIXTURES, saved_and_loaded
from tests.support.lora import llama, text_batch
from tests.support.oracle import assert_same
from tests.support.training import weights

TEACHERS = torch.randn(2, 12, 5, generator=torch.Generator().manual_seed(0))


def data(task, count, seed):
    """The second task lies elsewhere in the input space, and has other labels."""
    x = torch.randn(count, 12, generator=torch.Generator().manual_seed(seed))
    return x + task, (x @ TEACHERS[task]).argmax(1)


def learn(model, optimizer, steps, budget=None, task=1, decay=None):
    schedule = decay and torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(steps))
    for step in steps:
        x, y = data(task, 128, step)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        for each in filter(None, (schedule, budget)):
            each.step()


@cache
def _pretrained(norm):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 32), norm(32), nn.ReLU(), nn.Linear(32, 5))
    learn(model, torch.optim.Adam(model.parameters(), 0.01), range(1000, 1060), task=0)
    return model


def protected(estimator=lk.ewc, strength=1.0, floor=0.05, norm=nn.Identity):
    model = copy.deepcopy(_pretrained(norm))
    penalty = lk.Penalty(model, strength)
    penalty.consolidate(estimator(model, [data(0, 512, 2000)]), floor=floor)
    return model, penalty


def attach(kind, **settings):
    def make(params, penalty):
        penalty.attach(optimizer := kind(params, **settings))
        return optimizer

    return make


HELD_OUT = [data(0, 256, 3000 + n) for n in range(8)]
OPTIMIZERS = {
    "lk.AdamW": lambda params, penalty: lk.AdamW(params, 2e-3, penalty=penalty),
    "lk.SGD": lambda params, penalty: lk.SGD(params, 5e-3, 0.9, nesterov=True, penalty=penalty),
    "torch Adam": attach(torch.optim.Adam, lr=2e-3),
    "torch SGD": attach(torch.optim.SGD, lr=5e-3, momentum=0.9),
}


def true_kl(before, after):
    p, q = before.double().log_softmax(-1), after.double().log_softmax(-1)
    return (p.exp() * (p - q)).nan_to_num().sum(-1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("strength", [1e-6, 1e6])
@pytest.mark.parametrize("estimator", [lk.ewc, lk.mas, lk.scp])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_final_kl_is_near_the_budget(name, estimator, strength):
    model, penalty = protected(estimator, strength)
    x, _ = data(0, 4096, 4000)
    before, budget = model(x), lk.Budget(penalty, HELD_OUT, kl=0.05)
    learn(model, OPTIMIZERS[name](model.parameters(), penalty), range(200), budget)
    assert 0.75 < true_kl(before, model(x)).mean() / 0.05 < 1.25


@pytest.mark.parametrize("lr", [2.25e-4, 3e-4, 4.5e-4])
def test_slow_weights_do_not_coast_past_the_budget(lr):
    model, penalty = protected()
    budget = lk.Budget(penalty, HELD_OUT, kl=0.05)
    learn(model, lk.AdamW(model.parameters(), lr, penalty=penalty), range(200), budget)
    assert 0.75 < budget.measure() / 0.05 < 1.25


@pytest.mark.parametrize(
    "sizes", [[1000, *[3] * 7], [512, 256, 128, 64, 32, 16, 8, 4], [500, 0, 500]]
)
def test_batches_may_differ_in_size(sizes):
    model, penalty = protected()
    budget = lk.Budget(penalty, data(0, sum(sizes), 1)[0].split(sizes), kl=0.05)
    learn(
        model, lk.AdamW(model.parameters(), 2e-3, penalty=penalty), range(500), budget, decay=True
    )
    assert 0.75 < budget.measure() / 0.05 < 1.25


def test_a_budget_that_nothing_reaches_does_not_hold_learning_back():
    (model, penalty), (free, _) = protected(strength=1e6), protected()
    budget = lk.Budget(penalty, HELD_OUT, kl=1e3)
    learn(model, lk.Adam(model.parameters(), 2e-3, penalty=penalty), range(100), budget)
    learn(free, lk.Adam(free.parameters(), 2e-3), range(100))
    torch.testing.assert_close(weights(model), weights(free), atol=0.01, rtol=0)


@pytest.mark.filterwarnings("error")
def test_it_steers_a_penalty_whose_anchor_lies_between_two_tasks():
    model, penalty = protected(strength=30.0)
    learn(model, lk.Adam(model.parameters(), 2e-3, penalty=penalty), range(100))
    penalty.consolidate(lk.ewc(model, [data(1, 512, 2000)]), floor=0.05)
    penalty.strength = 1e6
    budget = lk.Budget(penalty, HELD_OUT, kl=0.1)
    assert penalty.strength < 1e3
    learn(model, lk.Adam(model.parameters(), 2e-3, penalty=penalty), range(300), budget)
    assert 0.075 < budget.measure() < 0.125


def test_a_thousand_steps_cost_ten_passes_over_the_batches():
    model, penalty = protected()
    calls = []
    budget = lk.Budget(penalty, HELD_OUT, kl=0.05, forward=lambda m, b: calls.append(1) or m(b[0]))
    learn(model, OPTIMIZERS["lk.AdamW"](model.parameters(), penalty), range(1000), budget)
    assert len(calls) <= 0.03 * 3 * 1000  # a step is worth three forward passes


def test_every_measures_all_batches_at_its_interval():
    model, penalty = protected()
    budget = lk.Budget(penalty, HELD_OUT, kl=0.05, every=10)
    learn(model, OPTIMIZERS["lk.AdamW"](model.parameters(), penalty), range(30), budget)
    assert [row.step for row in budget.history] == [1, 2, 4, 8, 10, 20, 30]
    assert budget.history[-1] == (30, budget.measure(), penalty.strength)


def unfloored():
    model, penalty = protected()
    importance = lk.ewc(model, [data(0, 512, 2000)])
    importance["0.weight"][:8] = 0
    penalty.consolidate(importance, decay=0, online=True)
    return model, penalty


def released():
    model, penalty = protected()
    penalty.release("3.weight")
    return model, penalty


UNMEETABLE = {
    "no floor": (unfloored, OPTIMIZERS["lk.AdamW"]),
    "nothing protects '3.weight'": (released, OPTIMIZERS["lk.AdamW"]),
    "running statistics": (lambda: protected(norm=nn.BatchNorm1d), OPTIMIZERS["lk.SGD"]),
    "no optimizer applies": (protected, lambda params, _: lk.AdamW(params, 2e-3)),
    "learning rate": (protected, attach(torch.optim.SGD, lr=0.3)),
}


@pytest.mark.parametrize("cause", UNMEETABLE)
def test_a_budget_out_of_reach_says_why_and_does_not_run_away(cause):
    model, penalty = UNMEETABLE[cause][0]()
    budget = lk.Budget(penalty, HELD_OUT, kl=1e-3)
    with pytest.warns(RuntimeWarning, match=cause) as said:
        learn(model, UNMEETABLE[cause][1](model.parameters(), penalty), range(600), budget)
    early, late = ([r.strength for r in budget.history if (r.step > 200) == b] for b in (0, 1))
    assert max(late) < 3 * max(early) and len(said) == 1 and cause in budget.reason


def test_held_statistics_bring_the_budget_within_reach():
    model, penalty = protected(norm=nn.BatchNorm1d)
    penalty.hold_statistics()
    budget = lk.Budget(penalty, HELD_OUT, kl=0.05)
    learn(model.train(), OPTIMIZERS["lk.AdamW"](model.parameters(), penalty), range(200), budget)
    assert 0.75 < budget.measure() / 0.05 < 1.25 and budget.reason is None


def nudge(model, size):
    with torch.no_grad():
        for param in model.parameters():
            param.add_(size * torch.randn_like(param))


def meter(model, batches, **options):
    return lk.Budget(lk.Penalty(model, 1.0), batches, kl=None, **options)


def test_the_kl_of_a_language_model_is_a_mean_over_labelled_tokens(device):
    model, batches = llama().to(device), [text_batch(5), text_batch(2, 9, seed=1)]

    def rows():
        for batch in batches:
            for ids, mask, labels in zip(*batch.values(), strict=True):
                logits = model(ids[mask == 1][None].to(device)).logits[0, :-1]
                yield logits[labels[mask == 1][1:] >= 0]

    before, budget = torch.cat([*rows()]), meter(model, iter(batches), forward=lk.causal_lm)
    assert budget.measure() == 0
    nudge(model, 0.05)
    assert budget.measure() == pytest.approx(
        true_kl(before, torch.cat([*rows()])).mean().item(), 1e-4
    )


def test_the_kl_of_several_labels_is_their_sum():
    model, x = nn.Linear(4, 3), torch.randn(9, 4)
    before, budget = model(x), meter(model, [(x, torch.ones(9, 3))])
    nudge(model, 0.3)
    pair = (torch.distributions.Bernoulli(logits=z) for z in (before, model(x)))
    assert budget.measure() == pytest.approx(
        torch.distributions.kl_divergence(*pair).sum().item() / 9, 1e-4
    )


@pytest.mark.parametrize("sharpness", [0.1, 3.0])
@pytest.mark.parametrize("change", [0.03, 1.0])
def test_a_vocabulary_of_150000_is_sampled_without_bias(sharpness, change):
    model = nn.Embedding(16, 150_000)
    with torch.no_grad():
        model.weight.mul_(sharpness)[:, -5:] = -torch.inf
    before = model.weight.detach().clone()
    budget = meter(model, [torch.arange(16)] * 32, forward=lambda m, ids: m(ids))
    nudge(model, change)
    assert budget.measure() == pytest.approx(true_kl(before, model.weight).mean().item(), 0.05)
    entries = budget.state_dict()["reference"]["entries"]
    assert sum(own["expected"].nbytes for (own,) in entries) <= 4 * reference.NUMBERS


def test_too_many_positions_are_refused(monkeypatch):
    monkeypatch.setattr(reference, "LIMIT", 1000)
    with pytest.raises(ValueError, match="pass fewer"):
        meter(nn.Linear(2, 3), [torch.zeros(100, 2)])


class Restless(nn.Module):
    """It draws, counts and writes to its input in any mode."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.layers(x.add_(torch.randn_like(x)))


def test_it_leaves_modes_buffers_gradients_batches_and_random_state_alone():
    model, x = Restless(), torch.randn(8, 3)
    model.layers[2].eval(), model(x.clone()).sum().backward()
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1.0)

    def state():
        grads, modes = [p.grad for p in model.parameters()], [m.training for m in model.modules()]
        return copy.deepcopy(
            [model.state_dict(), grads, torch.tensor(modes), x, torch.get_rng_state()]
        )

    before = state()
    budget = lk.Budget(penalty, torch.utils.data.DataLoader(x, 4, shuffle=True), kl=0.1)
    budget.step()
    with torch.autocast("cpu"), torch.inference_mode():
        assert budget.measure() == 0
    assert_same(state(), before)


def resumed(saved, batches=HELD_OUT, **options):
    model, _ = protected()
    penalty = lk.Penalty(model, 0.0)
    optimizer = lk.AdamW(model.parameters(), penalty=penalty)
    model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
    return model, optimizer, lk.Budget(penalty, batches, kl=1.0, **options)


def interrupted(steps):
    model, penalty = protected()
    optimizer, budget = (
        OPTIMIZERS["lk.AdamW"](model.parameters(), penalty),
        lk.Budget(penalty, HELD_OUT, kl=0.02),
    )
    learn(model, optimizer, range(steps), budget)
    parts = model, optimizer, budget
    return *parts, saved_and_loaded([part.state_dict() for part in parts])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [0, 5, 43])
def test_a_resume_is_bit_for_bit_whatever_batches_it_is_made_with(steps):
    model, optimizer, budget, saved = interrupted(steps)
    twin, other, second = resumed(saved, [data(1, 7, 0)])
    second.load_state_dict(saved[2])
    learn(model, optimizer, range(steps, 90), budget), learn(twin, other, range(steps, 90), second)
    assert_same(weights(twin), weights(model))
    assert second.history == budget.history


def test_state_without_batches_loads_only_beside_the_same_ones():
    _, _, budget, saved = interrupted(20)
    state = saved_and_loaded(budget.state_dict(batches=False))
    with pytest.raises(ValueError, match="same batches"):
        resumed(saved, HELD_OUT[1:])[2].load_state_dict(state)
    second = resumed(saved, HELD_OUT[::-1])[2]
    second.load_state_dict(state)
    assert "batches" not in state["reference"] and second.measure() == budget.measure()


def test_format_4_opens_whole():
    """The fixture is frozen, and so pins the digest too."""
    saved = torch.load(FIXTURES / "format_4_budget.pt", weights_only=True)
    model = nn.Linear(3, 4).double()
    model.load_state_dict(saved["model"])
    budget = meter(model, saved["batches"])
    budget.load_state_dict(saved["budget"])
    assert budget.measure() == pytest.approx(saved["kl"], rel=1e-6) and budget.steps == 3


def test_a_drifted_model_never_becomes_the_reference_in_silence():
    saved = interrupted(20)[3]
    with pytest.raises(RuntimeError, match=r"budget\.load_state_dict"):
        resumed(saved)[2].step()
    with warnings.catch_warnings(action="error"):
        resumed(saved, restart=True)[2].step()

    model, penalty = protected()
    early = copy.deepcopy(penalty.state_dict())
    model.load_state_dict(saved[0]), penalty.load_state_dict(early)
    with pytest.warns(RuntimeWarning, match="had left the loaded penalty's anchor"):
        lk.Budget(penalty, HELD_OUT, kl=0.1).step()


@dataclass
class Sample:
    x: torch.Tensor
    ids: np.ndarray


def test_batches_of_any_class_pass_through_a_file():
    model, batches = nn.Linear(2, 3), [Sample(torch.randn(4, 2), np.arange(4))]
    saved = saved_and_loaded(meter(model, batches, forward=lambda m, b: m(b.x)).state_dict())
    nudge(model, 0.1)
    budget = meter(model, batches, forward=lambda m, b: m(b.x))
    budget.load_state_dict(saved)
    assert budget.measure() > 0


def test_a_failed_load_changes_nothing():
    *_, budget, saved = interrupted(9)
    history, kl = [*budget.history], budget.measure()
    for key in saved[2]:
        with pytest.raises(ValueError, match=r"saved budget"):
            budget.load_state_dict({k: v for k, v in interrupted(0)[3][2].items() if k != key})
    assert (budget.history, budget.measure()) == (history, kl)


BAD = {
    "above 0": lambda p: lk.Budget(p, HELD_OUT, kl=0),
    "finite": lambda p: lk.Budget(p, HELD_OUT, kl=float("nan")),
    "every": lambda p: lk.Budget(p, HELD_OUT, kl=1, every=0),
    "no sample": lambda p: lk.Budget(p, [], kl=1),
    r"pass \[batch\]": lambda p: lk.Budget(p, HELD_OUT[0][0], kl=1),
    "no classes": lambda p: lk.Budget(p, HELD_OUT, kl=1, forward=lambda m, b: m(b[0])[:, :1]),
    "lk.Penalty": lambda p: lk.Budget(p.model, HELD_OUT, kl=1),
    "consolidate first": lambda p: lk.Budget(lk.Penalty(p.model, 1), HELD_OUT, kl=1).step(),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    _, penalty = protected(strength=3.0)
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message](penalty)
    assert penalty.strength == 3


def test_a_grown_head_is_named():
    model = nn.Sequential(nn.Linear(2, 3))
    budget = meter(model, [torch.randn(4, 2)])
    model[0] = nn.Linear(2, 5)
    with pytest.raises(ValueError, match="just the old classes"):
        budget.measure()
