"""Draws Nesterov + penalty from CSV files of `python -m bench`, a panel for each file."""

import argparse
import csv
from fnmatch import fnmatch
from pathlib import Path

from matplotlib.figure import Figure

Row = dict[str, str]
BARS = {  # a label, and a pattern for the contenders whose best it shows
    "lk.SGD": "lk",
    "torch.compile": "compile*",
    "best eager code": "eager*",
    "penalty in the loss, 1 task": "in the loss, 1 task",
}


def best_ratios(rows: list[Row], pattern: str) -> dict[str, float]:
    """For each set of shapes, that of the fastest contender that matches."""
    ratios: dict[str, list[float]] = {}
    for row in rows:
        if fnmatch(row["contender"], pattern):
            ratios.setdefault(row["shapes"], []).append(float(row["ratio"]))
    return {shapes: min(own) for shapes, own in ratios.items()}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default="results/steps.png")
    args = parser.parse_args(argv)
    figure = Figure((7.5 * len(args.files), 4), layout="constrained")
    (panels,) = figure.subplots(1, len(args.files), squeeze=False)
    for axes, path in zip(panels, args.files, strict=True):
        table = csv.DictReader(path.read_text().splitlines())
        rows = [row for row in table if row["suite"] == "SGD+penalty"]
        shapes = list(dict.fromkeys(row["shapes"] for row in rows))
        for index, (label, pattern) in enumerate(BARS.items()):
            best = best_ratios(rows, pattern)
            places = [shapes.index(name) + (index - 1.5) * 0.2 for name in best]
            axes.bar_label(
                axes.bar(places, list(best.values()), 0.19, label=label), fmt="%.1f", fontsize=7
            )
        axes.set_xticks(range(len(shapes)), shapes)
        axes.set(yscale="log", ylabel="time of a step, relative to lk.SGD")
        axes.set_title(rows[0]["machine"], fontsize=9)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=8
    )
    figure.savefig(args.out, dpi=110)
