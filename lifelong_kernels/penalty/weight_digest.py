"""Tells whether a weight has changed, without a copy of the weight."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from ..distributed import sharding

_CHUNK = 1 << 18  # elements that are hashed at a time, on a CPU
_GPU_CHUNK = 1 << 23
_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, with irregular bits


@torch.no_grad()
def weight_digest(param: Tensor, shape: torch.Size) -> int:
    """A hash of the values that the weight had before it grew from `shape`, and of their places.

    It is a sum over elements, so no device, dtype, memory order or sharding changes it. All ranks
    must call it.
    """
    if param.shape != shape:
        param = sharding.full_tensor(param)[tuple(map(slice, shape))]
    shard = sharding.local(param).detach()
    rows, columns = _indices(param, [0]) * shape[1:].numel(), _indices(param, range(1, len(shape)))
    height = max((_CHUNK if shard.is_cpu else _GPU_CHUNK) // max(shape[1:].numel(), 1), 1)
    total = torch.zeros((), dtype=torch.int64, device=shard.device)
    for values, indices in zip(shard.split(height), rows.split(height), strict=True):
        bits = values.flatten(1).to(torch.float64, copy=True).view(torch.int64)
        bits.add_(indices[:, None]).add_(columns)
        for shift in 32, 29:
            bits.bitwise_xor_(bits >> shift).mul_(_MULTIPLIER)
        total += bits.bitwise_right_shift_(36).sum()
    return int(sharding.ShardGroup.of(param).reduce(total))


def _indices(param: Tensor, dims: Sequence[int]) -> Tensor:
    if (indices := sharding.local_indices(param, dims)) is not None:
        return indices
    return torch.arange(prod(param.shape[d] for d in dims), device=sharding.local(param).device)
