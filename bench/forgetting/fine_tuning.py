"""Forgetting under `protect` and under its strongest peers, in full fine-tuning and with LoRA.

    python -m bench fine_tuning --models distilbert/distilgpt2

A model learns German quotations. The methods are compared by their KL from the base model on
English news, at equal loss on German.

1. The target loss keeps 95% of what the best unprotected run gains.
2. Each method has two variants, mostly two learning rates, and one setting. For each variant the
   setting is stepped until two neighbours bracket the target, on validation data and seed 0.
3. Each method's variant with the lowest validation KL is kept.
4. The two runs of `protect`'s bracket, and those of the two best peers, are repeated on more seeds.
5. Each seed's test KL is interpolated to the target loss on test data.

The runs take some hours. Those in the CSV file are not repeated, and --cache keeps what they share.
The plot is saved beside the CSV file. The quotations are from Debian's package fortunes-de, the
news from gensim's test data, and the models are downloaded.
"""

import argparse
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from threading import Lock
from typing import Any, NamedTuple

import torch

from ..common import options, protections
from ..common.protections import LORA_RANK, CacheFilledError, Run
from ..common.report import CsvWriter, Row, mean_and_error, read_rows

KEPT_GAIN, MOST_STEPS, STRONGEST_PEERS = 0.95, 3, 2
MODES = ("full", "lora")
# Two learning rates, from unprotected runs on validation data. The first is the best among rates a
# factor of 2 apart, and the second is a lower one that still reaches the target.
RATES = {
    "distilbert/distilgpt2": {"full": (6e-4, 3e-4), "lora": (4e-3, 2.8e-3)},
    "HuggingFaceTB/SmolLM2-135M-Instruct": {"full": (1.5e-4, 1.06e-4), "lora": (2e-3, 1.4e-3)},
}


class Method(NamedTuple):
    name: str  # of its method in `protections._Runner`
    # From the two rates, the variant (0 or 1) and the step, to a run's rate and setting. Each step
    # up protects more.
    point: Callable[[tuple[float, float], int, int], tuple[float, float]]
    modes: tuple[str, ...] = MODES
    variants: int = 2


METHODS = {
    "protect": Method("protect", lambda r, v, n: (r[v], 0.1 / 3**n)),
    "KL on own text": Method("kl", lambda r, v, n: (r[v], 3.0**n)),
    "replay": Method("replay", lambda r, v, n: (r[v], 0.3 * 3**n)),
    "WiSE-FT": Method("unprotected", lambda r, v, n: (r[v], min(0.85 ** (n + 1), 1.0))),
    "lower rate": Method("unprotected", lambda r, _, n: (r[1] / 2 ** (n / 2), 1.0), variants=1),
    "OSF": Method("osf", lambda r, v, n: (r[1] / 2 ** (1 + n), 0.5 / 2**v), ("full",)),
    "CorDA": Method("corda", lambda r, v, n: (r[0] / 2 ** (1 + n), LORA_RANK * 4**v), ("lora",)),
}


class Runs:
    """Runs each run once, for any number of threads, and keeps its row in the CSV file."""

    def __init__(self, args: argparse.Namespace, pool: Executor) -> None:
        self._args, self._pool, self._csv = args, pool, CsvWriter(args.csv, resume=True)
        self._locks: dict[Run, Lock] = {}
        self._file_lock = Lock()

    def row(self, run: Run) -> Row:
        run = run._replace(rate=float(f"{run.rate:.4g}"), setting=float(f"{run.setting:.4g}"))
        with self._locks.setdefault(run, Lock()):
            while not (row := self._saved(run)):
                paths = self._args.fortunes, self._args.cache
                job = self._pool.submit(protections.train_and_score, run, *paths)
                if not isinstance(job.exception(), CacheFilledError):
                    cells = {k: v and round(v, 1 if v > 9 else 4) for k, v in job.result().items()}
                    with self._file_lock:
                        self._csv.write(run._asdict() | cells)
        return row

    def _saved(self, run: Run) -> Row | None:
        with self._file_lock:
            rows = read_rows(self._csv.path)
        return next(
            (r for r in rows if all(r[k] == str(v) for k, v in run._asdict().items())), None
        )


class Result(NamedTuple):
    """One variant of a method."""

    searched: list[Run]
    nearest: list[Run]  # the two that bracket the target, or else the one that came closest
    validation_kl: float  # inf if no run reached the target


class Comparison:
    """The methods, for one model and mode."""

    def __init__(self, runs: Runs, model: str, mode: str) -> None:
        self._runs, self._rates, self.title = runs, RATES[model][mode], f"{model}, {mode}"
        self._best = Run(model, mode, "unprotected", self._rates[0], 1.0, 0)
        self.results: dict[str, Result] = {}

    def number(self, run: Run, column: str) -> float:
        return float(self._runs.row(run)[column])

    def target(self, split: str) -> float:
        before = self._best._replace(mode="full", method="before", rate=0.0)
        start, best = (self.number(run, f"{split}_loss") for run in (before, self._best))
        return start + KEPT_GAIN * (best - start)

    def search(self, method: Method, variant: int) -> Result:
        def run_at(step: int) -> Run:
            rate, setting = method.point(self._rates, variant, step)
            return self._best._replace(method=method.name, rate=rate, setting=setting)

        def excess(run: Run) -> float:
            return self.number(run, "validation_loss") - self.target("validation")

        runs = [run_at(0)]
        falls_short = excess(runs[0]) > 0
        for step in range(1, MOST_STEPS + 1):
            runs.append(run_at(-step if falls_short else step))
            if (excess(runs[-1]) > 0) != falls_short:
                return Result(runs, runs[-2:], self.kls(runs[-2:], "validation", 1)[0])
            if falls_short and excess(runs[-1]) >= excess(runs[-2]):
                break  # less protection does not help
        if falls_short:
            return Result(runs, [min(runs, key=excess)], torch.inf)
        return Result(runs, runs[-1:], self.number(runs[-1], "validation_kl"))

    def kls(self, runs: list[Run], split: str, seeds: int) -> list[float]:
        """Each seed's KL, interpolated geometrically to where the mean loss is the target."""
        losses, kls = (
            [[self.number(run._replace(seed=s), column) for s in range(seeds)] for run in runs]
            for column in (f"{split}_loss", f"{split}_kl")
        )
        if len(runs) == 1:
            return kls[0]
        first, second = map(mean, losses)
        share = (self.target(split) - first) / (second - first)
        return [a ** (1 - share) * b**share for a, b in zip(*kls, strict=True)]

    def run_all(self, labels: list[str], seeds: int, threads: Executor) -> list[str]:
        """Returns the lines of the report."""
        methods = {k: METHODS[k] for k in labels if self._best.mode in METHODS[k].modes}
        jobs = {
            label: [threads.submit(self.search, method, v) for v in range(method.variants)]
            for label, method in methods.items()
        }
        for label, variants in jobs.items():
            self.results[label] = min((job.result() for job in variants), key=self._rank)
        ranked = sorted(self.results, key=lambda label: self._rank(self.results[label]))
        repeated = ["protect", *[label for label in ranked if label != "protect"][:STRONGEST_PEERS]]
        counts = {label: seeds if label in repeated else 1 for label in ranked}
        more = (
            run._replace(seed=seed)
            for label, count in counts.items()
            for run, seed in product(self.results[label].nearest, range(count))
        )
        [*threads.map(self._runs.row, more)]
        header = f"{self.title}: KL on news at a test loss of {self.target('test'):.3f}"
        return [header, *(self._line(label, count) for label, count in counts.items())]

    def _rank(self, result: Result) -> tuple[float, float]:
        return result.validation_kl, self.number(result.nearest[0], "validation_loss")

    def _line(self, label: str, seeds: int) -> str:
        runs = self.results[label].nearest
        kl, error = mean_and_error(self.kls(runs, "test", seeds))
        losses = [
            mean(self.number(r._replace(seed=s), "test_loss") for s in range(seeds)) for r in runs
        ]
        costs = (
            mean(self.number(run, column) for run in runs) for column in protections.Cost._fields
        )
        return (
            f"  {label:15} {kl:.3f}{f' ± {error:.3f}' if seeds > 1 else '':8}  losses "
            + " and ".join(f"{loss:.3f}" for loss in losses)
            + f"  rate {runs[0].rate:.2g}"
            + "  set-up {:.0f} s, training {:.0f} s, {:.0f} MB".format(*costs)
        )


def plot(comparisons: list[Comparison], path: Path) -> None:
    """Draws the searched runs of each method's best variant, on test data."""
    from matplotlib.figure import Figure

    columns = min(len(comparisons), 2)
    rows = -(-len(comparisons) // columns)
    figure = Figure((5.2 * columns, 3.8 * rows), layout="constrained")
    for axes, each in zip(
        figure.subplots(rows, columns, squeeze=False).flat, comparisons, strict=False
    ):
        for label, result in each.results.items():
            points = (
                [each.number(r, key) for r in result.searched] for key in ("test_loss", "test_kl")
            )
            axes.plot(*points, marker="o", label=label, color=f"C{[*METHODS].index(label)}")
        axes.axvline(each.target("test"), color="gray", linestyle="--")
        axes.set(
            yscale="log", xlabel="loss on German", ylabel="KL on English news", title=each.title
        )
        axes.legend(fontsize=7)
    figure.savefig(path, dpi=110)


def main(argv: list[str]) -> None:
    parser = options.Parser(__name__, __doc__)
    parser.add_csv(resumes=True)
    parser.add_fortunes()
    parser.add_workers()
    parser.add_subset("--models", [*RATES])
    parser.add_subset("--modes", MODES)
    parser.add_subset("--methods", [*METHODS])
    parser.add_argument("--seeds", type=int, default=3, help="how many (default: %(default)s)")
    parser.add_argument(
        "--cache", type=Path, default="results/cache", help="(default: %(default)s)"
    )
    args = parser.parse_args(argv)
    context: Any = get_context("forkserver")
    context.set_forkserver_preload([protections.__name__])
    pool = ProcessPoolExecutor(
        args.workers, context, torch.set_num_threads, (1,), max_tasks_per_child=1
    )
    with pool, ThreadPoolExecutor(64) as threads:
        runs = Runs(args, pool)
        comparisons = [Comparison(runs, *pair) for pair in product(args.models, args.modes)]
        for lines in threads.map(
            lambda c: c.run_all(args.methods, args.seeds, threads), comparisons
        ):
            print(*lines, sep="\n", flush=True)
        plot(comparisons, args.csv.with_suffix(".png"))
