"""Permuted MNIST as in homework 14 of Hung-yi Lee's 2021 machine learning course: five tasks, ten
epochs each, and a new Adam for each task. Importances are taken on training data."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import lifelong_kernels as lk

from ..common import mnist
from ..common.mnist import Run
from ..common.models import Batch, mlp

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
    weights: torch.dtype = torch.float32
    optimizer: Any = False  # its `compact`
    penalty: Any = False


# "passes" narrows only the forward and backward pass, and "weights" all but the penalty.
STORAGES = {
    "float32": Storage(),
    "passes": Storage(torch.bfloat16),
    "weights": Storage(torch.bfloat16, optimizer=True),
    "compact": Storage(torch.bfloat16, True, True),
    "8bit": Storage(torch.bfloat16, "8bit", "8bit"),
}


def train(run: Run, folder: Path) -> mnist.Scores:
    """After the estimator's name, "online" moves the anchor to each task's end, and a name from
    STORAGES chooses one."""
    torch.manual_seed(run.seed)
    method, *options = run.method.split()
    storage = next((STORAGES[name] for name in options if name in STORAGES), Storage())
    dtype = storage.weights
    splits = mnist.load(folder)
    pixels = [torch.arange(784), *(torch.randperm(784) for _ in range(TASKS - 1))]
    model = mlp(784, 1024, 512, 256, 10).to(dtype)
    penalty = lk.Penalty(model, run.strength, compact=storage.penalty)

    def part(split: Batch, task: int) -> Batch:
        return ((split[0][:, pixels[task]] - 0.1307) / 0.3081).to(dtype), split[1]

    for task in range(TASKS):
        x, y = part(splits.train, task)
        optimizer = lk.Adam(model.parameters(), run.lr, penalty=penalty, compact=storage.optimizer)
        for _ in range(EPOCHS):
            for chosen in torch.randperm(len(x)).split(BATCH):
                optimizer.zero_grad()
                F.cross_entropy(model(x[chosen]).float(), y[chosen]).backward()
                optimizer.step()
        if method != "none" and task < TASKS - 1:
            batches = list(zip(x.split(500), y.split(500), strict=True))
            importance = getattr(lk, method)(model, batches, max_samples=IMPORTANCE_SAMPLES)
            penalty.consolidate(importance, online="online" in options)

    def score(split: Batch) -> float:
        return mnist.accuracy(model, [part(split, task) for task in range(TASKS)])

    return score(splits.validation), score(splits.test)


def main(argv: list[str]) -> None:
    args = mnist.parser(__doc__, "permuted_mnist").parse_args(argv)
    runs = [Run(method, s, LR, 0) for method, strengths in STRENGTHS.items() for s in strengths]
    results = mnist.complete(runs + [Run("none", 0.0, lr, 0) for lr in (LR, 2e-5)], train, args)
    print("Seed 0, chosen on validation data:")
    mnist.show(results, Run("none", 0.0, LR, 0))
    for method in ("none", *STRENGTHS):
        mnist.show(results, mnist.best(results, method))
    mnist.plot(results, list(STRENGTHS), "Permuted MNIST", args.csv.with_suffix(".png"))

    print(f"Storages, {len(SEEDS)} seeds:")
    methods = ("ewc", "ewc compact", "ewc 8bit")
    arms = [mnist.best(results, "ewc")._replace(method=method) for method in methods]
    results = mnist.complete(
        [run._replace(seed=seed) for run in arms for seed in SEEDS], train, args
    )
    for run in arms:
        mnist.show(results, run)
