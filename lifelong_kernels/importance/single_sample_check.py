"""The single-sample check: a sample that is run alone must give what it gave in its batch.

The trace of the graph misses samples that interact where no gradient flows: in the input, in frozen
layers or behind `detach`. This check compares outputs, so it sees those. It misses interaction that
feeds a zero-initialized layer, such as a new LoRA `B`, so BatchNorm is detected separately.
"""

import warnings
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from .._compat.autograd import result_dtype
from .._compat.indexing import checked_indices
from ..execution.precision import float32_matmul_dtype
from ..execution.predictions import Prediction
from .passes import Around, ForwardPass, Runner

_COMPARED = 1 << 16  # about this many of a sample's outputs are compared
_FEW = 64  # outputs, below which a sample gives no reliable scale for rounding error
_HUGE = 1e15  # float32 can still hold its square
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


class Fingerprint(NamedTuple):
    """Enough of one sample's output to recognize it."""

    values: Tensor
    classes: int
    # A few outputs can all be near zero, yet carry the rounding error of larger intermediate
    # values. They are then judged on the scale of their whole batch's output, which is kept here.
    batch: Tensor | None

    @classmethod
    def of(cls, prediction: Prediction, sample: int) -> "Fingerprint":
        output, counted = prediction.output, prediction.counted
        classes = output.shape[-1] if output.dim() > 1 else 1
        rows = output[sample].reshape(-1, classes)
        batch = output.clone() if rows.numel() < _FEW else None
        if counted is None or len(rows) == 1:
            return cls(rows[:, :: rows.numel() // _COMPARED + 1].clone(), classes, batch)
        # The rows that do not count may be padding, which the sample lacks when it is alone.
        chosen = counted[sample].flatten().nonzero()[:, 0].tolist() or [0]
        return cls(rows[:, :: len(chosen) * classes // _COMPARED + 1][chosen], classes, batch)

    def has_shape_of(self, other: "Fingerprint") -> bool:
        return self.classes == other.classes and self.values.shape == other.values.shape

    def matches(self, other: "Fingerprint", tolerance: float) -> bool:
        if not self.has_shape_of(other):
            return False
        error = _norm(other.values, self.values) / tolerance
        if error <= _norm(self.values):
            return True
        return self.batch is not None and error <= _norm(self.batch) / len(self.batch) ** 0.5


def _norm(*terms: Tensor) -> float:
    """The norm of one tensor, or of the difference of two.

    A masked class has a logit of -inf or the like. That would hide all others, so it counts as 0.
    """
    wide = [term.float() for term in terms]
    if (norm := float(vector_norm(reduce(torch.sub, wide)))) < _HUGE:
        return norm
    return float(vector_norm(reduce(torch.sub, [t.where(t.abs() < _HUGE, 0) for t in wide])))


def tolerance_of(run: ForwardPass) -> float:
    """The relative error that rounding may cause: the root of the coarsest epsilon in the pass."""
    output = run.prediction.output
    # Even float64 models take some steps in float32.
    dtypes = {torch.float32, output.dtype, *filter(None, map(result_dtype, run.graph.sources))}
    if torch.is_autocast_enabled(output.device.type):
        dtypes.add(torch.get_autocast_dtype(output.device.type))
    dtypes.add(float32_matmul_dtype(output.device))
    return max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.5


def try_sample(
    runner: Runner, data: Any, size: int = 1, row: int = 0, around: Around = nullcontext
) -> Fingerprint | None:
    """One row of the output. None if the model fails on `data`, or does not give `size` rows."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            prediction = runner.predict(data, around)
            return Fingerprint.of(prediction, row) if len(prediction.output) == size else None
    except Exception:  # of any type. An error that is not about the size recurs in the batch.
        return None


class SingleSampleCheck:
    """The check over all batches of one call.

    Attributes:
        interaction: The first evidence that samples interact, or "". It holds for later batches.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self._batches, self.interaction = runner, 0, ""
        # A model may hold indices into the whole batch, such as a graph's edges. The CPU's kernels
        # raise for those. The check slows every op, so it ends once samples have run alone.
        self._checks_indices = torch.accelerator.is_available()
        for name, module in runner.sandbox.model.named_modules():
            if isinstance(module, _BATCH_NORMS) and module.running_mean is None:
                self.interaction = f"the BatchNorm {name!r} has no running statistics"

    def pick(self, size: int, most_padded: int | None = None) -> list[int]:
        """The samples of the next batch to check.

        The first batch gives two, as one could be the very sample that the others are scaled by.
        The most padded sample shows whether padding changes the result.
        """
        if size < 2:
            return []
        self._batches += 1
        chosen = [0, size - 1] if self._batches == 1 else [-self._batches % size]
        return chosen if most_padded in (None, *chosen) else [*chosen[:-1], cast(int, most_padded)]

    def run_alone(self, batch: Any, sample: int) -> Fingerprint | None:
        """The sample's output. None if the model cannot run a batch of one."""
        self._runner.close()
        data = self._runner.reader.take_sample(batch, sample)
        if not self._checks_indices:
            return try_sample(self._runner, data)
        # Not strict, or any custom op on integers would rule out running samples alone.
        return try_sample(self._runner, data, around=partial(checked_indices, strict=False))

    def compare(self, alone: dict[int, Fingerprint | None], run: ForwardPass) -> bool:
        """Notes whether samples interact. Returns False if they could not be run alone."""
        pairs = [(Fingerprint.of(run.prediction, n), other) for n, other in alone.items() if other]
        if len(pairs) < len(alone) or not all(a.has_shape_of(b) for a, b in pairs):
            return False
        self._checks_indices &= not pairs
        if not all(a.matches(b, tolerance_of(run)) for a, b in pairs):
            self.interaction = self.interaction or (
                "a sample's output changes when it is run alone; look for a statistic of the batch "
                "in the input, in frozen layers or behind detach(), or for unmasked padding"
            )
        return True
