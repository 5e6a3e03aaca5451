"""Resident memory over 100,000 steps and 100 consolidations, to reveal a leak.

    python -m bench endurance

A small MLP learns 100 random tasks with AdamW and EWC. The process should be as large after the
last task as after the second. It needs Linux.
"""

import resource
from pathlib import Path

import torch

import lifelong_kernels as lk

from ..common import options
from ..common.models import mlp, summed_loss
from ..common.report import Report


def main(argv: list[str]) -> None:
    parser = options.Parser(__name__, __doc__)
    parser.add_csv()
    report = Report(parser.parse_args(argv).csv)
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
            report.add(task=task, resident_mb=f"{pages * resource.getpagesize() / 1e6:.1f}")
