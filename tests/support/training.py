"""Small models and loops that several test files share."""

import copy

import torch
from torch import nn

import lifelong_kernels as lk

SGD = {"lr": 0.05, "momentum": 0.9, "nesterov": True}
ADAM = {"lr": 0.01}
# Each entry is our optimizer, torch's equivalent, and settings that both take.
OPTIMIZERS = {
    "SGD": (lk.SGD, torch.optim.SGD, SGD),
    "Adam": (lk.Adam, torch.optim.Adam, {**ADAM, "weight_decay": 0.1}),
    "AdamW": (lk.AdamW, torch.optim.AdamW, ADAM),
}


def mlp(dtype=torch.float64, device="cpu"):
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).to(device, dtype)


def identical_mlps(dtype=torch.float64, device="cpu"):
    model = mlp(dtype, device)
    return model, copy.deepcopy(model)


def loss_of(model, seed):
    x = torch.randn(8, 5, generator=torch.Generator().manual_seed(seed))
    return (model(x.to(next(model.parameters()))) - 1).square().mean()


def train(model, optimizer, steps, extra=lambda: 0):
    """`steps` is a count or the seeds of the batches. `extra()` is added to each loss."""
    for seed in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        (loss_of(model, seed) + extra()).backward()
        optimizer.step()


def random_importance(model):
    return {name: torch.rand(p.shape).to(p.device) for name, p in model.named_parameters()}


def weights(model):
    """Copies of the parameters."""
    return [p.detach().clone() for p in model.parameters()]


def assert_weights_close(model, expected_model, **tolerances):
    torch.testing.assert_close(weights(model), weights(expected_model), **tolerances)


class PenaltyInLoss:
    """The usual EWC implementation: it keeps every task, and returns a term to add to the loss."""

    def __init__(self, model, strength):
        self.model, self.strength, self.tasks = model, strength, []

    def consolidate(self, importance):
        params = dict(self.model.named_parameters())
        self.tasks += [(params[n], b, params[n].detach().clone()) for n, b in importance.items()]

    def __call__(self):
        return self.strength * sum((b * (p - anchor) ** 2).sum() for p, b, anchor in self.tasks)


def protected_mlp(dtype=torch.float64, device="cpu", **options):
    """A model with a Penalty, and an identical model with the equivalent PenaltyInLoss.

    Both have consolidated one task, and their weights have since moved away from the anchor.
    """
    model, reference_model = identical_mlps(dtype, device)
    penalty, in_loss = lk.Penalty(model, 0.7, **options), PenaltyInLoss(reference_model, 0.7)
    importance = random_importance(model)
    penalty.consolidate(importance), in_loss.consolidate(importance)
    with torch.no_grad():
        for param in (*model.parameters(), *reference_model.parameters()):
            param.mul_(1.25)
    return model, penalty, reference_model, in_loss


def attached_optimizer(kind, model, penalty, **settings):
    optimizer = kind([p for p in model.parameters() if p.requires_grad], **settings)
    penalty.attach(optimizer)
    return optimizer
