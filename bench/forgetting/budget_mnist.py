"""Accuracy on permuted MNIST under a budget, against the best fixed strength.

    python -m bench budget_mnist --workers 2

An MLP learns five tasks, for one epoch each. EWC, MAS and SCP each run with the same three budgets
and with five fixed strengths, for three seeds. The budget measures validation digits, and the best
fixed strength is chosen on those too. `validation` and `test` are accuracies in percent, over all
tasks.
"""

from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import lifelong_kernels as lk

from ..common import mnist, sweep
from ..common.models import Batch, mlp
from ..common.report import Report

TASKS, BATCH, LR = 5, 128, 1e-3
IMPORTANCE_SAMPLES, BUDGET_SAMPLES, TEST_SAMPLES = 5000, 2048, 10_000
BUDGETS = (0.01, 0.03, 0.1)
INITIAL_STRENGTHS = (1.0, 1e-6, 1e6)  # one for each seed; the budget must recover from any
FIXED_STRENGTHS = {  # half a decade apart
    "ewc": [10 ** (n / 2) for n in range(1, 6)],
    "mas": [10 ** (n / 2) for n in range(-5, 0)],
    "scp": [10 ** (n / 2) for n in range(-1, 4)],
}


class Run(NamedTuple):
    method: str
    budget: float | None  # None keeps the strength fixed
    strength: float
    seed: int


def train(folder: Path, run: Run) -> dict[str, Any]:
    """Returns the run's row of the CSV file."""
    torch.manual_seed(run.seed)
    splits, model = mnist.load(folder), mlp(784, 256, 256, 10)
    pixel_orders = mnist.pixel_orders(TASKS)
    penalty, test_kls = lk.Penalty(model, run.strength), []

    def old_batches(split: Batch, task: int, count: int) -> tuple[Tensor, ...]:
        """Returns `count` images, which take their pixel order from the earlier tasks in turn."""
        generator = torch.Generator().manual_seed(run.seed)
        chosen = torch.randperm(len(split[0]), generator=generator)[:count]
        x = torch.stack([mnist.permuted(split, order)[0][chosen] for order in pixel_orders[:task]])
        return x[torch.arange(count) % task, torch.arange(count)].split(256)

    for task, pixel_order in enumerate(pixel_orders):
        x, y = mnist.permuted(splits.train, pixel_order)
        optimizer = lk.Adam(model.parameters(), LR, penalty=penalty)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(x) // BATCH)
        budget = meter = None
        if run.budget and task > 0:
            held_out = old_batches(splits.validation, task, BUDGET_SAMPLES)
            budget = lk.Budget(penalty, held_out, kl=run.budget)
            # With kl=None, a Budget only measures.
            meter = lk.Budget(penalty, old_batches(splits.test, task, TEST_SAMPLES), kl=None)
        for chosen in torch.randperm(len(x)).split(BATCH)[:-1]:
            optimizer.zero_grad()
            F.cross_entropy(model(x[chosen]), y[chosen]).backward()
            optimizer.step()
            schedule.step()
            if budget:
                budget.step()
        if budget and meter:
            budget.enforce()
            test_kls.append(f"{meter.measure():.4f}")
        if task < TASKS - 1:
            x, y = x[:IMPORTANCE_SAMPLES], y[:IMPORTANCE_SAMPLES]
            batches = list(zip(x.split(500), y.split(500), strict=True))
            penalty.consolidate(getattr(lk, run.method)(model, batches), online=True, floor=0.05)

    def accuracy(split: Batch) -> float:
        return mnist.accuracy(model, [mnist.permuted(split, order) for order in pixel_orders])

    return run._asdict() | {
        "validation": accuracy(splits.validation),
        "test": accuracy(splits.test),
        "test_kl_after_each_task": " ".join(test_kls),
    }


def main(argv: list[str]) -> None:
    parser = sweep.parser(__name__, __doc__, resumes=False)
    args = parser.parse_args(argv)
    runs = []
    for method, strengths in FIXED_STRENGTHS.items():
        for seed, initial_strength in enumerate(INITIAL_STRENGTHS):
            runs += [Run(method, kl, initial_strength, seed) for kl in BUDGETS]
            runs += [Run(method, None, strength, seed) for strength in strengths]
    report, rows = Report(args.csv), []
    with sweep.process_pool(args.workers) as pool:
        for row in pool.map(partial(train, args.data or mnist.download()), runs):
            report.add(**row)
            rows.append(row)

    def mean_score(split: str, **settings: Any) -> float:
        return mean(row[split] for row in rows if settings.items() <= row.items())

    for method, strengths in FIXED_STRENGTHS.items():
        fixed = partial(mean_score, method=method, budget=None)
        best = max(strengths, key=lambda strength: fixed("validation", strength=strength))
        budgets = [f"{kl:g}: {mean_score('test', method=method, budget=kl):.2f}" for kl in BUDGETS]
        print(f"{method}: {fixed('test', strength=best):.2f} at {best:.3g}; budgets", *budgets)
