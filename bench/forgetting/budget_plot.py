"""Draws the results of bench.budget_mnist and bench.budget_lm."""

import argparse
import csv
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

Rows = list[dict[str, str]]


def means(rows: Rows, by: str, score: str) -> dict[float, float]:
    groups = defaultdict(list)
    for row in rows:
        groups[float(row[by])].append(float(row[score]))
    return {key: mean(groups[key]) for key in sorted(groups)}


def draw_mnist(axes: Any, rows: Rows) -> None:
    """The one budget is the best on validation data, over all methods."""
    budgets = means([row for row in rows if row["budget"]], "budget", "validation")
    best = max(budgets, key=budgets.__getitem__)
    for method in dict.fromkeys(row["method"] for row in rows):
        own = [row for row in rows if row["method"] == method]
        fixed = means([row for row in own if not row["budget"]], "strength", "test")
        (line,) = axes.plot(fixed.keys(), fixed.values(), marker="o", label=method.upper())
        level = means([row for row in own if row["budget"]], "budget", "test")[best]
        axes.axhline(level, color=line.get_color(), linestyle="--")
    axes.set(xscale="log", xlabel="fixed strength", ylabel="test accuracy, all tasks (%)")
    axes.set_title(f"Permuted MNIST. Dashes: a budget of {best:g}")
    axes.legend()


def draw_language_model(axes: Any, rows: Rows) -> None:
    def points(own: Rows) -> Any:
        return zip(
            *sorted((float(row["kl"]), float(row["german_loss"])) for row in own), strict=True
        )

    for seed in dict.fromkeys(row["seed"] for row in rows):
        own = [row for row in rows if row["seed"] == seed]
        fixed = points([row for row in own if not row["budget"]])
        (line,) = axes.plot(*fixed, marker=".", label=f"fixed strengths, seed {seed}")
        budgets = points([row for row in own if row["budget"]])
        axes.scatter(*budgets, marker="*", s=120, color=line.get_color())
    axes.set(xscale="log", xlabel="KL on the model's own text", ylabel="German loss")
    axes.set_xticks([0.03, 0.1, 0.3], ["0.03", "0.1", "0.3"])
    axes.minorticks_off()
    axes.set_title("distilgpt2. Stars: budgets")
    axes.legend()


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default="results")
    folder, figure = parser.parse_args(argv).folder, Figure((10, 3.8), layout="constrained")
    panels = zip(
        figure.subplots(1, 2), (draw_mnist, draw_language_model), ("mnist", "lm"), strict=True
    )
    for axes, draw, name in panels:
        draw(axes, [*csv.DictReader((folder / f"budget_{name}.csv").read_text().splitlines())])
    figure.savefig(folder / "budget.png", dpi=110)
