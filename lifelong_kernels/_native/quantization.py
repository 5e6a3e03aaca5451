"""8-bit state. A quantized tensor is a dict of two uint8 tensors, "codes" and "scales".

"codes" has the parameter's shape. "scales" has one byte for each group of 16 consecutive codes in a
row (an index of dimension 0). csrc/storage.h defines the codes, and only the kernels convert them.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from ..distributed import sharding
from . import extension

Compact = bool | Literal["8bit"]
MaybeQuantized = Any  # a plain tensor, or a quantized one
KEYS = ("codes", "scales")
_GROUP_SIZE = extension._C.group_size
_LONG_VECTOR = 1 << 18  # elements: more than any bias or norm has


def check_compact(compact: Any) -> Compact:
    """Validates a `compact` argument, and returns it as False, True or "8bit"."""
    if compact == "8bit":
        return "8bit"
    if isinstance(compact, str):
        raise ValueError(f"compact must be False, True or '8bit', not {compact!r}")
    return bool(compact)


def can_quantize(param: Any) -> bool:
    """Whether a parameter's state is quantized under `compact="8bit"`.

    The groups must be the same in memory, in a checkpoint, and on any number of ranks. Short rows
    and small vectors are not worth quantizing.
    """
    if not sharding.local(param).is_contiguous():
        return False
    if param.dim() < 2:
        return param.numel() > _LONG_VECTOR and not sharding.is_sharded(param)
    by_rows = all(p.is_replicate() or p.is_shard(0) for p in getattr(param, "placements", ()))
    return by_rows and param.shape[1:].numel() >= _GROUP_SIZE


def scales_like(param: Tensor) -> Tensor:
    """An empty tensor with the shape, device and sharding of `param`'s scales."""
    rows = param.detach().flatten(1) if param.dim() > 2 else param.detach()
    return torch.empty_like(rows[..., ::_GROUP_SIZE], dtype=torch.uint8)


def is_quantized(value: MaybeQuantized) -> bool:
    return isinstance(value, dict) and value.keys() == {*KEYS}


def tensors_of(value: MaybeQuantized) -> list[Any]:
    """The codes and scales of a quantized tensor. Anything else comes back as a list of one."""
    return [value[key] for key in KEYS] if is_quantized(value) else [value]


def map_tensors(function: Callable[[Tensor], Tensor], value: MaybeQuantized) -> MaybeQuantized:
    """Applies `function` to a tensor, or to both the codes and the scales of a quantized one."""
    return {k: function(value[k]) for k in KEYS} if is_quantized(value) else function(value)


def shape_of(value: MaybeQuantized) -> Any:
    """The shape of the dequantized value, or None if `value` is malformed."""
    first, *scales = tensors_of(value)
    if not all(isinstance(tensor, Tensor) for tensor in (first, *scales)):
        return None
    if scales and not (first.dim() and scales[0].shape == scales_like(first).shape):
        return None
    return first.shape


def quantize(values: Tensor, out: MaybeQuantized, stream: str) -> None:
    """Writes this rank's shard, `values`, into `out`, rounding to nearest."""
    extension.encode_([values], *([sharding.local(out[key])] for key in KEYS), stream, "auto")


def dequantize(value: MaybeQuantized, stream: str) -> Tensor:
    """A quantized tensor as float32, by the 8-bit code of `stream`. A plain tensor is unchanged."""
    if not is_quantized(value):
        return value
    # torch.optim casts all state to its parameter's dtype, which holds every byte value exactly.
    parts = [[sharding.local(value[key]).to(torch.uint8).contiguous()] for key in KEYS]
    values = torch.empty_like(parts[0][0], dtype=torch.float32)
    extension.decode_([values], *parts, stream, "auto")
    return sharding.sharded_like(values, value["codes"])
