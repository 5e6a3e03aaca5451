"""The command-line options that several benchmarks share."""

import argparse
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeVar

import torch

from . import mnist, shapes, texts

Value = TypeVar("Value")


class Parser(argparse.ArgumentParser):
    """The parser of `python -m bench NAME`. Each `add_` method adds one shared option."""

    def __init__(self, module: str, description: str | None) -> None:
        """Pass the benchmark's `__name__` and `__doc__`."""
        self.name = module.rpartition(".")[2]
        super().__init__(
            prog=f"python -m bench {self.name}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def add_csv(self, resumes: bool = False) -> None:
        effect = "runs that are in the file are not repeated" if resumes else "it is overwritten"
        self.add_argument(
            "--csv",
            type=Path,
            default=f"results/{self.name}.csv",
            help=f"the file for the results; {effect} (default: %(default)s)",
        )

    def add_device(self) -> None:
        self.add_argument(
            "--device", type=torch.device, default="cpu", help="cpu or cuda (default: cpu)"
        )

    def add_rounds(self, default: int) -> None:
        self.add_argument(
            "--rounds",
            type=int,
            default=default,
            help="how often each contender is timed (default: %(default)s)",
        )

    def add_shapes(self, default: Sequence[str]) -> None:
        self.add_argument(
            "--shapes",
            nargs="+",
            default=default,
            help=f"the parameters' shapes: one of {', '.join(shapes.MODELS)}, or COUNTxSIZE such "
            f"as 100x4096 or 6x2048x2048 (default: {' '.join(default)})",
        )

    def add_subset(self, flag: str, choices: Sequence[str]) -> None:
        """Adds an option that selects some of `choices`."""
        self.add_argument(
            flag, nargs="+", default=choices, choices=choices, help="which to run (default: all)"
        )

    def add_skip(self, example: str) -> None:
        self.add_argument(
            "--skip",
            nargs="+",
            default=[],
            metavar="PATTERN",
            help=f"contenders to leave out, such as {example!r}",
        )

    def add_mnist(self) -> None:
        self.add_argument(
            "--data",
            type=Path,
            help=f"the folder of MNIST's idx files (default: download to {mnist.DEFAULT_FOLDER})",
        )

    def add_workers(self) -> None:
        self.add_argument(
            "--workers",
            type=int,
            default=torch.get_num_threads(),
            help="how many runs train at once, each on one thread (default: %(default)s)",
        )

    def add_fortunes(self) -> None:
        self.add_argument(
            "--fortunes",
            type=Path,
            default=texts.FORTUNES,
            help="the folder of Debian's fortune files (default: %(default)s)",
        )


def unskipped(contenders: Mapping[str, Value], skip: Sequence[str]) -> dict[str, Value]:
    """The contenders whose names match no pattern of `--skip`."""
    return {k: v for k, v in contenders.items() if not any(fnmatch(k, each) for each in skip)}


def timing_parser(module: str, description: str | None, rounds: int) -> Parser:
    """Returns a parser with `--csv`, `--device` and `--rounds`."""
    parser = Parser(module, description)
    parser.add_csv()
    parser.add_device()
    parser.add_rounds(rounds)
    return parser
