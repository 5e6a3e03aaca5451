"""Accuracy of EWC on Split MNIST, with the exact Fisher against true labels.

    python -m bench split_mnist --workers 2

The set-up follows van de Ven 2025, "On the computation of the Fisher information in continual
learning": five two-class tasks, a head for each task, and online EWC with no decay. Unprotected
runs at three learning rates are the baseline. Every setting runs with five seeds.

`validation` and `test` are accuracies in percent, over all tasks. The plot is saved beside the CSV
file.
"""

from pathlib import Path
from statistics import mean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lifelong_kernels as lk

from ..common import mnist, sweep
from ..common.models import Batch, mlp
from ..common.sweep import Run, Scores

TASKS, STEPS, BATCH, SEEDS = 5, 2000, 128, range(5)
METHODS = ("expected", "true")  # the values of `labels=` in lk.ewc
PAPER_STRENGTH, PAPER_LR = 5e3, 1e-3  # the paper's lambda is 1e4, and its penalty has a factor 1/2


def train(run: Run, folder: Path) -> Scores:
    torch.manual_seed(run.seed)
    splits, class_order = mnist.load(folder), torch.randperm(10)
    model = mlp(784, 400, 400, 10)
    penalty = lk.Penalty(model, run.strength)
    optimizer = lk.Adam(model.parameters(), run.lr, penalty=penalty)

    def task_data(split: Batch, task: int) -> Batch:
        classes = class_order[split[1]]
        return split[0][classes // 2 == task], classes[classes // 2 == task] % 2

    def head(model: nn.Module, x: Tensor, task: int) -> Tensor:
        return model(x)[:, 2 * task : 2 * task + 2]

    for task in range(TASKS):
        x, y = task_data(splits.train, task)
        epochs = torch.cat([torch.randperm(len(x)) for _ in range(STEPS * BATCH // len(x) + 1)])
        for chosen in epochs.split(BATCH)[:STEPS]:
            optimizer.zero_grad()
            F.cross_entropy(head(model, x[chosen], task), y[chosen]).backward()
            optimizer.step()
        if run.method != "none" and task < TASKS - 1:
            batches = zip(x.split(512), y.split(512), strict=True)
            fisher = lk.ewc(
                model,
                batches,
                labels=run.method,
                forward=lambda m, b, t=task: (head(m, b[0], t), b[1]),  # type: ignore[misc]
            )
            penalty.consolidate(fisher, online=True)

    def accuracy(split: Batch) -> float:
        tasks = [(task, *task_data(split, task)) for task in range(TASKS)]
        correct = (head(model, x, task).argmax(1) == y for task, x, y in tasks)
        return 100 * mean(mask.float().mean().item() for mask in correct)

    return Scores(accuracy(splits.validation), accuracy(splits.test))


def main(argv: list[str]) -> None:
    args = sweep.parser(__name__, __doc__).parse_args(argv)
    settings = [("none", 0.0, lr) for lr in (PAPER_LR, 1e-4, 1e-5)]
    settings += [(m, s, PAPER_LR) for s in (PAPER_STRENGTH, 50.0, 5e5, 5e7) for m in METHODS]
    results = sweep.run_missing([Run(*s, seed) for s in settings for seed in SEEDS], train, args)
    print("With the paper's settings:")
    for method in ("none", *METHODS):
        strength = 0.0 if method == "none" else PAPER_STRENGTH
        sweep.print_test_score(results, Run(method, strength, PAPER_LR, 0))
    print("Chosen on validation data:")
    for method in ("none", *METHODS):
        sweep.print_test_score(results, sweep.best_run(results, method))
    sweep.plot(results, METHODS, "Split MNIST, by EWC's labels", args.csv.with_suffix(".png"))
