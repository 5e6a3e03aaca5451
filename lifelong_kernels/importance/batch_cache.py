"""Several passes over data that is read once. No loader is sure to give the same batches twice."""

import io
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import Any

import torch

from ..execution import trees
from .batches import Batch

MEMORY_BYTES = 64 << 20  # of cached tensors stay in memory, and more go to a temporary file


def epochs(batches: Iterable[Batch], count: int, source: Any) -> Iterator[Iterable[Batch]]:
    """Yields `batches`, `count` times. Each epoch must be finished before the next is taken.

    `source` is what the user passed. If that is a list, its tensors are in memory already.
    """
    in_memory = isinstance(source, list | tuple)
    cached: list[Batch] = []

    def record() -> Iterator[Batch]:
        for batch in batches:
            yield batch
            batch.runner.close()  # which undoes what the model wrote to the batch
            if not in_memory:
                # Without the clone, a view would be saved with its storage: maybe the data set.
                tensors = [tensor.detach().clone() for tensor in trees.leaves(batch.data)]
                torch.save(tensors, buffer := io.BytesIO())
                pickle.dump(buffer.getvalue(), file)
                batch = replace(batch, data=trees.mapped(lambda t: t.new_empty(0), batch.data))
            cached.append(batch)

    def load(batch: Batch) -> Batch:
        tensors = torch.load(io.BytesIO(pickle.load(file)), weights_only=False)
        return replace(batch, data=trees.mapped(lambda _: tensors.pop(0), batch.data))

    with SpooledTemporaryFile(MEMORY_BYTES) as file:
        yield record() if count > 1 else batches
        for _ in range(count - 1):
            file.seek(0)
            yield cached if in_memory else map(load, cached)
