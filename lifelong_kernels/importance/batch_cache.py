"""Batches kept for another pass. No loader can be trusted to give the same ones twice."""

import io
from collections.abc import Iterable, Iterator
from typing import IO, Any

import torch

from ..execution import trees
from .batches import Batch

SPOOL_BYTES = 64 << 20  # of batches are kept in memory for the next pass, and more go to disk


class Spool:
    def __init__(self, file: IO[bytes] | None) -> None:
        """The batches' tensors go to `file`. With none they stay, as a list holds them anyway."""
        self._file = file
        self._kept: list[tuple[Batch, Any, int]] = []  # with its outline, and its bytes in the file

    def keeping(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield batch
            batch.close()  # which undoes what the model wrote to it
            self._kept.append((batch, *self._write(batch.part)))
            batch.part = None

    def again(self) -> Iterator[Batch]:
        if self._file:
            self._file.seek(0)
        for batch, outline, size in self._kept:
            batch.part = self._read(outline, size)
            yield batch
            batch.close()
            batch.part = None

    def _write(self, part: Any) -> tuple[Any, int]:
        if self._file is None:
            return part, 0
        record = io.BytesIO()
        # A view would be saved with all its storage, which may be the data set.
        torch.save([tensor.detach().clone() for tensor in trees.leaves(part)], record)
        return trees.mapped(lambda _: torch.empty(0), part), self._file.write(record.getbuffer())

    def _read(self, outline: Any, size: int) -> Any:
        if self._file is None:
            return outline
        tensors = iter(torch.load(io.BytesIO(self._file.read(size)), weights_only=False))
        return trees.mapped(lambda _: next(tensors), outline)
