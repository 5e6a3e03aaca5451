"""Accuracy of EWC, MAS and SCP on permuted MNIST, against unprotected training.

    python -m bench permuted_mnist --workers 2

The set-up follows homework 14 of Hung-yi Lee's 2021 machine learning course: five tasks, ten epochs
each, and a new Adam for each task. Unlike the course, we estimate importance on training data.
EWC's best strength is then repeated over three seeds, in float32 and with 16- and 8-bit state.

`validation` and `test` are accuracies in percent, over all tasks. The plot is saved beside the CSV
file.
"""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

import lifelong_kernels as lk

from ..common import mnist, sweep
from ..common.models import Batch, mlp
from ..common.problem import Compact
from ..common.sweep import Run, Scores

TASKS, EPOCHS, BATCH, LR, IMPORTANCE_SAMPLES = 5, 10, 128, 1e-4, 10_000
STRENGTHS = {
    "ewc": (10.0, 100.0, 1000.0),
    "mas": (1e-5, 1e-4, 1e-3),
    "mas online": (1e-4, 1e-3),
    "scp": (0.1, 1.0, 10.0),
    "scp online": (1.0, 10.0),
}
SEEDS = range(3)


class Storage(NamedTuple):
    dtype: torch.dtype = torch.float32  # of the weights
    compact: Compact = False  # of the optimizer and the penalty


STORAGES = {
    "passes": Storage(torch.bfloat16),  # only the forward and backward pass lose precision
    "compact": Storage(torch.bfloat16, True),
    "8bit": Storage(torch.bfloat16, "8bit"),
}


def train(run: Run, folder: Path) -> Scores:
    """`run.method` is an estimator's name or "none", followed by any of these words.

    "online" moves the anchor to the weights at each task's end. A key of STORAGES selects that
    storage in place of float32.
    """
    torch.manual_seed(run.seed)
    method, *options = run.method.split()
    storage = next((STORAGES[name] for name in options if name in STORAGES), Storage())
    splits = mnist.load(folder)
    pixel_orders = mnist.pixel_orders(TASKS)
    model = mlp(784, 1024, 512, 256, 10).to(storage.dtype)
    penalty = lk.Penalty(model, run.strength, compact=storage.compact)

    def task_data(split: Batch, task: int) -> Batch:
        return mnist.permuted(split, pixel_orders[task], storage.dtype)

    for task in range(TASKS):
        x, y = task_data(splits.train, task)
        optimizer = lk.Adam(model.parameters(), run.lr, penalty=penalty, compact=storage.compact)
        for _ in range(EPOCHS):
            for chosen in torch.randperm(len(x)).split(BATCH):
                optimizer.zero_grad()
                F.cross_entropy(model(x[chosen]).float(), y[chosen]).backward()
                optimizer.step()
        if method != "none" and task < TASKS - 1:
            batches = list(zip(x.split(500), y.split(500), strict=True))
            importance = getattr(lk, method)(model, batches, max_samples=IMPORTANCE_SAMPLES)
            penalty.consolidate(importance, online="online" in options)

    def accuracy(split: Batch) -> float:
        return mnist.accuracy(model, [task_data(split, task) for task in range(TASKS)])

    return Scores(accuracy(splits.validation), accuracy(splits.test))


def main(argv: list[str]) -> None:
    args = sweep.parser(__name__, __doc__).parse_args(argv)
    runs = [Run(method, s, LR, 0) for method, strengths in STRENGTHS.items() for s in strengths]
    results = sweep.run_missing(runs + [Run("none", 0.0, lr, 0) for lr in (LR, 2e-5)], train, args)
    print("Seed 0, chosen on validation data:")
    sweep.print_test_score(results, Run("none", 0.0, LR, 0))
    for method in ("none", *STRENGTHS):
        sweep.print_test_score(results, sweep.best_run(results, method))
    sweep.plot(results, list(STRENGTHS), "Permuted MNIST", args.csv.with_suffix(".png"))

    print(f"Storages, {len(SEEDS)} seeds:")
    methods = ("ewc", "ewc compact", "ewc 8bit")
    storage_runs = [sweep.best_run(results, "ewc")._replace(method=method) for method in methods]
    results = sweep.run_missing(
        [run._replace(seed=seed) for run in storage_runs for seed in SEEDS], train, args
    )
    for run in storage_runs:
        sweep.print_test_score(results, run)
