"""What each protection forgets under LoRA, at equal loss on the new task.

That loss keeps a fixed share of what an unprotected run gains. Each method's setting is swept on
validation data until two runs bracket it. For the best variant of each, those two are repeated with
more seeds, and their KL on test data is interpolated.

It reads Debian's fortunes, fortunes-de and fortunes-es.
"""

import argparse
import csv
from math import exp, log
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

from .lora_tasks import FORTUNES, SPLITS, Lab, protect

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

    def goal(self, field: str, seed: int) -> float:
        runs = self.score("before", 0, 0), self.score("slower", 1, seed)
        before, free = (getattr(run, field) for run in runs)
        return before + SHARE * (free - before)

    def bracket(self, method: str) -> tuple[float, float]:
        start, factor = SWEEPS[method.split()[0]]
        goal, step = self.goal("validation_loss", 0), 0

        def holds_too_hard(step: int) -> bool:
            return self.score(method, start * factor**step, 0).validation_loss > goal

        way = -1 if holds_too_hard(0) else 1
        while holds_too_hard(step + way) == (way < 0):
            step += way
        return start * factor**step, start * factor ** (step + way)

    def kl_at_goal(self, method: str, split: str, seed: int) -> float:
        a, b = (self.score(method, setting, seed)._asdict() for setting in self.bracket(method))
        loss, kl = f"{split}_loss", f"{split}_kl"
        along = (self.goal(loss, seed) - a[loss]) / (b[loss] - a[loss])
        return exp(log(a[kl]) + along * log(b[kl] / a[kl]))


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[*TASKS], choices=TASKS)
    parser.add_argument("--variants", nargs="*", default=[], help="such as 'kronecker rank=128'")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--csv", type=Path, default="results/lora.csv")
    args = parser.parse_args()
    if not args.csv.exists():
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        args.csv.write_text(",".join(["model", "method", "setting", "seed", *Score._fields]) + "\n")
    goals, methods = {}, {}
    for model in args.models:
        experiment = Experiment(model, args.csv)
        tried = {}
        for method in [*LABELS, *DAMPED, *args.variants]:
            tried[method] = experiment.kl_at_goal(method, "validation", 0)
            print(f"{model}, {method}: validation KL {tried[method]:.3f}", flush=True)
        methods[model] = [
            min((m for m in tried if m.split()[0] == kind), key=tried.__getitem__)
            for kind in LABELS
        ]
        for method in methods[model]:
            kls = [experiment.kl_at_goal(method, "test", seed) for seed in range(args.seeds)]
            error = stdev(kls) / len(kls) ** 0.5 if len(kls) > 1 else 0.0
            print(f"{model}, {method}: test KL {mean(kls):.3f} ± {error:.3f}", flush=True)
        goals[model] = mean(experiment.goal("test_loss", seed) for seed in range(args.seeds))
    plot(read(args.csv), goals, methods, args.csv.with_suffix(".png"))


if __name__ == "__main__":
    main()
