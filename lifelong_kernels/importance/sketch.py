"""The top of the spectrum of `sum_n x_n x_n.T`, from two passes over the x_n."""

import torch
from torch import Tensor

from ..distributed.ranks import Ranks
from .spectrum import Spectrum

_CHUNK = 1 << 22  # elements that are widened at a time


class Sketch:
    """It holds the matrix's product with a thin basis: a random one in the first pass, and then
    that product itself, which leans towards the top. Both are sums, so neither the batches nor the
    ranks change the result."""

    def __init__(self, width: int, rank: int, dtype: torch.dtype, device: torch.device) -> None:
        self.rank, self.count = rank, 0
        size = rank + max(rank // 2, 8)
        self.exact = size >= width  # the product is then the matrix, and one pass is enough
        self._basis: Tensor | None = None
        if not self.exact:
            drawn = torch.randn(size, width, generator=torch.Generator().manual_seed(width))
            self._basis = drawn.to(device, dtype)
        self._product = torch.zeros(min(size, width), width, dtype=dtype, device=device)
        self._diagonal = torch.zeros(width, dtype=torch.float64, device=device)

    def add(self, rows: Tensor, weight: float = 1.0) -> None:
        self.count += len(rows)
        for part in rows.split(max(_CHUNK // rows.shape[1], 1)):
            part = part.to(self._product.dtype)
            along = part if self._basis is None else part @ self._basis.T
            self._product.addmm_(along.T, part, alpha=weight)
            self._diagonal.add_(part.square().sum(0), alpha=weight)

    def start_again(self, ranks: Ranks) -> None:
        """Between the passes."""
        ranks.reduce(self._product)
        if self._basis is not None:
            self._basis = torch.linalg.qr(self._product.double().T).Q.T.to(self._basis)
        self._product.zero_(), self._diagonal.zero_()
        self.count = 0

    def finish(self, ranks: Ranks, divisor: int) -> Spectrum | None:
        """Nystrom's approximation, which never exceeds the matrix. None, if it is not finite."""
        ranks.reduce(self._product, self._diagonal)
        product, diagonal = self._product.double() / divisor, self._diagonal / divisor
        if not (product.isfinite().all() and diagonal.isfinite().all()):
            return None
        core = product if self._basis is None else product @ self._basis.double().T
        values, vectors = torch.linalg.eigh((core + core.T) / 2)
        seen = values > values[-1] * torch.finfo(self._product.dtype).eps  # the rest is rounding
        root = (vectors * values.rsqrt().where(seen, 0)).T @ product
        return Spectrum(
            *(part.to(self._product) for part in Spectrum.cut(root, diagonal, self.rank))
        )
