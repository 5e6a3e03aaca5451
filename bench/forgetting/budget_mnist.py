"""Five permuted MNIST tasks: one budget for EWC, MAS and SCP, beside a sweep of strengths.

The budget measures validation digits, on which the best strength is chosen too.
"""

from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.nn.functional as F

import lifelong_kernels as lk

from ..common import mnist
from ..common.models import Batch, mlp
from ..common.report import Report

TASKS, BATCH, LR, ESTIMATED, HELD_OUT = 5, 128, 1e-3, 5000, 2048
BUDGETS = (0.01, 0.03, 0.1)
STARTS = (1.0, 1e-6, 1e6)  # the strength that each seed's penalty comes with
SWEEPS = {"ewc": range(1, 6), "mas": range(-5, 0), "scp": range(-1, 4)}  # in half decades


def train(
    folder: Path, constant: bool, run: tuple[str, float | None, float, int]
) -> dict[str, Any]:
    method, kl, strength, seed = run
    torch.manual_seed(seed)
    splits, model = mnist.load(folder), mlp(784, 256, 256, 10)
    pixels = [torch.arange(784), *(torch.randperm(784) for _ in range(TASKS - 1))]
    penalty, ends = lk.Penalty(model, strength), []

    def part(split: Batch, task: int) -> Batch:
        return (split[0][:, pixels[task]] - 0.1307) / 0.3081, split[1]

    def earlier(split: Batch, task: int, count: int) -> Any:
        """Digits of all the tasks before, mixed."""
        order = torch.randperm(len(split[0]), generator=torch.Generator().manual_seed(seed))[:count]
        x = torch.stack([part(split, n)[0][order] for n in range(task)])
        return x[torch.arange(count) % task, torch.arange(count)].split(256)

    for task in range(TASKS):
        x, y = part(splits.train, task)
        optimizer = lk.Adam(model.parameters(), LR, penalty=penalty)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, float(constant), len(x) // BATCH)
        budget = (
            kl and task and lk.Budget(penalty, earlier(splits.validation, task, HELD_OUT), kl=kl)
        )
        meter = budget and lk.Budget(penalty, earlier(splits.test, task, 10_000), kl=None)
        for chosen in torch.randperm(len(x)).split(BATCH)[:-1]:
            optimizer.zero_grad()
            F.cross_entropy(model(x[chosen]), y[chosen]).backward()
            optimizer.step()
            schedule.step()
            if budget:
                budget.step()
        if meter:
            ends.append(f"{meter.measure():.4f}")
        if task < TASKS - 1:
            batches = [*zip(x[:ESTIMATED].split(500), y[:ESTIMATED].split(500), strict=True)]
            penalty.consolidate(getattr(lk, method)(model, batches), online=True, floor=0.05)

    def score(split: Batch) -> float:
        return mnist.accuracy(model, [part(split, task) for task in range(TASKS)])

    return {
        "method": method,
        "budget": kl or "",
        "strength": strength,
        "seed": seed,
        "validation": score(splits.validation),
        "test": score(splits.test),
        "test_kl_after_each_task": " ".join(ends),
    }


def main(argv: list[str]) -> None:
    parser = mnist.parser(__doc__, "budget_mnist")
    parser.add_argument("--constant", action="store_true", help="do not let the learning rate fall")
    args = parser.parse_args(argv)
    runs: list[Any] = [
        run
        for method, sweep in SWEEPS.items()
        for seed, start in enumerate(STARTS)
        for run in [(method, kl, start, seed) for kl in BUDGETS]
        + [(method, None, 10 ** (n / 2), seed) for n in sweep]
    ]
    report, rows = Report(args.csv, torch.device("cpu")), []
    with mnist.pool(args.workers) as pool:
        for row in pool.map(partial(train, args.data or mnist.fetch(), args.constant), runs):
            report.add(**row)
            rows.append(row)

    def score(split: str, **settings: Any) -> float:
        return mean(row[split] for row in rows if settings.items() <= row.items())

    for method, sweep in SWEEPS.items():
        fixed = partial(score, method=method, budget="")
        best = max((10 ** (n / 2) for n in sweep), key=lambda s: fixed("validation", strength=s))
        budgets = [f"{kl:g}: {score('test', method=method, budget=kl):.2f}" for kl in BUDGETS]
        print(f"{method}: {fixed('test', strength=best):.2f} at {best:.3g}; budgets", *budgets)
