"""The arithmetic of a low-rank term on this rank's shard of a weight.

A weight is seen as a stack of matrices, which has several for a mixture of experts. Its term is
`sum_i importance_i * |directions @ W_i - anchor_i|**2`, over the rows `W_i` of each matrix, or over
the columns if the weight is stored transposed. Below, "row" stands for either.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native.extension import _C
from ..distributed.sharding import ShardGroup, local
from ..execution.precision import exact_matmul

# The elements that are converted to float32 at a time: few enough for a CPU's cache, or enough to
# keep a GPU busy for longer than the host takes to launch its kernels.
CPU_PIECE, GPU_PIECE = 1 << 20, 1 << 25
_MAX_STIFFNESS = 2.0**50  # as in csrc/rules.h
_FUSED_DTYPES = torch.float32, torch.bfloat16, torch.float16


class Piece(NamedTuple):
    """An index into a stack: some whole matrices, or a range of dimension 1 in one matrix."""

    matrices: slice
    rows: slice


def has_kernel(weight: Tensor) -> bool:
    """Whether csrc/low_rank serves this weight. Any other takes torch's matrix products."""
    return weight.is_cpu and weight.dtype in _FUSED_DTYPES


class Factors(NamedTuple):
    """One parameter's low-rank term, cut to this rank's shard.

    The term has *parts*, one for each task and for each use of a tied weight. Each part has an
    equal share of the directions, whose largest singular value is 1.
    """

    directions: Tensor  # [matrices, rank, width]
    importance: Tensor  # [matrices, rows, parts]
    anchor: Tensor  # [matrices, rows, rank]: the projections of the anchored weights
    coordinates: Tensor  # [matrices, rank, rank]: of the directions, in an orthonormal basis
    largest: float  # the largest sum of a row's importances, over all ranks
    stacked: bool  # whether dimension 0 of the parameter holds experts
    transposed: bool
    width_group: ShardGroup  # the ranks that share the width of a row

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the stack, as it is stored."""
        (count, _, width), rows = self.directions.shape, self.anchor.shape[1]
        return (count, width, rows) if self.transposed else (count, rows, width)

    def pieces(self, copies: int = 1) -> Iterator[Piece]:
        """Cuts the stack into pieces, of which so many float32 `copies` can exist at once."""
        count, rows, columns = self.shape
        size = (CPU_PIECE if self.anchor.is_cpu else GPU_PIECE) // copies
        # A piece ends where a quantization group does.
        height = max(size // max(columns, 1) // _C.group_size, 1) * _C.group_size
        depth = max(height // max(rows, 1), 1)
        for first in range(0, count if columns else 0, depth):
            for top in range(0, rows, height):
                yield Piece(slice(first, first + depth), slice(top, min(top + height, rows)))

    def project(self, weight: Tensor) -> Tensor:
        """`directions @ W_i` for each row. The same weight gives the same bits at each call."""
        stack = weight.detach().reshape(self.shape)
        if not has_kernel(weight):
            return self.project_pieces(stack.__getitem__)
        stack, result = stack.contiguous(), torch.empty_like(self.anchor)
        _C.project(stack.mT if self.transposed else stack, self.directions, result)
        return self.width_group.reduce(result)

    def project_pieces(self, values_of: Callable[[Piece], Tensor], copies: int = 1) -> Tensor:
        """The projections of a stack that exists only piece by piece."""
        result = torch.zeros_like(self.anchor)
        with exact_matmul:
            for piece in self.pieces(copies):
                values, directions = values_of(piece).to(result.dtype), self.directions.mT
                if self.transposed:
                    result[piece.matrices].baddbmm_(values.mT, directions[piece])
                else:
                    result[piece].baddbmm_(values, directions[piece.matrices])
                del values
        return self.width_group.reduce(result)

    def gaps(self, weight: Tensor) -> Tensor:
        """The projections of the weight's change from its anchor."""
        return self.project(weight).sub_(self.anchor)

    def weighted(self, gaps: Tensor, factor: Any) -> Tensor:
        """`factor * importance * gaps`. With `2 * strength`, the gradient's *coefficients*."""
        by_part = gaps.unflatten(-1, (self.importance.shape[-1], -1))
        return (by_part * (self.importance * factor)[..., None]).flatten(-2)

    def sides(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """The two stacks whose product is the gradient."""
        if self.transposed:
            return self.directions.mT, coefficients.mT
        return coefficients, self.directions

    def add_gradient(self, values: Tensor, piece: Piece, coefficients: Tensor) -> Tensor:
        """Adds a piece of the gradient to `values`, in place."""
        left, right = self.sides(coefficients)
        with exact_matmul:
            return values.baddbmm_(left[piece], right[piece.matrices])

    def capped(self, strength: float | Tensor) -> Any:
        """`2 * strength`, or less if a row's second derivative would be too large to square."""
        limit = min(_MAX_STIFFNESS / (self.largest or 1), 2.0**100)
        if isinstance(strength, Tensor):
            return (2 * strength).clamp(max=limit).to(self.anchor.device)
        return min(2 * strength, limit)

    def unit(self, grad_scale: Any, maximize: Any) -> Any:
        """What a step divides `.grad` by, for loss scaling, clipping and `maximize`."""
        sign = -1 if maximize else 1
        if not isinstance(grad_scale, Tensor):
            return sign
        return grad_scale.to(self.anchor.device).reshape(()) * sign


@torch.no_grad()
def add_to_grad(factors: Factors, param: Any, strength: Any, scale: Any, maximize: Any) -> None:
    """Adds the term's gradient to `param.grad`, in that gradient's unit."""
    grad, factor = local(param.grad), factors.capped(strength) * factors.unit(scale, maximize)
    coefficients = factors.weighted(factors.gaps(local(param)), factor)
    stack = grad.reshape(factors.shape)
    for piece in factors.pieces(copies=3):
        target = stack[piece]
        sums = factors.add_gradient(target.to(coefficients.dtype), piece, coefficients)
        if sums is not target:
            limit = torch.finfo(grad.dtype).max  # an inf that was there before must stay
            target.copy_(sums.clamp_(-limit, limit).where(target.isfinite(), target))
    if stack.data_ptr() != grad.data_ptr():
        grad.copy_(stack.view(grad.shape))
