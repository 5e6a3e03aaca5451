"""Plot of the results of `steps` for Nesterov SGD with a penalty.

    python -m bench steps_plot results/steps.csv

Each CSV file gets a panel, with a bar for the fastest peer of each kind.
"""

from fnmatch import fnmatch
from pathlib import Path

from matplotlib.figure import Figure

from ..common import options
from ..common.report import Row, read_rows

BARS = {  # each bar shows the fastest contender that matches its pattern
    "lk.SGD": "lk",
    "torch.compile": "compile*",
    "best eager code": "eager*",
    "penalty in the loss, 1 task": "in the loss, 1 task",
}


def best_ratios(rows: list[Row], pattern: str) -> dict[str, float]:
    """Returns the lowest ratio among the matching contenders, for each set of shapes."""
    ratios: dict[str, list[float]] = {}
    for row in rows:
        if fnmatch(row["contender"], pattern):
            ratios.setdefault(row["shapes"], []).append(float(row["ratio"]))
    return {shapes: min(values) for shapes, values in ratios.items()}


def main(argv: list[str]) -> None:
    parser = options.Parser(__name__, __doc__)
    parser.add_argument("files", type=Path, nargs="+", help="CSV files that `steps` wrote")
    parser.add_argument(
        "--out", type=Path, default="results/steps.png", help="the image (default: %(default)s)"
    )
    args = parser.parse_args(argv)
    figure = Figure((7.5 * len(args.files), 4), layout="constrained")
    (panels,) = figure.subplots(1, len(args.files), squeeze=False)
    for axes, path in zip(panels, args.files, strict=True):
        rows = [row for row in read_rows(path) if row["suite"] == "SGD+penalty"]
        shapes = list(dict.fromkeys(row["shapes"] for row in rows))
        for index, (label, pattern) in enumerate(BARS.items()):
            best = best_ratios(rows, pattern)
            positions = [shapes.index(name) + (index - 1.5) * 0.2 for name in best]
            axes.bar_label(
                axes.bar(positions, list(best.values()), 0.19, label=label), fmt="%.1f", fontsize=7
            )
        axes.set_xticks(range(len(shapes)), shapes)
        axes.set(yscale="log", ylabel="time of a step, relative to lk.SGD")
        axes.set_title(rows[0]["machine"], fontsize=9)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=8
    )
    figure.savefig(args.out, dpi=110)
