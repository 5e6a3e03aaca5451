"""Which state tensors a parameter needs, and their dtypes."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import buffers, quantization
from .._native.buffers import TensorSpec
from ..distributed import sharding

STEP = "step"
CORRECTION = "correction"  # the low bits that a 16-bit weight lacks, as int16
# The kernels' stream for each of torch.optim's keys.
STREAM_OF = {"momentum_buffer": "momentum", "exp_avg": "momentum", "exp_avg_sq": "variance"}


class Needs(NamedTuple):
    """The state that a group's settings call for."""

    moments: tuple[str, ...]
    step: bool  # whether the rule reads the step count


def specs_for(
    param: Tensor, needs: Needs, compact: quantization.Compact, entry: Mapping[str, Any]
) -> dict[str, TensorSpec]:
    """Describes each state tensor of `param`, with its value from `entry` where that has one."""
    if not (param.is_floating_point() or param.is_complex()):
        raise ValueError(
            f"a parameter of shape {tuple(param.shape)} is {param.dtype}, not floating"
        )
    dtype = buffers.state_dtype(param, compact)
    specs = {key: TensorSpec(param, dtype, entry.get(key), STREAM_OF[key]) for key in needs.moments}
    if param.itemsize == 2 and not compact:
        old = entry.get(CORRECTION)
        usable = old is not None and old.dtype == torch.int16  # torch.optim's loader casts it
        specs[CORRECTION] = TensorSpec(param, torch.int16, old if usable else None)
    for key, spec in specs.items():
        shape = param.shape if spec.value is None else quantization.shape_of(spec.value)
        if not buffers.fits_in(shape, param.shape):
            raise ValueError(
                f"{key} has shape {tuple(shape)}, but its parameter has "
                f"{tuple(param.shape)}; make a new optimizer"
            )
    if needs.step or compact:
        count = entry.get(STEP)
        if count is None and any(entry.get(key) is not None for key in needs.moments):
            count = 1  # torch.optim.SGD keeps no count, but its buffer shows that it has stepped
        if count is not None and not (isinstance(count, Tensor) and count.dim() == 0):
            count = torch.as_tensor(count, dtype=torch.float64, device="cpu").reshape(())
        specs[STEP] = TensorSpec(_scalar_on(sharding.local(param).device), torch.float64, count)
    return specs


@cache
def _scalar_on(device: torch.device) -> Tensor:
    return torch.empty((), device=device)
