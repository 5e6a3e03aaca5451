"""Split MNIST as in van de Ven 2025, "On the computation of the Fisher information in continual
learning": five two-class tasks with their own heads, and online EWC with no decay."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lifelong_kernels as lk

from ..common import mnist
from ..common.mnist import Run
from ..common.models import Batch, mlp

STEPS, BATCH, SEEDS = 2000, 128, range(5)
METHODS = ("expected", "true")  # EWC's labels
PAPER_STRENGTH, PAPER_LR = 5e3, 1e-3  # the paper's lambda is 1e4, with a factor 1/2


def train(run: Run, folder: Path) -> mnist.Scores:
    torch.manual_seed(run.seed)
    splits, order = mnist.load(folder), torch.randperm(10)
    model = mlp(784, 400, 400, 10)
    penalty = lk.Penalty(model, run.strength)
    optimizer = lk.Adam(model.parameters(), run.lr, penalty=penalty)

    def part(split: Batch, task: int) -> Batch:
        classes = order[split[1]]
        return split[0][classes // 2 == task], classes[classes // 2 == task] % 2

    def head(model: nn.Module, x: Tensor, task: int) -> Tensor:
        return model(x)[:, 2 * task : 2 * task + 2]

    for task in range(5):
        x, y = part(splits.train, task)
        epochs = torch.cat([torch.randperm(len(x)) for _ in range(STEPS * BATCH // len(x) + 1)])
        for chosen in epochs.split(BATCH)[:STEPS]:
            optimizer.zero_grad()
            F.cross_entropy(head(model, x[chosen], task), y[chosen]).backward()
            optimizer.step()
        if run.method != "none" and task < 4:
            batches = zip(x.split(512), y.split(512), strict=True)
            fisher = lk.ewc(
                model,
                batches,
                labels=run.method,
                forward=lambda m, b, t=task: (head(m, b[0], t), b[1]),  # type: ignore[misc]
            )
            penalty.consolidate(fisher, online=True)

    def score(split: Batch) -> float:
        parts = [(task, *part(split, task)) for task in range(5)]
        return 20 * sum(
            (head(model, x, t).argmax(1) == y).float().mean().item() for t, x, y in parts
        )

    return score(splits.validation), score(splits.test)


def main(argv: list[str]) -> None:
    args = mnist.parser(__doc__, "split_mnist").parse_args(argv)
    settings = [("none", 0.0, lr) for lr in (PAPER_LR, 1e-4, 1e-5)]
    settings += [(m, s, PAPER_LR) for s in (PAPER_STRENGTH, 50.0, 5e5, 5e7) for m in METHODS]
    results = mnist.complete([Run(*s, seed) for s in settings for seed in SEEDS], train, args)
    print("With the paper's settings:")
    for method in ("none", *METHODS):
        mnist.show(results, Run(method, 0.0 if method == "none" else PAPER_STRENGTH, PAPER_LR, 0))
    print("Chosen on validation data:")
    for method in ("none", *METHODS):
        mnist.show(results, mnist.best(results, method))
    mnist.plot(results, METHODS, "Split MNIST, by EWC's labels", args.csv.with_suffix(".png"))
