"""Writes results to CSV files and to the terminal, and reads the CSV files back."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch

from lifelong_kernels.timing import Ratio

from . import machine

Row = dict[str, str]


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class CsvWriter:
    """Appends each row to the file at once, so that an interrupted run keeps its results.

    The first row's keys become the header. With `resume`, the rows that the file holds are kept.
    """

    def __init__(self, path: Path, resume: bool = False) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+" if resume else "w+", newline="", encoding="utf-8") as file:
            file.seek(0)
            self._header: list[str] = next(csv.reader(file), [])

    def write(self, row: Mapping[str, Any]) -> None:
        """Writes each value as `str` gives it, and None as an empty cell."""
        if self._header and list(row) != self._header:
            raise ValueError(
                f"{self.path} has the columns {self._header}, and the new row has {list(row)}; "
                "choose another file with --csv"
            )
        with self.path.open("a", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            if not self._header:
                self._header = list(row)
                writer.writerow(self._header)
            writer.writerow(row.values())


class Report:
    """Prints rows as a table, and writes them to a new CSV file with a last column, `machine`."""

    def __init__(self, path: Path, device: torch.device | str = "cpu") -> None:
        self._csv = CsvWriter(path)
        self._machine = machine.describe(torch.device(device))
        self._widths: list[int] = []
        print(self._machine)

    def add(self, **row: Any) -> None:
        """Adds one row. Floats keep four significant digits, and None leaves its cell empty."""
        cells = {column: _format(value) for column, value in row.items()}
        if not self._widths:
            self._widths = [
                max(len(column), 24 if isinstance(value, str) else 8)
                for column, value in row.items()
            ]
            self._print(cells)
        self._csv.write(cells | {"machine": self._machine})
        self._print(cells.values())

    def _print(self, cells: Iterable[str]) -> None:
        padded = (cell.ljust(width) for cell, width in zip(cells, self._widths, strict=True))
        print(" ".join(padded).rstrip(), flush=True)


def _format(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def ratio_columns(ratio: Ratio) -> dict[str, float]:
    return {"ratio": ratio.value, "low": ratio.low, "high": ratio.high}


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """Returns the mean and its standard error. The error of a single value is given as zero."""
    return mean(values), stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0
