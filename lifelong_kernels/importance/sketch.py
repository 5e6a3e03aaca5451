"""The top eigenvectors of `sum_n x_n x_n.T`, from two epochs over the rows `x_n`."""

import torch
from torch import Tensor

from ..distributed.ranks import Ranks
from ..execution.precision import exact_matmul
from .spectrum import Spectrum

_CHUNK = 1 << 22  # elements that are cast to the sketch's dtype at a time


def row_chunks(rows: Tensor) -> tuple[Tensor, ...]:
    """Splits a tensor along dimension 0, so that a float32 copy of each part is small."""
    return rows.split(max(_CHUNK // max(rows.shape[1:].numel(), 1), 1))


class Sketch:
    """A randomized sketch: the matrix's product with a thin basis, and its diagonal.

    The basis is random in the first epoch. In the second it is the first's product, which leans
    towards the top eigenvectors. Both products are sums, so batches and ranks do not change them.
    """

    def __init__(self, width: int, rank: int, dtype: torch.dtype, device: torch.device) -> None:
        self.rank = rank
        size = rank + max(rank // 2, 8)
        self.exact = size >= width  # the product is then the matrix, and one epoch is enough
        self._basis: Tensor | None = None
        if not self.exact:
            generator = torch.Generator().manual_seed(width)
            drawn = torch.randn(size, width, generator=generator, device="cpu")
            self._basis = drawn.to(device, dtype)
        self._product = torch.zeros(min(size, width), width, dtype=dtype, device=device)
        self._diagonal = torch.zeros(width, dtype=torch.float64, device=device)
        self.rows: Tensor | int = 0  # added in this epoch. A tensor spares a wait for the device.

    def add(self, rows: Tensor, scale: float = 1.0, keep: Tensor | None = None) -> None:
        """Adds all rows, or those that the mask `keep` marks."""
        device, keep = self._product.device, keep if keep is None else keep.to(rows.device)
        if keep is not None and rows.is_cpu:
            rows, keep = rows if keep.all() else rows[keep], None
        if keep is not None:  # to select rows, the host would have to wait for their number
            rows = rows.where(keep[:, None], 0)
        self.rows += len(rows) if keep is None else keep.sum().to(device)
        # `finish` inverts small eigenvalues, which would magnify the rounding error of TF32.
        with exact_matmul:
            for chunk in row_chunks(rows):
                chunk = chunk.to(self._product)
                along = chunk if self._basis is None else chunk @ self._basis.T
                self._product.addmm_(along.T, chunk, alpha=scale)
                self._diagonal.add_(chunk.square().sum(0), alpha=scale)

    def refine_basis(self, ranks: Ranks) -> None:
        """Ends the first epoch, and starts the second."""
        ranks.reduce(self._product)
        if self._basis is not None:
            self._basis = torch.linalg.qr(self._product.double().T).Q.T.to(self._basis)
        self._product.zero_(), self._diagonal.zero_()
        self.rows = 0

    def finish(self, ranks: Ranks, divisor: float | None = None) -> Spectrum | None:
        """The matrix over `divisor`, by default the number of rows. None if it is not finite.

        This is Nystrom's approximation, which never exceeds the matrix.
        """
        if divisor is None:
            divisor = max(sum(ranks.gather_numbers(int(self.rows))), 1)
        ranks.reduce(self._product, self._diagonal)
        product, diagonal = self._product.double() / divisor, self._diagonal / divisor
        if not (product.isfinite().all() and diagonal.isfinite().all()):
            return None
        core = product if self._basis is None else product @ self._basis.double().T
        values, vectors = torch.linalg.eigh((core + core.T) / 2)
        nonzero = values > values[-1] * torch.finfo(self._product.dtype).eps  # the rest is rounding
        root = (vectors * values.rsqrt().where(nonzero, 0)).T @ product
        top, rest = Spectrum.cut(root, diagonal, self.rank)
        return Spectrum(top.to(self._product), rest.to(self._product))
