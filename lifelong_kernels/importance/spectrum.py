"""A symmetric matrix kept as its top eigenvectors, plus the rest of its diagonal."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# What lk.kronecker calls the two tensors of a layer's C, and then of its G.
FACTORS = ("inputs", "input_diagonal", "outputs", "output_diagonal")
# Its keys for a weight that trains in full. An entry has directions, and one of the importances.
DIRECTIONS, ROW_IMPORTANCE, COLUMN_IMPORTANCE = "directions", "row_importance", "column_importance"


class Spectrum(NamedTuple):
    """`top.T @ top + diag(rest)`. Leading dimensions, if there are any, hold several matrices."""

    top: Tensor  # [rank, width]: eigenvectors times the roots of their eigenvalues, largest first
    rest: Tensor  # [width], never negative

    @classmethod
    def cut(cls, root: Tensor, diagonal: Tensor, rank: int) -> "Spectrum":
        """The top of `root.T @ root`, with the rest of `diagonal`."""
        wide = root.double()
        _, vectors = torch.linalg.eigh(wide @ wide.T)
        top = vectors[:, -min(rank, *root.shape) :].flip(1).T @ wide
        rest = (diagonal - top.square().sum(0)).clamp_(min=0)
        return cls(top.to(root.dtype), rest.to(root.dtype))

    @classmethod
    def sum(cls, parts: Sequence["Spectrum"], weights: Sequence[float]) -> "Spectrum":
        """The weighted sum, cut to the largest rank among its parts."""
        pairs = [*zip(parts, weights, strict=True)]
        root = torch.cat([part.top * weight**0.5 for part, weight in pairs])
        diagonal = torch.stack([part.diagonal() * weight for part, weight in pairs]).sum(0)
        return cls.cut(root, diagonal, max(len(part.top) for part in parts))

    def flat(self, value: Tensor | float) -> "Spectrum":
        """`value` times the identity, of this matrix's width."""
        return Spectrum(torch.zeros_like(self.top[..., :1, :]), torch.ones_like(self.rest) * value)

    def diagonal(self) -> Tensor:
        return self.top.square().sum(-2).add_(self.rest)

    def times(self, rows: Tensor) -> Tensor:
        """`rows @ matrix`, for a batch of matrices, each with its rows."""
        return (rows * self.rest[:, None]).baddbmm_(rows @ self.top.mT, self.top)

    def bound(self) -> Tensor:
        """No less than the largest eigenvalue."""
        return self.top[..., 0, :].square().sum(-1) + self.rest.amax(-1)
