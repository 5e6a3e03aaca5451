"""A sample run alone, to see that it gives what it gave in its batch.

The graph does not show samples that meet where no gradient flows: in the input, in frozen layers or
behind `detach`.
"""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import trees
from .predictions import Prediction
from .runs import Runner

_NUMBERS = 1 << 16  # about as many of a sample's outputs are compared
_CUTS = 16  # ways to cut an opaque batch that are tried


class Sketch(NamedTuple):
    """Enough of one sample's output to know it again."""

    values: Tensor
    width: int

    @classmethod
    def of(cls, prediction: Prediction, sample: int) -> "Sketch":
        output, counted = prediction.output[sample : sample + 1], prediction.counted
        width = output.shape[-1] if output.dim() > 1 else 1
        rows = None if counted is None else counted[sample : sample + 1]
        size = output.numel() if rows is None or rows.dim() == 1 else int(rows.sum()) * width
        values = output[..., :: size // _NUMBERS + 1]
        values = values if rows is None or rows.dim() == 1 else values[rows]
        return cls(
            values.detach()
            .flatten()
            .to(torch.float64 if values.is_cpu else torch.float32, copy=True),
            width,
        )

    def fits(self, other: "Sketch") -> bool:
        return self.width == other.width and self.values.shape == other.values.shape

    def equals(self, other: "Sketch", epsilon: float) -> bool:
        """Up to the rounding, which depends on the batch's size. A mask's -inf equals itself."""
        if not self.fits(other):
            return False
        a, b = (each.values.nan_to_num(0, 0, 0) for each in (self, other))
        return bool((a - b).norm() <= epsilon**0.5 * b.norm())


def alone(runner: Runner, part: Any, rows: int = 1) -> Sketch | None:
    """None if the model cannot run this, or does not take it for so many samples."""
    # The cut may be wrong, or the model unable to run one sample, and then any error can come.
    with suppress(Exception), warnings.catch_warnings(action="ignore"), torch.no_grad():
        prediction = runner.predict(part)
        return Sketch.of(prediction, 0) if len(prediction.output) == rows else None
    return None


def contradicts(
    runner: Runner, part: Any, size: int, sample: int, seen: Sketch, epsilon: float
) -> bool | None:
    """For an opaque batch. Which of its items have a row for each sample is a guess, so this is
    true only if some guess runs, and none gives the output that was `seen`. None if none runs."""
    verdict = None
    # Some models cannot run one sample, but can run copies of it.
    for copies in (1, 2 if size > 2 else 3):
        for cut in islice(_cuts(part, size, [sample] * copies), _CUTS):
            if (sketch := alone(runner, cut, copies)) is not None and sketch.fits(seen):
                if sketch.equals(seen, epsilon):
                    return False
                verdict = True
        if verdict:
            break
    return verdict


def _cuts(part: Any, size: int, chosen: list[int]) -> Iterator[Any]:
    """With all that is as long as the batch cut, then all but one of those items, and so on."""

    def has_rows(item: Any) -> bool:
        if isinstance(item, Tensor | np.ndarray):
            return item.shape[:1] == (size,)
        alike = isinstance(item, list | tuple) and len(set(map(type, item))) == 1
        return alike and len(item) == size and not any(map(has_rows, item))

    def cut(items: tuple[int, ...]) -> Any:
        numbers = count()

        def rows_of(item: Any) -> Any:
            if next(numbers) not in items:
                return item
            return [item[n] for n in chosen] if isinstance(item, list | tuple) else item[chosen]

        return trees.mapped(rows_of, part, has_rows)

    total = len(trees.leaves(part, has_rows))
    return (cut(items) for n in range(total, 0, -1) for items in combinations(range(total), n))
