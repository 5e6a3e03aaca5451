"""What each protection forgets under LoRA, at equal loss on the new task.

Each method's setting is swept on validation data, until two runs bracket a loss that keeps a fixed
share of what an unprotected run gains. For the best variant of each, those two are repeated with
more seeds. Their KL on test data is interpolated at a loss that every method's pair brackets.

It reads Debian's fortunes, fortunes-de and fortunes-es.
"""

import argparse
import csv
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

from ..common.lora_training import SPLITS, Lab, protect
from ..common.texts import FORTUNES

TASKS = {
    "distilbert/distilgpt2": FORTUNES / "de/zitate",
    "HuggingFaceTB/SmolLM2-135M-Instruct": FORTUNES / "es/refranes.fortunes",
}
LR, SHARE = 2e-3, 0.9
# Where each sweep starts, and its factor.
SWEEPS = {
    "kronecker": (1, 3),
    "slower": (2, 2),
    "l2": (3e-3, 3),
    "dense": (1, 3),
    "replay": (0.5, 2),
}
DAMPED = ["kronecker damping=0.3", "dense damping=0.3"]
LABELS = {
    "kronecker": "lk.kronecker",
    "slower": "a lower learning rate",
    "l2": "L2 on both factors",
    "dense": "dense diagonal Fisher on BA",
    "replay": "replay, a quarter more tokens",
}


class Score(NamedTuple):
    validation_kl: float
    validation_loss: float
    test_kl: float
    test_loss: float


Results = dict[tuple[str, str, float, int], Score]  # by model, method, setting and seed


def read(path: Path) -> Results:
    rows = [*csv.reader(path.read_text().splitlines())][1:]
    return {(m, k, float(s), int(n)): Score(*map(float, own)) for m, k, s, n, *own in rows}


class Experiment:
    """Runs that are in the CSV file already are not repeated."""

    def __init__(self, model: str, path: Path) -> None:
        self._model, self._path = model, path
        self._lab: Lab | None = None

    def score(self, method: str, setting: float, seed: int) -> Score:
        key = self._model, method, float(f"{setting:.4g}"), seed
        if key not in read(self._path):
            self._lab = lab = self._lab or Lab(self._model, FORTUNES / "cookie")
            lab.reset(seed)
            if method != "before":
                optimizer, extra = protect(lab, *key[1:], LR)
                lab.train(TASKS[self._model], optimizer, seed, extra)
            scores = [
                x for split in SPLITS for x in (lab.kl(split), lab.loss(TASKS[self._model], split))
            ]
            with self._path.open("a") as file:
                print(*key, *(f"{score:.4f}" for score in scores), sep=",", file=file)
        return read(self._path)[key]

    def goal(self) -> float:
        before, free = self.score("before", 0, 0), self.score("slower", 1, 0)
        return before.validation_loss + SHARE * (free.validation_loss - before.validation_loss)

    def bracket(self, method: str) -> tuple[float, float]:
        start, factor = SWEEPS[method.split()[0]]
        goal, step = self.goal(), 0

        def holds_too_hard(step: int) -> bool:
            return self.score(method, start * factor**step, 0).validation_loss > goal

        way = -1 if holds_too_hard(0) else 1
        while holds_too_hard(step + way) == (way < 0):
            step += way
        return start * factor**step, start * factor ** (step + way)

    def pair(self, method: str, seeds: int) -> list[list[Score]]:
        """The runs at each of its two deciding settings."""
        return [[self.score(method, own, n) for n in range(seeds)] for own in self.bracket(method)]


def losses(pair: list[list[Score]], split: str) -> list[float]:
    return [mean(getattr(run, f"{split}_loss") for run in runs) for runs in pair]


def kls_at(loss: float, pair: list[list[Score]], split: str) -> list[float]:
    """Each seed's KL, at the setting between the two whose mean loss is `loss`."""
    (first, second), key = losses(pair, split), f"{split}_kl"
    along = (loss - first) / (second - first)
    return [
        getattr(a, key) ** (1 - along) * getattr(b, key) ** along
        for a, b in zip(*pair, strict=True)
    ]


def plot(
    results: Results, goals: dict[str, float], methods: dict[str, list[str]], path: Path
) -> None:
    from matplotlib.figure import Figure

    figure = Figure((5.2 * len(goals), 4.2), layout="constrained")
    (panels,) = figure.subplots(1, len(goals), squeeze=False)
    for axes, (model, goal) in zip(panels, goals.items(), strict=True):
        for method, label in zip(methods[model], LABELS.values(), strict=True):
            runs = sorted(
                (key[2:], score) for key, score in results.items() if key[:2] == (model, method)
            )
            first = [(s.test_loss, s.test_kl) for (_, seed), s in runs if not seed]
            (line,) = axes.plot(*zip(*first, strict=True), marker="o", label=label)
            others = [s for (_, seed), s in runs if seed]
            axes.plot(
                [s.test_loss for s in others],
                [s.test_kl for s in others],
                ".",
                color=line.get_color(),
                alpha=0.5,
            )
        axes.axvline(goal, color="gray", linestyle="--")
        axes.set(
            yscale="log",
            xlabel="loss on the new task",
            ylabel="KL from the base model on English",
            title=model,
        )
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=8
    )
    figure.savefig(path, dpi=110)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[*TASKS], choices=TASKS)
    parser.add_argument("--variants", nargs="*", default=[], help="such as 'kronecker rank=128'")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--csv", type=Path, default="results/lora.csv")
    args = parser.parse_args(argv)
    if not args.csv.exists():
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        args.csv.write_text(",".join(["model", "method", "setting", "seed", *Score._fields]) + "\n")
    goals, methods = {}, {}
    for model in args.models:
        experiment = Experiment(model, args.csv)
        tried = {}
        for method in [*LABELS, *DAMPED, *args.variants]:
            (tried[method],) = kls_at(experiment.goal(), experiment.pair(method, 1), "validation")
            print(f"{model}, {method}: validation KL {tried[method]:.3f}", flush=True)
        methods[model] = [
            min((m for m in tried if m.split()[0] == kind), key=tried.__getitem__)
            for kind in LABELS
        ]
        pairs = {method: experiment.pair(method, args.seeds) for method in methods[model]}
        lows, highs = zip(*(sorted(losses(pair, "test")) for pair in pairs.values()), strict=True)
        goals[model] = (max(lows) + min(highs)) / 2
        note = "" if max(lows) <= min(highs) else ", to which some are extrapolated"
        print(f"{model}: at a test loss of {goals[model]:.3f}{note}")
        for method, pair in pairs.items():
            kls = kls_at(goals[model], pair, "test")
            error = stdev(kls) / len(kls) ** 0.5 if len(kls) > 1 else 0.0
            print(f"{model}, {method}: test KL {mean(kls):.3f} ± {error:.3f}", flush=True)
    plot(read(args.csv), goals, methods, args.csv.with_suffix(".png"))
