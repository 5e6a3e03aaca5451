"""8-bit state: a dict of "codes", shaped as its parameter is, and "scales", one for each group.

csrc/storage.h has the codes, and only the kernels read and write them.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from ..distributed import sharding
from . import extension

Compact = bool | Literal["8bit"]
MaybeQuantized = Any  # a tensor, or such a dict
KEYS = ("codes", "scales")
_GROUP = extension._C.group_size
_LONG_VECTOR = 1 << 18  # elements: more than any bias or norm has


def check_compact(compact: Any) -> Compact:
    if compact == "8bit":
        return "8bit"
    if isinstance(compact, str):
        raise ValueError(f"compact must be False, True or '8bit', not {compact!r}")
    return bool(compact)


def can_quantize(param: Any) -> bool:
    """Whether its groups are the same in memory, in a checkpoint, and on any number of ranks."""
    if not sharding.local(param).is_contiguous():
        return False
    if param.dim() < 2:
        return param.numel() > _LONG_VECTOR and not sharding.is_sharded(param)
    by_rows = all(p.is_replicate() or p.is_shard(0) for p in getattr(param, "placements", ()))
    return by_rows and param.shape[1:].numel() >= _GROUP


def scales_like(param: Tensor) -> Tensor:
    """An empty tensor with the shape, device and sharding of `param`'s scales."""
    rows = param.detach().flatten(1) if param.dim() > 2 else param.detach()
    return torch.empty_like(rows[..., ::_GROUP], dtype=torch.uint8)


def is_quantized(value: MaybeQuantized) -> bool:
    return isinstance(value, dict) and value.keys() == {*KEYS}


def tensors_of(value: MaybeQuantized) -> list[Any]:
    return [value[part] for part in KEYS] if is_quantized(value) else [value]


def map_tensors(function: Callable[[Tensor], Tensor], value: MaybeQuantized) -> MaybeQuantized:
    return (
        {part: function(value[part]) for part in KEYS} if is_quantized(value) else function(value)
    )


def shape_of(value: MaybeQuantized) -> Any:
    """That of the numbers that it stands for, or None if it is malformed."""
    first, *scales = tensors_of(value)
    if not all(isinstance(tensor, Tensor) for tensor in (first, *scales)):
        return None
    if scales and not (first.dim() and scales[0].shape == scales_like(first).shape):
        return None
    return first.shape


def quantize(values: Tensor, coded: MaybeQuantized, stream: str) -> None:
    """Rounds this rank's part to nearest."""
    extension.encode_([values], *([sharding.local(coded[part])] for part in KEYS), stream, "auto")


def dequantize(value: MaybeQuantized, stream: str) -> Tensor:
    """Codes as float32, given the stream that they belong to. A tensor is returned as it is."""
    if not is_quantized(value):
        return value
    # torch.optim casts all state to its parameter's dtype, which holds any byte exactly.
    parts = [[sharding.local(value[part]).to(torch.uint8).contiguous()] for part in KEYS]
    values = torch.empty_like(parts[0][0], dtype=torch.float32)
    extension.decode_([values], *parts, stream, "auto")
    return sharding.sharded_like(values, value["codes"])
