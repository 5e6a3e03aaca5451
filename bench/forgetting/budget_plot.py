"""Plot of the results of `budget_mnist` and `budget_lm`.

    python -m bench budget_plot results

Reads budget_mnist.csv and budget_lm.csv from the folder, and saves budget.png beside them.
"""

from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

from ..common import options
from ..common.budget_runs import FIXED, ONCE
from ..common.report import Row, read_rows

Rows = list[Row]


def means(rows: Rows, by: str, score: str) -> dict[float, float]:
    """Returns the mean of the column `score` for each value of the column `by`, in order."""
    groups = defaultdict(list)
    for row in rows:
        groups[float(row[by])].append(float(row[score]))
    return {key: mean(groups[key]) for key in sorted(groups)}


def draw_mnist(axes: Any, rows: Rows) -> None:
    """Draws the fixed strengths, and the one budget that is best over all methods on validation."""
    budgets = means([row for row in rows if row["budget"]], "budget", "validation")
    best = max(budgets, key=budgets.__getitem__)
    for method in dict.fromkeys(row["method"] for row in rows):
        selected = [row for row in rows if row["method"] == method]
        fixed = means([row for row in selected if not row["budget"]], "strength", "test")
        (line,) = axes.plot(fixed.keys(), fixed.values(), marker="o", label=method.upper())
        level = means([row for row in selected if row["budget"]], "budget", "test")[best]
        axes.axhline(level, color=line.get_color(), linestyle="--")
    axes.set(xscale="log", xlabel="fixed strength", ylabel="test accuracy, all tasks (%)")
    axes.set_title(f"Permuted MNIST. Dashes: a budget of {best:g}")
    axes.legend()


def draw_language_model(axes: Any, rows: Rows) -> None:
    def points(run: str) -> Any:
        pairs = ((float(row["kl"]), float(row["loss"])) for row in rows if row["run"] == run)
        return zip(*sorted(pairs), strict=True)

    axes.plot(*points(FIXED), marker=".", label="fixed strengths")
    axes.scatter(*points("falling"), marker="*", s=120, color="tab:red", label="a budget")
    axes.scatter(*points(ONCE), marker="s", color="tab:gray", label="unprotected, shrunk once")
    axes.set(xlabel="KL on the budget's texts, as a share of the budget", ylabel="German loss")
    axes.set_title("distilgpt2")
    axes.legend()


def main(argv: list[str]) -> None:
    parser = options.Parser(__name__, __doc__)
    parser.add_argument(
        "folder", type=Path, nargs="?", default="results", help="(default: results)"
    )
    folder = parser.parse_args(argv).folder
    figure = Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw_mnist(left, read_rows(folder / "budget_mnist.csv"))
    draw_language_model(right, read_rows(folder / "budget_lm.csv"))
    figure.savefig(folder / "budget.png", dpi=110)
