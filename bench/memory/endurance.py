"""100,000 steps across 100 consolidations, with the process's resident memory along the way."""

import resource
from pathlib import Path

import torch

import lifelong_kernels as lk

from ..common.models import mlp, summed_loss


def main(argv: list[str]) -> None:
    model = mlp(32, 64, 10)
    penalty = lk.Penalty(model, 1.0)
    optimizer = lk.AdamW(model.parameters(), penalty=penalty, max_grad_norm=1.0)
    for task in range(1, 101):
        x, y = torch.randn(16, 32), torch.randint(10, (16,))
        for _ in range(1000):
            optimizer.zero_grad()
            summed_loss(model(x), y).backward()
            optimizer.step()
        penalty.consolidate(lk.ewc(model, [(x, y)]))
        if task in (2, 10, 50, 100):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"after task {task:3}: {pages * resource.getpagesize() / 1e6:.1f} MB")
