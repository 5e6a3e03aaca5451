"""Which sample each element of a tensor belongs to: the one whose cotangent can reach it."""

from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._compat.autograd import Shape

NOBODY = -1
BySample = Callable[[Tensor], Tensor]  # from [rows, ...] to [samples, rows of a sample, ...]


class Unowned(Enum):
    SHARED = "several samples reach the same elements, as they do a weight's"
    MIXED = "one sample reaches another's elements"
    LOST = "no rule says"


class Owners(NamedTuple):
    """Element `i`, in row-major order, belongs to sample `ids[i // run % len(ids)]`.

    That holds for any shape, so a reshape changes nothing.
    """

    run: int
    ids: np.ndarray

    @classmethod
    def along(cls, shape: Shape, dim: int, ids: np.ndarray) -> "Owners":
        """From the owner of each index of `dim`, in the shortest form."""
        run = max(int(np.gcd.reduce(np.flatnonzero(ids[1:] != ids[:-1]) + 1, initial=len(ids))), 1)
        ids = ids[::run]
        period = int(ids.max(initial=0)) + 1
        if (
            0 < period < len(ids)
            and not len(ids) % period
            and (ids[period:] == ids[:-period]).all()
        ):
            ids = ids[:period]
        return cls(run * prod(shape[dim + 1 :]), ids if len(ids) else np.array([NOBODY]))

    @property
    def complete(self) -> bool:
        """Whether all elements are owned, and not all by one sample."""
        return len(self.ids) > 1 and self.ids.min() != NOBODY

    def sole(self) -> "Owners | None":
        """The one owner as that of all elements, if there is only one."""
        owner = self.ids.max()
        alone = ((self.ids == owner) | (self.ids == NOBODY)).all()
        return Owners(1, np.array([owner])) if alone else None

    def dim(self, shape: Shape) -> int | None:
        """The dimension along which the owner changes, if there is just one."""
        stride, span = 1, self.run * len(self.ids)
        for dim in reversed(range(len(shape) if len(self.ids) > 1 else 0)):
            if stride * shape[dim] > self.run:
                return None if self.run % stride or stride * shape[dim] % span else dim
            stride *= shape[dim]
        return None

    def of_indices(self, shape: Shape, dim: int) -> np.ndarray | None:
        """The owner of each index of `dim`, if each has one."""
        if len(self.ids) > 1 and self.dim(shape) != dim:
            return None
        return self.ids[np.arange(shape[dim]) * prod(shape[dim + 1 :]) // self.run % len(self.ids)]

    def moved(self, shape: Shape, dim: int, new_shape: Shape, new_dim: int) -> "Owners":
        return Owners(self.run // prod(shape[dim + 1 :]) * prod(new_shape[new_dim + 1 :]), self.ids)

    def of_rows(self, shape: Shape, rows: int, samples: int) -> "RowOwners | None":
        """For a tensor taken as so many rows, if each belongs to one sample."""
        width = prod(shape) // rows
        owners = self.sole() if self.run % width else Owners(self.run // width, self.ids)
        return owners and RowOwners(owners, rows, samples)


class RowOwners(NamedTuple):
    owners: Owners  # of a vector with an element for each row
    rows: int
    samples: int

    def by_sample(self, apart: bool, rows: slice | None = None) -> Iterator[BySample]:
        """For all the rows, or for that range of them: one way to arrange them all, or if they
        may be taken `apart`, one for each set of samples that have about as many."""
        run, ids = self.owners
        if rows is None and np.array_equal(ids, np.arange(self.samples)):
            yield partial(_in_turns, self.samples, run)
            return
        ids = ids[np.arange(self.rows)[rows or slice(None)] // run % len(ids)]
        counts = np.bincount(ids[ids != NOBODY], minlength=self.samples)
        octaves = np.frexp(counts)[1]
        sets = [octaves == each for each in np.unique(octaves[counts > 0])]
        for chosen in sets if apart else [counts >= 0]:
            yield _routed(ids, np.flatnonzero(chosen))


Label = Owners | Unowned


def joined(a: Label, b: Label, shape: Shape) -> Label:
    """The label of a tensor with two consumers."""
    if a is b:
        return a
    if isinstance(a, Owners) and isinstance(b, Owners):
        if a.run == b.run and (a.ids is b.ids or np.array_equal(a.ids, b.ids)):
            return a
        dim = a.dim(shape) if len(a.ids) > 1 else b.dim(shape)
        ids = [] if dim is None else [each.of_indices(shape, dim) for each in (a, b)]
        if dim is not None and ids[0] is not None and ids[1] is not None:
            low, high = np.minimum(ids[0], ids[1]), np.maximum(ids[0], ids[1])
            if ((low == high) | (low == NOBODY)).all():
                return Owners.along(shape, dim, high)
    if Unowned.LOST in (a, b):
        return Unowned.LOST
    complete = any(isinstance(each, Owners) and each.complete for each in (a, b))
    return Unowned.MIXED if complete else Unowned.SHARED


def _in_turns(samples: int, run: int, rows: Tensor) -> Tensor:
    if len(rows) == samples * run:
        return rows.view(samples, run, *rows.shape[1:])
    return rows.unflatten(0, (-1, samples, run)).transpose(0, 1).flatten(1, 2)


def _routed(ids: np.ndarray, samples: np.ndarray) -> BySample:
    """For rows in any order. Samples with fewer rows than the most are filled up with zeros."""
    rows = np.flatnonzero(np.isin(ids, samples))
    rows = rows[np.argsort(ids[rows], kind="stable")]
    sample = np.searchsorted(samples, ids[rows])
    places = np.arange(len(rows)) - np.searchsorted(sample, sample)
    height = int(places.max(initial=0)) + 1
    source, target = torch.from_numpy(rows), torch.from_numpy(sample * height + places)

    def by_sample(rows: Tensor) -> Tensor:
        result = rows.new_zeros(len(samples) * height, *rows.shape[1:])
        result.index_copy_(0, target.to(rows.device), rows.index_select(0, source.to(rows.device)))
        return result.unflatten(0, (len(samples), height))

    return by_sample
