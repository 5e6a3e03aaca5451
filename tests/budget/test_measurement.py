"""The KL divergence that `lk.Budget` measures."""

import copy

import pytest
import torch
from torch import nn

import lifelong_kernels as lk
from lifelong_kernels.budget import reference
from tests.support.lora import llama, text_batch
from tests.support.oracle import assert_same
from tests.support.two_tasks import measuring_budget, perturb, true_kl


def test_the_kl_of_a_language_model_is_a_mean_over_labelled_tokens(device):
    model, batches = llama().to(device), [text_batch(5), text_batch(2, 9, seed=1)]

    def rows():
        for batch in batches:
            for ids, mask, labels in zip(*batch.values(), strict=True):
                logits = model(ids[mask == 1][None].to(device)).logits[0, :-1]
                yield logits[labels[mask == 1][1:] >= 0]

    before, budget = (
        torch.cat([*rows()]),
        measuring_budget(model, iter(batches), forward=lk.causal_lm),
    )
    assert budget.measure() == 0
    perturb(model, 0.05)
    assert budget.measure() == pytest.approx(
        true_kl(before, torch.cat([*rows()])).mean().item(), 1e-4
    )


def test_the_kl_of_several_labels_is_their_sum():
    model, x = nn.Linear(4, 3), torch.randn(9, 4)
    before, budget = model(x), measuring_budget(model, [(x, torch.ones(9, 3))])
    perturb(model, 0.3)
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
    budget = measuring_budget(model, [torch.arange(16)] * 32, forward=lambda m, ids: m(ids))
    perturb(model, change)
    assert budget.measure() == pytest.approx(true_kl(before, model.weight).mean().item(), 0.05)
    entries = budget.state_dict()["reference"]["entries"]
    assert sum(entry["expected"].nbytes for (entry,) in entries) <= 4 * reference.CAPACITY


def test_too_many_positions_are_refused(monkeypatch):
    monkeypatch.setattr(reference, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="pass fewer"):
        measuring_budget(nn.Linear(2, 3), [torch.zeros(100, 2)])


class SideEffects(nn.Module):
    """Draws random numbers, updates a buffer and overwrites its input, even in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.layers(x.add_(torch.randn_like(x)))


def test_measuring_leaves_modes_buffers_gradients_batches_and_random_state_alone():
    model, x = SideEffects(), torch.randn(8, 3)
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


def test_a_head_that_gained_classes_is_refused():
    model = nn.Sequential(nn.Linear(2, 3))
    budget = measuring_budget(model, [torch.randn(4, 2)])
    model[0] = nn.Linear(2, 5)
    with pytest.raises(ValueError, match="just the old classes"):
        budget.measure()
