"""MNIST (LeCun, Cortes and Burges): downloading, loading, permuted tasks and accuracy."""

import gzip
import urllib.request
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor

from .models import Batch

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
DEFAULT_FOLDER = Path("results/mnist")
FILES = [
    f"{part}-{kind}-ubyte.gz"
    for part in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]
VALIDATION_SIZE = 5000  # taken from the end of the training digits
PIXEL_MEAN, PIXEL_STD = 0.1307, 0.3081


class Splits(NamedTuple):
    train: Batch
    validation: Batch
    test: Batch


def download() -> Path:
    """Downloads the files that DEFAULT_FOLDER lacks, and returns that folder."""
    DEFAULT_FOLDER.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        if not (DEFAULT_FOLDER / name).exists():
            with urllib.request.urlopen(f"{MIRROR}/{name}") as response:
                (DEFAULT_FOLDER / name).write_bytes(response.read())
    return DEFAULT_FOLDER


@cache
def load(folder: Path) -> Splits:
    """Reads the idx files. Each image becomes a row of 784 pixels in [0, 1]."""

    def read(name: str) -> Tensor:
        content = bytearray(gzip.decompress((folder / name).read_bytes()))
        values = torch.frombuffer(content, dtype=torch.uint8)
        # The header takes 16 bytes in a file of images, and 8 in a file of labels.
        return values[16:].view(-1, 784) / 255 if "images" in name else values[8:].long()

    x, y, test_x, test_y = map(read, FILES)
    cut = len(x) - VALIDATION_SIZE
    return Splits((x[:cut], y[:cut]), (x[cut:], y[cut:]), (test_x, test_y))


def pixel_orders(tasks: int) -> list[Tensor]:
    """Draws a permutation of the pixels for each task. The first task is not permuted."""
    return [torch.arange(784), *(torch.randperm(784) for _ in range(tasks - 1))]


def permuted(split: Batch, pixel_order: Tensor, dtype: torch.dtype = torch.float32) -> Batch:
    """Returns the split with its pixels reordered and normalized."""
    x, y = split
    return ((x[:, pixel_order] - PIXEL_MEAN) / PIXEL_STD).to(dtype), y


@torch.no_grad()
def accuracy(model: torch.nn.Module, batches: Sequence[Batch]) -> float:
    """Returns the mean of the batches' accuracies, in percent."""
    return 100 * mean((model(x).argmax(1) == y).float().mean().item() for x, y in batches)
