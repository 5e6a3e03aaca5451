"""A sample run alone, to see that it gives what it gave in its batch.

The graph does not show samples that meet where no gradient flows: in the input, in frozen layers or
behind `detach`.
"""

import warnings
from contextlib import suppress
from functools import partial, reduce
from itertools import combinations, count, islice
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..execution import trees
from ..execution.predictions import Prediction
from .passes import Run, Runner

_NUMBERS = 1 << 16  # about as many of a sample's outputs are compared
_FEW = 64
_HUGE = 1e15  # whose square float32 can still hold
_GUESSES = 16  # at how an opaque batch is cut


class Sketch(NamedTuple):
    """Enough of one sample's output to know it again."""

    values: Tensor
    width: int
    # A few numbers can all be near zero, and have the rounding of those that they came from. They
    # are judged on the scale of their batch, whose output this is.
    batch: Tensor | None

    @classmethod
    def of(cls, prediction: Prediction, sample: int) -> "Sketch":
        output, counted = prediction.output, prediction.counted
        width = output.shape[-1] if output.dim() > 1 else 1
        rows = output[sample].reshape(-1, width)
        batch = output.clone() if rows.numel() < _FEW else None
        if counted is None or len(rows) == 1:
            return cls(rows[:, :: rows.numel() // _NUMBERS + 1].clone(), width, batch)
        # The rows that do not count may be padding, which the sample lacks when it is alone.
        chosen = counted[sample].flatten().nonzero()[:, 0].tolist() or [0]
        return cls(rows[:, :: len(chosen) * width // _NUMBERS + 1][chosen], width, batch)

    def fits(self, other: "Sketch") -> bool:
        return self.width == other.width and self.values.shape == other.values.shape

    def equals(self, seen: "Sketch", epsilon: float) -> bool:
        """Up to the rounding, which depends on the batch's size."""
        if not self.fits(seen):
            return False
        error = _norm(self.values, seen.values) / epsilon**0.5
        if error <= _norm(seen.values):
            return True
        return seen.batch is not None and error <= _norm(seen.batch) / len(seen.batch) ** 0.5


def _norm(values: Tensor, origin: Tensor | None = None) -> float:
    """A mask's -inf, or the lowest number in its place, would hide all others, and counts as 0."""
    terms = [values.float()] if origin is None else [values.float(), origin.float()]
    if (norm := float(vector_norm(reduce(torch.sub, terms)))) < _HUGE:
        return norm
    return float(vector_norm(reduce(torch.sub, [t.where(t.abs() < _HUGE, 0) for t in terms])))


def epsilon(run: Run) -> float:
    """Of the coarsest arithmetic in the run. Even float64 models take some steps in float32."""
    output, backends = run.prediction.output, cast(Any, torch.backends)
    dtypes = {torch.float32, output.dtype, *(run.graph.dtypes() if run.graph else ())}
    if torch.is_autocast_enabled(output.device.type):
        dtypes.add(torch.get_autocast_dtype(output.device.type))
    matmul = (backends.mkldnn if output.is_cpu else backends.cuda).matmul.fp32_precision
    dtypes.add({"tf32": torch.float16, "bf16": torch.bfloat16}.get(matmul, torch.float32))
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def alone(runner: Runner, part: Any, rows: int = 1, row: int = 0) -> Sketch | None:
    """None if the model cannot run this, or does not take it for so many samples."""
    # The cut may be wrong, or the model unable to run one sample, and then any error can come.
    with suppress(Exception), warnings.catch_warnings(action="ignore"), torch.no_grad():
        prediction = runner.predict(part)
        return Sketch.of(prediction, row) if len(prediction.output) == rows else None
    return None


def agrees(
    runner: Runner, part: Any, size: int, sample: int, seen: Sketch, epsilon: float
) -> bool | None:
    """For an opaque batch. Which of its items have a row for each sample is a guess, so this is
    false only if some guess runs, and none gives the output that was `seen`. None if none runs."""

    def attempt(items: tuple[int, ...], copies: int, row: int = 0) -> bool | None:
        runner.put_back_batch()
        sketch = alone(runner, _cut(part, size, items, [sample] * copies), copies, row)
        return sketch.equals(seen, epsilon) if sketch and sketch.fits(seen) else None

    total = len(trees.leaves(part, partial(_has_rows, size)))
    guesses = (items for n in range(total, 0, -1) for items in combinations(range(total), n))
    verdict = None
    for items in islice(guesses, _GUESSES):
        # Some models cannot run one sample, but can run a few copies of it.
        if (equal := attempt(items, 1)) is None:
            equal = attempt(items, 2 if size > 2 else 3)
        # As many copies as the batch had samples are rounded as it was.
        if equal or (equal is False and attempt(items, size, sample)):
            return True
        verdict = equal if verdict is None else verdict
    return verdict


def _has_rows(size: int, item: Any) -> bool:
    if isinstance(item, Tensor | np.ndarray):
        return item.shape[:1] == (size,)
    alike = isinstance(item, list | tuple) and len(set(map(type, item))) == 1
    return alike and len(item) == size and not any(_has_rows(size, each) for each in item)


def _cut(part: Any, size: int, items: tuple[int, ...], rows: list[int]) -> Any:
    """`items` are numbers among all that is as long as the batch."""
    numbers = count()

    def cut(item: Any) -> Any:
        if next(numbers) not in items:
            return item
        return [item[row] for row in rows] if isinstance(item, list | tuple) else item[rows]

    return trees.mapped(cut, part, partial(_has_rows, size))
