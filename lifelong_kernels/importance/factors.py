"""Per-sample gradients in factored form, and the sum of their powers, a tile at a time.

No tensor here is as large as samples x weights. Every factor has samples along dimension 0.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Elements in a tile: what a CPU keeps in cache between the product and the square, and what keeps
# a GPU busy.
_TILE = {"cpu": 1 << 20}
_GPU_TILE = 1 << 24


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor


class Outer(NamedTuple):
    """`left[n].T @ right[n]`, for a linear layer."""

    left: Tensor
    right: Tensor

    def tile(self, samples: slice, rows: slice, total: Tensor) -> Tensor:
        left, right = self.left[samples, :, rows].mT, self.right[samples]
        if left.is_cuda and left.itemsize == 2:
            return torch.bmm(left, right, out_dtype=torch.float32)
        return torch.bmm(widen(left), widen(right))


class Rows(NamedTuple):
    """`values[n]`, added into the rows `indices[n]`, for an embedding."""

    indices: Tensor
    values: Tensor

    def add_to(self, tile: Tensor, samples: slice, rows: slice) -> None:
        indices = self.indices[samples] - rows.start
        sample, position = ((indices >= 0) & (indices < tile.shape[1])).nonzero(as_tuple=True)
        values = self.values[samples][sample, position].to(tile.dtype)
        tile.index_put_((sample, indices[sample, position]), values, accumulate=True)


class Dense(NamedTuple):
    """The gradients themselves, for weights that are no larger than their layer's output."""

    values: Tensor

    def tile(self, samples: slice, rows: slice, total: Tensor) -> Tensor:
        return self.values[samples].reshape(-1, *total.shape)[:, rows].clone()


class Convolved(NamedTuple):
    grad: Tensor
    inputs: Tensor
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def tile(self, samples: slice, rows: slice, total: Tensor) -> Tensor:
        """With each sample as a group of its own, the weight's gradient is every sample's."""
        count = len(self.grad[samples])
        grad, inputs = (widen(t[samples]).transpose(0, 1).flatten(1, 2) for t in self[:2])
        weight = grad.new_empty(1).expand(count * len(total), *total.shape[1:])
        _, stacked, _ = torch.ops.aten.convolution_backward(
            grad, inputs, weight, None, *self[2:-1], self.groups * count, (False, True, False)
        )
        return stacked.reshape(count, *total.shape)[:, rows]


Factor = Outer | Rows | Dense | Convolved


def accumulate(total: Tensor, factors: Sequence[Factor], power: int, weight: float) -> None:
    """`total += weight * sum_n |sum of the factors' gradients for sample n| ** power`"""
    total = torch.atleast_1d(total)
    outers = [factor for factor in factors if isinstance(factor, Outer)]
    lookups = [factor for factor in factors if isinstance(factor, Rows)]
    others = [factor for factor in factors if isinstance(factor, Dense | Convolved)]
    outer, lookup = _joined(outers), _joined(lookups)
    if not others and lookup is None and outer.left.shape[1] == 1:
        # One row for each sample: the power of an outer product is the product of the powers.
        rows = (t[:, 0].to(total.dtype) for t in outer)
        left, right = map(torch.abs if power == 1 else torch.square, rows)
        total.addmm_(left.T, right, alpha=weight)
    elif not others and outer is None:
        _accumulate_rows(total, lookup, power, weight)
    else:
        _accumulate_tiles(total, [outer, *others] if outer else others, lookup, power, weight)


def add_power(total: Tensor, grad: Tensor, power: int, weight: float) -> None:
    """For one sample's gradient, which it may overwrite."""
    if power == 1:
        total.add_(grad.abs_(), alpha=weight)
    else:
        total.addcmul_(grad, grad, value=weight)


def _joined(factors: Sequence[Any]) -> Any:
    """Several uses of one kind are a single use with more rows."""
    if len(factors) < 2:
        return factors[0] if factors else None
    return type(factors[0])(*(torch.cat(parts, 1) for parts in zip(*factors, strict=True)))


def _power(tensor: Tensor, power: int) -> Tensor:
    return tensor.abs_() if power == 1 else tensor.mul_(tensor)


def _accumulate_rows(total: Tensor, lookup: Rows, power: int, weight: float) -> None:
    """Touches only the rows that were looked up. A sample's repeats of a row are summed first."""
    samples = torch.arange(len(lookup.indices), device=total.device)[:, None]
    pairs, inverse = (samples * len(total) + lookup.indices).flatten().unique(return_inverse=True)
    sums = total.new_zeros(len(pairs), total.shape[1])
    sums.index_add_(0, inverse, lookup.values.flatten(0, 1).to(total.dtype))
    total.index_add_(0, pairs % len(total), _power(sums, power), alpha=weight)


def _accumulate_tiles(
    total: Tensor,
    factors: Sequence[Outer | Dense | Convolved],
    lookup: Rows | None,
    power: int,
    weight: float,
) -> None:
    size = _TILE.get(total.device.type, _GPU_TILE)
    whole = any(isinstance(factor, Convolved) for factor in factors)
    height = len(total) if whole else min(len(total), max(size // total[0].numel(), 1))
    depth = max(size // total[:height].numel(), 1)
    for top in range(0, len(total), height):
        rows = slice(top, top + height)
        for first in range(0, len(factors[0][0]), depth):
            samples = slice(first, first + depth)
            tile, *more = (factor.tile(samples, rows, total).to(total.dtype) for factor in factors)
            for other in more:
                tile += other
            if lookup is not None:
                lookup.add_to(tile, samples, rows)
            if len(tile) > 1:
                total[rows].add_(_power(tile, power).sum(0), alpha=weight)
            else:
                add_power(total[rows], tile[0], power, weight)
