"""A grid of training runs on MNIST, over methods, strengths, learning rates and seeds."""

import argparse
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from . import mnist, options
from .report import CsvWriter, mean_and_error, read_rows


class Run(NamedTuple):
    method: str
    strength: float
    lr: float
    seed: int


class Scores(NamedTuple):
    """Accuracy in percent, over all tasks."""

    validation: float
    test: float


Results = dict[Run, Scores]


def parser(module: str, description: str | None, resumes: bool = True) -> options.Parser:
    """Returns a parser with `--csv`, `--data` and `--workers`."""
    result = options.Parser(module, description)
    result.add_csv(resumes)
    result.add_mnist()
    result.add_workers()
    return result


def process_pool(workers: int) -> ProcessPoolExecutor:
    """Returns a pool of processes, in each of which torch uses one thread."""
    return ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,))


def run_missing(
    runs: Sequence[Run], train: Callable[[Run, Path], Scores], args: argparse.Namespace
) -> Results:
    """Trains the runs that the CSV file lacks, and returns the scores of all `runs`."""
    writer = CsvWriter(args.csv, resume=True)
    results = {}
    for row in read_rows(args.csv):
        run = Run(row["method"], float(row["strength"]), float(row["lr"]), int(row["seed"]))
        results[run] = Scores(float(row["validation"]), float(row["test"]))
    with process_pool(args.workers) as pool:
        missing = (run for run in runs if run not in results)
        jobs = {pool.submit(train, run, args.data or mnist.download()): run for run in missing}
        for job in as_completed(jobs):
            run, scores = jobs[job], job.result()
            results[run] = scores
            rounded = {split: f"{score:.3f}" for split, score in scores._asdict().items()}
            writer.write(run._asdict() | rounded)
    return {run: results[run] for run in runs}


def over_seeds(
    results: Results, run: Run, split: Literal["validation", "test"]
) -> tuple[float, float]:
    """Returns the mean score and its standard error, over all seeds of the run's settings."""
    repeats = (other for other in results if other._replace(seed=run.seed) == run)
    return mean_and_error([getattr(results[other], split) for other in repeats])


def best_run(results: Results, method: str) -> Run:
    """Returns a run of the method whose settings are best on validation data."""
    runs = (run for run in results if run.method == method)
    return max(runs, key=lambda run: over_seeds(results, run, "validation")[0])


def print_test_score(results: Results, run: Run) -> None:
    score, error = over_seeds(results, run, "test")
    print(f"{run.method:12} strength {run.strength:<8g} lr {run.lr:<7g} {score:.2f} ± {error:.2f}")


def plot(results: Results, methods: Sequence[str], title: str, path: Path) -> None:
    """Draws test accuracy against strength, with the best unprotected run as a horizontal line."""
    from matplotlib.figure import Figure

    figure = Figure((7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for method in methods:
        runs = sorted({run._replace(seed=0) for run in results if run.method == method})
        scores, errors = zip(*(over_seeds(results, run, "test") for run in runs), strict=True)
        axes.errorbar([run.strength for run in runs], scores, errors, marker="o", label=method)
    baseline = best_run(results, "none")
    baseline_score, _ = over_seeds(results, baseline, "test")
    label = f"unprotected, best lr ({baseline.lr:g})"
    axes.axhline(baseline_score, color="gray", linestyle="--", label=label)
    axes.set(xscale="log", xlabel="strength", ylabel="test accuracy, all tasks (%)", title=title)
    figure.legend(loc="outside right upper", fontsize=8)
    figure.savefig(path, dpi=110)
