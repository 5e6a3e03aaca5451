"""MNIST (LeCun, Cortes and Burges), and a grid of training runs on it that can be resumed."""

import argparse
import csv
import gzip
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

import torch
from torch import Tensor

from .models import Batch

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
DEFAULT_FOLDER = Path("results/mnist")
FILES = [
    f"{part}-{kind}-ubyte.gz"
    for part in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]
VALIDATION = 5000  # the last of the training digits


class Splits(NamedTuple):
    train: Batch
    validation: Batch
    test: Batch


@cache
def load(folder: Path) -> Splits:
    """Pixels in [0, 1], as rows of 784."""

    def read(name: str) -> Tensor:
        values = torch.frombuffer(
            bytearray(gzip.decompress((folder / name).read_bytes())), dtype=torch.uint8
        )
        return values[16:].view(-1, 784) / 255 if "images" in name else values[8:].long()

    x, y, *test = map(read, FILES)
    return Splits(
        (x[:-VALIDATION], y[:-VALIDATION]), (x[-VALIDATION:], y[-VALIDATION:]), (test[0], test[1])
    )


class Run(NamedTuple):
    method: str
    strength: float
    lr: float
    seed: int


Scores = tuple[float, float]  # percent right on validation and test data, over all tasks
Results = dict[Run, Scores]


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "--data", type=Path, help=f"the idx files (default: fetch to {DEFAULT_FOLDER})"
    )
    result.add_argument(
        "--csv", type=Path, default=f"results/{name}.csv", help="runs in it are not repeated"
    )
    result.add_argument("--workers", type=int, default=torch.get_num_threads())
    return result


def fetch() -> Path:
    DEFAULT_FOLDER.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        if not (DEFAULT_FOLDER / name).exists():
            with urllib.request.urlopen(f"{MIRROR}/{name}") as response:
                (DEFAULT_FOLDER / name).write_bytes(response.read())
    return DEFAULT_FOLDER


def pool(workers: int) -> ProcessPoolExecutor:
    """With a thread for each."""
    return ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,))


@torch.no_grad()
def accuracy(model: torch.nn.Module, tasks: Sequence[Batch]) -> float:
    """In percent, over all of them."""
    return 100 * mean((model(x).argmax(1) == y).float().mean().item() for x, y in tasks)


def complete(
    runs: Sequence[Run], train: Callable[[Run, Path], Scores], args: argparse.Namespace
) -> Results:
    """The scores of `runs`, training those that the CSV file lacks."""
    if not args.csv.exists():
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        args.csv.write_text(",".join([*Run._fields, "validation", "test"]) + "\n")
    _, *rows = csv.reader(args.csv.read_text().splitlines())
    known = {
        Run(m, float(s), float(lr), int(n)): (float(v), float(t)) for m, s, lr, n, v, t in rows
    }
    with pool(args.workers) as workers:
        jobs = {
            workers.submit(train, run, args.data or fetch()): run
            for run in runs
            if run not in known
        }
        for job in as_completed(jobs):
            known[jobs[job]] = scores = job.result()
            with args.csv.open("a") as file:
                print(*jobs[job], *(f"{score:.3f}" for score in scores), sep=",", file=file)
    return {run: known[run] for run in runs}


def over_seeds(results: Results, run: Run, split: int) -> tuple[float, float]:
    """The mean and its standard error, over the runs that differ from `run` in their seed alone."""
    scores = [scores[split] for other, scores in results.items() if other[:3] == run[:3]]
    return mean(scores), stdev(scores) / len(scores) ** 0.5 if len(scores) > 1 else 0.0


def best(results: Results, method: str) -> Run:
    """Chosen on validation data."""
    runs = (run for run in results if run.method == method)
    return max(runs, key=lambda run: over_seeds(results, run, 0)[0])


def show(results: Results, run: Run) -> None:
    score, error = over_seeds(results, run, 1)
    print(f"{run.method:12} strength {run.strength:<8g} lr {run.lr:<7g} {score:.2f} ± {error:.2f}")


def plot(results: Results, methods: Sequence[str], title: str, path: Path) -> None:
    """Test accuracy against strength, with the best unprotected run as a line."""
    from matplotlib.figure import Figure

    figure = Figure((7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for method in methods:
        runs = sorted({run._replace(seed=0) for run in results if run.method == method})
        scores, errors = zip(*(over_seeds(results, run, 1) for run in runs), strict=True)
        axes.errorbar([run.strength for run in runs], scores, errors, marker="o", label=method)
    baseline = best(results, "none")
    label = f"unprotected, best lr ({baseline.lr:g})"
    axes.axhline(over_seeds(results, baseline, 1)[0], color="gray", linestyle="--", label=label)
    axes.set(xscale="log", xlabel="strength", ylabel="test accuracy, all tasks (%)", title=title)
    figure.legend(loc="outside right upper", fontsize=8)
    figure.savefig(path, dpi=110)
