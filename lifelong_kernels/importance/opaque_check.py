"""The single-sample check for an opaque batch, which does not say how to take a sample out of it.

An item that is as long as the batch may have a row for each sample, or be shared by all of them.
So the check tries several *cuts*, each a choice of the items that have rows. A wrong cut can leave
an index out of range, which `checked_indices` keeps from the kernels.
"""

from functools import partial
from itertools import combinations, count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._compat.indexing import checked_indices
from ..execution import trees
from .batches import Batch
from .paths import interaction_error
from .single_sample_check import Fingerprint, try_sample

_MAX_CUTS = 16


def check_opaque_batch(batch: Batch, sample: int, expected: Fingerprint, tolerance: float) -> bool:
    """Raises if some cut runs, and none gives the output that the sample had in its batch.

    Returns False if the check cannot tell. Later batches need no check then.
    """
    size, runner = len(batch.positions), batch.runner

    def matches(cut: tuple[int, ...], copies: int, row: int = 0) -> bool | None:
        """For a batch of copies of the sample. None if the model cannot run that batch."""
        runner.close()
        data = _take_rows(batch.data, size, cut, [sample] * copies)
        output = try_sample(runner, data, copies, row, checked_indices)
        if output is None or not expected.has_shape_of(output):
            return None
        return expected.matches(output, tolerance)

    items, some_cut_ran = range(len(trees.leaves(batch.data, partial(_has_rows, size)))), False
    cuts = (cut for number in range(len(items), 0, -1) for cut in combinations(items, number))
    with batch.random_state.replayed():
        for cut in islice(cuts, _MAX_CUTS):
            if (same := matches(cut, 1)) is None:  # some models cannot run a batch of one
                same = matches(cut, 2 if size > 2 else 3)
            # A batch of the original size has the original's rounding.
            if same or (same is False and matches(cut, size, sample)):
                return True
            some_cut_ran |= same is False
    if some_cut_ran:
        with torch.no_grad():  # with new random numbers, to see whether the model draws any
            again = Fingerprint.of(runner.predict(batch.data), sample)
        if expected.matches(again, tolerance):
            raise interaction_error(f"the output of sample {sample} changes when it is run alone")
    return False


def _has_rows(size: int, item: Any) -> bool:
    """Whether `item` is an array or a list that may have a row for each of `size` samples."""
    if isinstance(item, Tensor | np.ndarray):
        return item.shape[:1] == (size,)
    uniform = isinstance(item, list | tuple) and len({*map(type, item)}) == 1
    return uniform and len(item) == size and not any(_has_rows(size, each) for each in item)


def _take_rows(data: Any, size: int, cut: tuple[int, ...], rows: list[int]) -> Any:
    """`cut` numbers some of the items that `_has_rows`. The others stay whole."""
    numbers = count()

    def take(item: Any) -> Any:
        if next(numbers) not in cut:
            return item
        return [item[row] for row in rows] if isinstance(item, list | tuple) else item[rows]

    return trees.mapped(take, data, partial(_has_rows, size))
