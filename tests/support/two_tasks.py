"""A classifier that has learnt task 0, and a task 1 that makes it forget, for tests of Budget."""

import copy
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

import lifelong_kernels as lk

TEACHERS = torch.randn(2, 12, 5, generator=torch.Generator().manual_seed(0))


def task_batch(task, count, seed):
    """Task 1 has other labels than task 0, and its inputs have another mean."""
    x = torch.randn(count, 12, generator=torch.Generator().manual_seed(seed))
    return x + task, (x @ TEACHERS[task]).argmax(1)


def train_on_task(model, optimizer, steps, budget=None, task=1, decay=None):
    schedule = decay and torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(steps))
    for step in steps:
        x, y = task_batch(task, 128, step)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        for each in filter(None, (schedule, budget)):
            each.step()


@cache
def _pretrained(norm):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 32), norm(32), nn.ReLU(), nn.Linear(32, 5))
    train_on_task(model, torch.optim.Adam(model.parameters(), 0.01), range(1000, 1060), task=0)
    return model


def pretrained_with_penalty(estimator=lk.ewc, strength=1.0, floor=0.05, norm=nn.Identity):
    model = copy.deepcopy(_pretrained(norm))
    penalty = lk.Penalty(model, strength)
    penalty.consolidate(estimator(model, [task_batch(0, 512, 2000)]), floor=floor)
    return model, penalty


def attached_factory(kind, **settings):
    def make(params, penalty):
        penalty.attach(optimizer := kind(params, **settings))
        return optimizer

    return make


HELD_OUT = [task_batch(0, 256, 3000 + n) for n in range(8)]


OPTIMIZERS = {
    "lk.AdamW": lambda params, penalty: lk.AdamW(params, 2e-3, penalty=penalty),
    "lk.SGD": lambda params, penalty: lk.SGD(params, 5e-3, 0.9, nesterov=True, penalty=penalty),
    "torch Adam": attached_factory(torch.optim.Adam, lr=2e-3),
    "torch SGD": attached_factory(torch.optim.SGD, lr=5e-3, momentum=0.9),
}


def true_kl(before, after):
    p, q = before.double().log_softmax(-1), after.double().log_softmax(-1)
    return (p.exp() * (p - q)).nan_to_num().sum(-1)


def perturb(model, size):
    with torch.no_grad():
        for param in model.parameters():
            param.add_(size * torch.randn_like(param))


def measuring_budget(model, batches, **options):
    """A Budget with no limit, which only measures the KL from the current weights."""
    return lk.Budget(lk.Penalty(model, 1.0), batches, kl=None, **options)
