"""Per-sample gradients in factored form, and the sum of their powers.

A *factor* holds the small tensors from which each sample's gradient of one weight can be formed,
such as a linear layer's inputs and output gradients. A *tile* is those gradients for a few samples
and a range of the weight's rows. Tiles are formed, raised to the power and summed one at a time.

Only `Dense` is as large as samples x weights. Every factor has samples along dimension 0. On the
CPU, linear layers and convolutions go to the kernel in csrc/per_sample, whose tiles stay in
registers. Everything else is plain torch.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._native.extension import _C

# Elements in a tile: what a CPU keeps in cache between the product and the square, and what keeps
# a GPU busy.
_TILE = {"cpu": 1 << 20}
_GPU_TILE = 1 << 24
# The kernel packs whole samples, and falls behind torch once they outgrow the caches. The limits
# are a linear layer's rows for each sample, and a convolution's positions in and out together.
_KERNEL_LIMITS = {"avx512": (1 << 15, 1 << 16), "avx2": (1 << 10, 1 << 16)}


def widen(tensor: Tensor) -> Tensor:
    """The tensor in at least float32."""
    return tensor.float() if tensor.itemsize < 4 else tensor


def _has_mixed_matmul(tensor: Tensor) -> bool:
    """Whether torch can multiply this 16-bit type into float32, with no float32 copy."""
    if not tensor.is_cuda or tensor.itemsize != 2:
        return False
    return tensor.dtype == torch.float16 or torch.cuda.get_device_capability(tensor.device)[0] >= 8


class Outer(NamedTuple):
    """Sample n's gradient is `left[n].T @ right[n]`, as in a linear layer. The weight is 2-D."""

    left: Tensor  # [samples, rows of a sample, the weight's dimension 0]
    right: Tensor  # [samples, rows of a sample, the weight's dimension 1]

    def tile(self, samples: slice, rows: slice, total: Tensor) -> Tensor:
        left, right = self.left[samples, :, rows].mT, self.right[samples]
        if _has_mixed_matmul(left):
            return torch.bmm(left, right, out_dtype=torch.float32)
        return torch.bmm(widen(left), widen(right))


class Rows(NamedTuple):
    """Sample n's gradient is `values[n]` added into the rows `indices[n]`, as in an embedding."""

    indices: Tensor
    values: Tensor

    def add_to(self, tile: Tensor, samples: slice, rows: slice) -> None:
        indices = self.indices[samples] - rows.start
        sample, position = ((indices >= 0) & (indices < tile.shape[1])).nonzero(as_tuple=True)
        values = self.values[samples][sample, position].to(tile.dtype)
        tile.index_put_((sample, indices[sample, position]), values, accumulate=True)


class Dense(NamedTuple):
    """The gradients themselves, for weights that are no larger than their layer's output."""

    values: Tensor  # [samples, ...], with the weight's elements for each sample

    def tile(self, samples: slice, rows: slice, total: Tensor) -> Tensor:
        return self.values[samples].reshape(-1, *total.shape)[:, rows].clone()


class Convolved(NamedTuple):
    """A convolution's output gradients and inputs, followed by its settings in torch's order."""

    grad: Tensor
    inputs: Tensor
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def tile(self, samples: slice, rows: slice, total: Tensor) -> Tensor:
        """With a group for each sample, one grouped convolution gives every sample's gradient."""
        count = len(self.grad[samples])
        grad, inputs = (widen(t[samples]).transpose(0, 1).flatten(1, 2) for t in self[:2])
        weight = grad.new_empty(1).expand(count * len(total), *total.shape[1:])
        _, stacked, _ = torch.ops.aten.convolution_backward(
            grad, inputs, weight, None, *self[2:-1], self.groups * count, (False, True, False)
        )
        return stacked.reshape(count, *total.shape)[:, rows]


Product = Outer | Dense | Convolved  # the factors that have `tile`
Factor = Product | Rows


def accumulate(total: Tensor, factors: Sequence[Factor], power: int, scale: float) -> None:
    """`total += scale * sum_n |sum of the factors' gradients for sample n| ** power`"""
    if total.numel() == 0:
        return
    if any(factor[0].device != total.device for factor in factors):
        return _accumulate_across_devices(total, factors, power, scale)
    total = torch.atleast_1d(total)
    outers = [factor for factor in factors if isinstance(factor, Outer)]
    lookups = [factor for factor in factors if isinstance(factor, Rows)]
    others = [factor for factor in factors if isinstance(factor, Dense | Convolved)]
    outer, lookup = _concatenated(outers), _concatenated(lookups)
    products = [outer, *others] if outer else others
    if not products:
        _accumulate_rows(total, lookup, power, scale)
    elif lookup is None and len(products) == 1:
        _accumulate_one(total, products[0], power, scale)
    elif not others:
        _accumulate_tied(total, outer, lookup, power, scale)
    else:
        _accumulate_tiles(total, products, lookup, power, scale)


def add_power(total: Tensor, grad: Tensor, power: int, scale: float) -> None:
    """`total += scale * |grad| ** power`, for one sample. It may overwrite `grad`."""
    if power == 1:
        total.add_(grad.abs_(), alpha=scale)
    else:
        total.addcmul_(grad, grad, value=scale)


def _accumulate_across_devices(
    total: Tensor, factors: Sequence[Any], power: int, scale: float
) -> None:
    """For a weight that the forward pass has copied or moved. An accelerator does the work."""
    device = next(t.device for t in (*(factor[0] for factor in factors), total) if not t.is_cpu)
    moved = [f._make(x.to(device) if isinstance(x, Tensor) else x for x in f) for f in factors]
    accumulate(added := torch.zeros_like(total, device=device), moved, power, scale)
    total.add_(added.to(total.device))


def _concatenated(factors: Sequence[Any]) -> Any:
    """One factor for several of the same type: their sum is a factor with more rows."""
    if len(factors) < 2:
        return factors[0] if factors else None
    return type(factors[0])(*(torch.cat(parts, 1) for parts in zip(*factors, strict=True)))


def _to_power(tensor: Tensor, power: int, *, in_place: bool = False) -> Tensor:
    out = tensor if in_place else None
    return torch.abs(tensor, out=out) if power == 1 else torch.mul(tensor, tensor, out=out)


def _accumulate_one(total: Tensor, factor: Product, power: int, scale: float) -> None:
    if isinstance(factor, Dense):
        grads = factor.values.reshape(-1, *total.shape).to(total.dtype)
        total.add_(_to_power(grads, power).sum(0), alpha=scale)
    elif isinstance(factor, Outer) and factor.left.shape[1] == 1:
        _accumulate_vectors(total, factor, power, scale)
    elif _suits_kernel(total, factor):
        _accumulate_in_kernel(total, factor, power, scale)
    else:
        _accumulate_tiles(total, [factor], None, power, scale)


def _accumulate_vectors(total: Tensor, outer: Outer, power: int, scale: float) -> None:
    """One row for each sample: the power of an outer product is the product of the powers."""
    # So we pass the powers on as the rows of one sample, whose gradient is never negative.
    stacked = Outer(*(_to_power(t.transpose(0, 1).to(total.dtype), power) for t in outer))
    if _suits_kernel(total, stacked):
        _accumulate_in_kernel(total, stacked, 1, scale)
    else:
        total.addmm_(stacked.left[0].T, stacked.right[0], alpha=scale)


def _accumulate_tied(total: Tensor, outer: Outer, lookup: Rows, power: int, scale: float) -> None:
    """An embedding tied to a linear layer. Rows that no sample looked up see that layer alone."""
    rows, indices = lookup.indices.unique(return_inverse=True)
    if 4 * len(rows) > len(total):  # too many to compute twice
        return _accumulate_tiles(total, [outer], lookup, power, scale)
    shared = total[rows]
    narrowed = Outer(outer.left[:, :, rows], outer.right)
    _accumulate_tiles(shared, [narrowed], Rows(indices, lookup.values), power, scale)
    _accumulate_one(total, outer, power, scale)
    total[rows] = shared


def _suits_kernel(total: Tensor, factor: Outer | Convolved) -> bool:
    """Whether the kernel can take this, and was measured to be faster than torch's tiles."""
    limits = _KERNEL_LIMITS.get(_C.instruction_set())
    types = {total.dtype, *(torch.promote_types(t.dtype, torch.float32) for t in factor[:2])}
    if limits is None or not total.is_cpu or types != {torch.float32}:
        return False
    max_rows, max_positions = limits
    if isinstance(factor, Outer):
        return factor.left.shape[1] <= max_rows
    # The kernel's tiles are input channels by output channels. These two cases barely fill them.
    is_depthwise_fan_out = total.shape[1] == 1 and 1 < factor.groups < len(total)
    is_patch_embedding = total.shape[1] <= 4 and max(factor.stride) > 2
    positions = sum(t.shape[1] * prod(t.shape[3:]) for t in factor[:2])
    return positions <= max_positions and not is_depthwise_fan_out and not is_patch_embedding


def _accumulate_in_kernel(
    total: Tensor, factor: Outer | Convolved, power: int, scale: float
) -> None:
    """The kernel knows only convolutions. A sample's rows become one more spatial dimension,
    along which the filter has size 1."""
    if isinstance(factor, Outer):
        left, right = factor
        geometry = [1], [0], [1], 1
    else:
        # A transposed convolution is the gradient of a plain one, so its two sides change places.
        left, right = (factor.inputs, factor.grad) if factor.transposed else factor[:2]
        geometry = [1, *factor.stride], [0, *factor.padding], [1, *factor.dilation], factor.groups
    # The kernel reads float32, and such a copy of the whole batch could be larger than the model.
    copied = sum(prod(t.shape[1:]) for t in (left, right) if t.dtype != torch.float32)
    depth = max(_TILE["cpu"] // copied if copied else len(left), 1)
    for first in range(0, len(left), depth):
        sides = (widen(t[first : first + depth]).transpose(1, 2) for t in (left, right))
        torch.ops.lifelong_kernels.add_powers_(total[:, :, None], *sides, *geometry, power, scale)


def _accumulate_rows(total: Tensor, lookup: Rows, power: int, scale: float) -> None:
    """Touches only the rows that were looked up. A sample's repeats of a row are summed first."""
    samples = torch.arange(len(lookup.indices), device=total.device)[:, None]
    pairs, inverse = _distinct((samples * len(total) + lookup.indices).flatten())
    sums = total.new_zeros(len(pairs), total.shape[1])
    sums.index_add_(0, inverse, lookup.values.flatten(0, 1).to(total.dtype))
    total.index_add_(0, pairs % len(total), _to_power(sums, power, in_place=True), alpha=scale)


def _distinct(numbers: Tensor) -> tuple[Tensor, Tensor]:
    """As `unique(return_inverse=True)`, which waits for an accelerator to learn its result's size.

    So there the distinct values are padded with zeros, to which the inverse never points.
    """
    if numbers.is_cpu:
        return numbers.unique(return_inverse=True)
    ordered, order = numbers.sort()
    places = (ordered.diff(prepend=ordered[:1]) != 0).cumsum(0)
    values = torch.zeros_like(numbers).scatter_(0, places, ordered)
    return values, torch.empty_like(places).scatter_(0, order, places)


def _accumulate_tiles(
    total: Tensor, factors: Sequence[Product], lookup: Rows | None, power: int, scale: float
) -> None:
    """The general case. A tile has `depth` samples and `height` rows of the weight."""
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
                total[rows].add_(_to_power(tile, power, in_place=True).sum(0), alpha=scale)
            else:
                add_power(total[rows], tile[0], power, scale)
