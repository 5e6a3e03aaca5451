"""The variance of the Gaussian likelihood, which makes its KL independent of the outputs' scale."""

from math import isfinite

import torch
from torch import Tensor

from ..distributed.ranks import Ranks
from .predictions import Prediction, masked

_CHUNK = 1 << 20  # outputs that are converted to float64 at a time
_NEGLIGIBLE = 1e-12  # of the mean square: a spread that is float32's rounding error


class OutputVariance:
    """The outputs' variance over samples and valid positions, summed over the last dimension."""

    def __init__(self) -> None:
        # For each size of the last dimension: each column's count, sum and sum of squares.
        self._moments: dict[int, Tensor] = {}

    def add(self, prediction: Prediction, samples: int | None = None) -> None:
        """Adds the prediction's first `samples` samples, or all."""
        rows = prediction._replace(output=prediction.output.detach()[:samples]).rows()
        counts = rows.new_ones(len(rows), dtype=torch.bool)
        if prediction.counted is not None:
            counts = prediction.counted[:samples].flatten()
        height = max(_CHUNK // rows.shape[1], 1)
        for chunk, keep in zip(rows.split(height), counts.split(height), strict=True):
            values = masked(chunk.to(torch.float64, copy=True), keep)
            count = keep.sum().to(values).expand(rows.shape[1])
            self._accumulate(torch.stack([count, values.sum(0), values.square().sum(0)]))

    def over_ranks(self, ranks: Ranks) -> float:
        """The variance of all ranks' outputs. Every rank must call it, and only once."""
        local, self._moments = [moments.cpu() for moments in self._moments.values()], {}
        for moments in ranks.gather(local):
            self._accumulate(moments)
        rows = spread = size = 0.0
        for counts, sums, squares in self._moments.values():
            rows, size = rows + counts[0].item(), size + squares.sum().item()
            spread += (squares - sums.square() / counts.clamp(min=1)).sum().item()
        if not isfinite(spread):
            raise ValueError("the model's outputs are NaN or inf")
        if spread <= _NEGLIGIBLE * size:
            raise ValueError(
                "the model's output is the same for every sample, so likelihood='gaussian' has no "
                "variance to measure a change by; pass several different samples, and an output "
                "that the model has been trained to give"
            )
        return spread / rows

    def _accumulate(self, moments: Tensor) -> None:
        self._moments[moments.shape[1]] = moments + self._moments.get(moments.shape[1], 0)
