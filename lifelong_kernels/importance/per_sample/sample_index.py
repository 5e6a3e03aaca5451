"""Which sample each element of a tensor belongs to: the sample whose output depends on it."""

from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._compat.autograd import Shape

NO_SAMPLE = -1  # for an element that no output depends on
BySample = Callable[[Tensor], Tensor]  # from [rows, ...] to [samples, rows of a sample, ...]


class NoIndex(Enum):
    """Why a tensor has no sample index."""

    SHARED = "several samples depend on the same elements, as they do on a weight's"
    MIXED = "one sample depends on another's elements"
    LOST = "no rule could follow the batch dimension"


class SampleIndex(NamedTuple):
    """Element `i`, in row-major order, belongs to sample `ids[i // repeats % len(ids)]`.

    That holds for any shape, so a reshape changes nothing.
    """

    repeats: int
    ids: np.ndarray

    @classmethod
    def along(cls, shape: Shape, dim: int, ids: np.ndarray) -> "SampleIndex":
        """The shortest index in which position `i` of `dim` belongs to sample `ids[i]`."""
        changes = np.flatnonzero(ids[1:] != ids[:-1]) + 1
        repeats = max(int(np.gcd.reduce(changes, initial=len(ids))), 1)
        ids = ids[::repeats]
        period = int(ids.max(initial=0)) + 1
        divides = 0 < period < len(ids) and not len(ids) % period
        if divides and (ids[period:] == ids[:-period]).all():
            ids = ids[:period]
        return cls(repeats * prod(shape[dim + 1 :]), ids if len(ids) else np.array([NO_SAMPLE]))

    @property
    def covers_all(self) -> bool:
        """Whether every element belongs to a sample, and there are several samples."""
        return len(self.ids) > 1 and self.ids.min() != NO_SAMPLE

    def only_sample(self) -> "SampleIndex | None":
        """If just one sample occurs, the index that gives it every element."""
        sample = self.ids.max()
        alone = ((self.ids == sample) | (self.ids == NO_SAMPLE)).all()
        return SampleIndex(1, np.array([sample])) if alone else None

    def dim(self, shape: Shape) -> int | None:
        """The dimension along which the sample changes, if there is just one."""
        stride, span = 1, self.repeats * len(self.ids)
        for dim in reversed(range(len(shape) if len(self.ids) > 1 else 0)):
            if stride * shape[dim] > self.repeats:
                return None if self.repeats % stride or stride * shape[dim] % span else dim
            stride *= shape[dim]
        return None

    def of_indices(self, shape: Shape, dim: int) -> np.ndarray | None:
        """The sample of each index of `dim`, if each has one."""
        if len(self.ids) > 1 and self.dim(shape) != dim:
            return None
        firsts = np.arange(shape[dim]) * prod(shape[dim + 1 :])
        return self.ids[firsts // self.repeats % len(self.ids)]

    def moved(self, shape: Shape, dim: int, new_shape: Shape, new_dim: int) -> "SampleIndex":
        """The index of a tensor whose `new_dim` has the samples that lie along `dim` here."""
        along_dim = self.repeats // prod(shape[dim + 1 :])
        return SampleIndex(along_dim * prod(new_shape[new_dim + 1 :]), self.ids)

    def of_rows(self, shape: Shape, rows: int, samples: int) -> "RowSamples | None":
        """The sample of each row, for the tensor taken as so many rows, if each row has one."""
        width = prod(shape) // rows
        repeats, remainder = divmod(self.repeats, width)
        index = self.only_sample() if remainder else SampleIndex(repeats, self.ids)
        return index and RowSamples(index, rows, samples)


class RowSamples(NamedTuple):
    row_index: SampleIndex  # of a vector with an element for each row
    rows: int
    samples: int

    def by_sample(self, in_groups: bool, rows: slice | None = None) -> Iterator[BySample]:
        """Functions that arrange all rows, or that range of `rows`, by sample.

        There is one function, unless `in_groups`. Then there is one for each group of samples whose
        numbers of rows are within a factor of two, so that little padding is needed.
        """
        repeats, ids = self.row_index
        if rows is None and np.array_equal(ids, np.arange(self.samples)):
            yield partial(_regular, self.samples, repeats)
            return
        ids = ids[np.arange(self.rows)[rows or slice(None)] // repeats % len(ids)]
        counts = np.bincount(ids[ids != NO_SAMPLE], minlength=self.samples)
        magnitudes = np.frexp(counts)[1]
        sets = [magnitudes == each for each in np.unique(magnitudes[counts > 0])]
        for chosen in sets if in_groups else [counts >= 0]:
            yield _routed(ids, np.flatnonzero(chosen), rows.start if rows else 0)


Traced = SampleIndex | NoIndex


def merge(a: Traced, b: Traced, shape: Shape) -> Traced:
    """What is known of a tensor that has two consumers, from what each of them implies."""
    if a is b:
        return a
    if isinstance(a, SampleIndex) and isinstance(b, SampleIndex):
        if a.repeats == b.repeats and (a.ids is b.ids or np.array_equal(a.ids, b.ids)):
            return a
        dim = a.dim(shape) if len(a.ids) > 1 else b.dim(shape)
        ids = [] if dim is None else [each.of_indices(shape, dim) for each in (a, b)]
        if dim is not None and ids[0] is not None and ids[1] is not None:
            low, high = np.minimum(ids[0], ids[1]), np.maximum(ids[0], ids[1])
            if ((low == high) | (low == NO_SAMPLE)).all():
                return SampleIndex.along(shape, dim, high)
    if NoIndex.LOST in (a, b):
        return NoIndex.LOST
    covers_all = any(isinstance(each, SampleIndex) and each.covers_all for each in (a, b))
    return NoIndex.MIXED if covers_all else NoIndex.SHARED


def _regular(samples: int, repeats: int, rows: Tensor) -> Tensor:
    """For rows that go through the samples in order, `repeats` rows each, once or many times."""
    if len(rows) == samples * repeats:
        return rows.view(samples, repeats, *rows.shape[1:])
    return rows.unflatten(0, (-1, samples, repeats)).transpose(0, 1).flatten(1, 2)


def _routed(ids: np.ndarray, samples: np.ndarray, first_row: int) -> BySample:
    """For rows in any order, whose `ids` start at `first_row`.

    Samples with fewer rows than the most are padded with zeros.
    """
    rows = np.flatnonzero(np.isin(ids, samples))
    rows = rows[np.argsort(ids[rows], kind="stable")]
    sample = np.searchsorted(samples, ids[rows])
    places = np.arange(len(rows)) - np.searchsorted(sample, sample)
    height = int(places.max(initial=0)) + 1
    indices = torch.from_numpy(np.stack([first_row + rows, sample * height + places]))

    def by_sample(rows: Tensor) -> Tensor:
        nonlocal indices
        if indices.is_cpu and not rows.is_cpu:  # a copy from pinned memory does not wait
            indices = indices.pin_memory().to(rows.device, non_blocking=True)
        source, target = indices.to(rows.device)
        result = rows.new_zeros(len(samples) * height, *rows.shape[1:])
        result.index_copy_(0, target, rows.index_select(0, source))
        return result.unflatten(0, (len(samples), height))

    return by_sample
