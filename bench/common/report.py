"""Results as a table on the terminal and as a CSV file."""

import argparse
import csv
from pathlib import Path
from typing import Any

import torch

from lifelong_kernels.timing import Ratio

from .machine import describe


def parser(description: str | None, name: str, rounds: int) -> argparse.ArgumentParser:
    """The options that every benchmark has."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", type=torch.device, default="cpu")
    result.add_argument("--rounds", type=int, default=rounds)
    result.add_argument("--csv", type=Path, default=f"results/{name}.csv")
    return result


def columns(ratio: Ratio) -> dict[str, float]:
    return {"ratio": ratio.value, "low": ratio.low, "high": ratio.high}


class Report:
    """Each row is written at once, so that an interrupted run keeps what it has."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._path, self._machine = path, describe(device)
        self._widths: list[int] = []
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
        print(self._machine)

    def add(self, **row: Any) -> None:
        lines = [[f"{v:.4g}" if isinstance(v, float) else v for v in row.values()]]
        machine = [self._machine]
        if not self._widths:
            text = [isinstance(value, str) and bool(value) for value in row.values()]
            self._widths = [max(len(key), 24 if t else 8) for key, t in zip(row, text, strict=True)]
            lines, machine = [list(row), *lines], ["machine", *machine]
        with self._path.open("a", newline="") as file:
            for line, last in zip(lines, machine, strict=True):
                cells = zip(line, self._widths, strict=True)
                print(" ".join(f"{cell!s:{width}}" for cell, width in cells).rstrip(), flush=True)
                csv.writer(file, lineterminator="\n").writerow([*line, last])
