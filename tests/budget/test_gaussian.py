"""A budget for outputs that are no probabilities: regression, a reward model and diffusion."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import lifelong_kernels as lk
from bench.common.markov import WORDS, markov_texts
from lifelong_kernels.huggingface import protect
from tests.support.lora import with_lora
from tests.support.trainers import training_arguments
from tests.support.two_tasks import measuring_budget, perturb


def gaussian_kl(before, after):
    """The definition, for outputs with a row for each position."""
    before, after = before.detach().double(), after.detach().double()
    return ((after - before).square().sum(1).mean() / 2 / before.var(0, correction=0).sum()).item()


@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (-1, 6), (-1, 2, 3), (-1, 3, 1, 2)])
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_kl_is_the_squared_change_over_twice_the_variance(shape, scale, device):
    model = nn.Linear(4, -torch.tensor(shape).prod().item()).to(device)
    x = torch.randn(9, 4, device=device)

    def forward(model, x):
        return scale * model(x).view(shape)

    before = forward(model, x).reshape(-1, abs(shape[-1]))
    budget = measuring_budget(model, x.split(4), forward=forward, likelihood="gaussian")
    assert budget.measure() == 0
    perturb(model, 0.1)
    expected = gaussian_kl(before, forward(model, x).view_as(before))
    assert budget.measure() == pytest.approx(expected, rel=1e-4)


def test_padding_does_not_count():
    model, x, valid = nn.Linear(4, 3), torch.randn(5, 6, 4), torch.rand(5, 6) < 0.6
    options = {
        "forward": lambda m, x: (m(x), torch.where(valid, 0, -100)),
        "likelihood": "gaussian",
    }
    before, budget = model(x[valid]), measuring_budget(model, [x], **options)
    perturb(model, 0.1)
    assert budget.measure() == pytest.approx(gaussian_kl(before, model(x[valid])), rel=1e-4)


def fit(model, loss, steps, rate, penalty=None, budget=None):
    optimizer = lk.AdamW([p for p in model.parameters() if p.requires_grad], rate, penalty=penalty)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        loss(model).backward()
        optimizer.step(), optimizer.zero_grad(), schedule.step()
        if budget:
            budget.step()
    return model


def assert_protected(model, estimate, old_inputs, new_loss, rate, kl):
    """A protected run keeps the budget on unseen inputs, and learns more than shrinking once."""
    options, unseen = {"likelihood": "gaussian"}, old_inputs(2048)
    before, free = model(unseen), copy.deepcopy(model)
    once = lk.Budget(lk.Penalty(free, 0), [old_inputs(1024)], kl=kl, **options)
    assert gaussian_kl(before, fit(free, new_loss, 200, rate)(unseen)) > 3 * kl
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(estimate(model, [old_inputs(512)], labels="sampled", **options), floor=0.05)
    budget = lk.Budget(penalty, [old_inputs(1024)], kl=kl, **options)
    fit(model, new_loss, 200, rate, penalty, budget)
    assert 0.75 * kl <= budget.enforce() <= kl and once.enforce() <= kl
    assert gaussian_kl(before, model(unseen)) <= 1.25 * kl
    with torch.no_grad():
        protected, shrunk = (sum(new_loss(each) for _ in range(20)) for each in (model, free))
    assert protected < 0.9 * shrunk


def test_regression():
    def inputs(count, shift=0):
        return torch.rand(count, 1) * 3 + shift

    def loss(shift):
        return lambda model: F.mse_loss(model(x := inputs(64, shift)), (2 * x).sin())

    torch.manual_seed(0)
    layers = nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    model = fit(nn.Sequential(*layers), loss(0), 400, 1e-2)
    assert_protected(model, lk.ewc, inputs, loss(-4), 2e-3, kl=0.02)


def test_a_diffusion_model_with_lora():
    """It predicts the noise in points of the plane. The last input says which ring to draw."""

    def noised(count, ring=0):
        angle, time, noise = 7 * torch.rand(count, 1), torch.rand(count, 1), torch.randn(count, 2)
        points = (1 - ring / 2) * torch.cat([angle.cos(), angle.sin()], 1) + 2 * ring
        mixed = (1 - time**2).sqrt() * points + time * noise
        return torch.cat([mixed, time, torch.full_like(time, ring)], 1), noise

    def loss(ring):
        def of(model):
            x, noise = noised(128, ring)
            return F.mse_loss(model(x), noise)

        return of

    torch.manual_seed(0)
    layers = nn.Linear(4, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2)
    model = fit(nn.Sequential(*layers), loss(0), 500, 1e-2)
    model = with_lora(model, torch.float32, r=4, target_modules=["0", "2", "4"])
    assert_protected(model, lk.kronecker, lambda count: noised(count)[0], loss(1), 1e-2, kl=0.02)


@pytest.mark.finds_its_device
def test_protect_gives_a_reward_model_the_gaussian_likelihood(tmp_path):
    def rows(language, count, seed=0):
        """A text's reward is how many of its words are even."""
        texts = markov_texts(language, count, seed)
        rewards = (texts % 2 == 0).sum(1) / 2 - 4
        return [{"input_ids": ids, "labels": r} for ids, r in zip(texts, rewards, strict=True)]

    def trainer_for(language):
        settings = {"max_steps": 120, "learning_rate": 3e-3, "save_strategy": "no"}
        settings |= {"per_device_train_batch_size": 32, "logging_steps": 120}
        arguments = training_arguments(tmp_path, **settings)
        return hf.Trainer(model, arguments, train_dataset=rows(language, 1024))

    def rewards():
        return model(markov_texts(0, 1024, seed=2).to(model.device)).logits

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = hf.LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=1, num_labels=1, pad_token_id=0, **sizes
    )
    model = hf.LlamaForSequenceClassification(config)
    trainer_for(0).train()
    before, original = rewards(), copy.deepcopy(model.state_dict())
    free_loss = trainer_for(1).train().training_loss
    assert gaussian_kl(before, rewards()) > 0.02
    model.load_state_dict(original)
    trainer = trainer_for(1)
    protect(trainer, rows(0, 768, seed=1), budget=0.002)
    result = trainer.train()
    assert 0 < result.metrics["protect/kl"] <= 0.002 and result.training_loss < 1.5 * free_loss
    assert gaussian_kl(before, rewards()) == pytest.approx(result.metrics["protect/kl"], rel=0.25)
