"""DTensor, without importing torch.distributed.tensor, which is slow to import."""

from typing import Any

import torch
from torch import Tensor


def local_tensor(tensor: Any) -> Tensor:
    """A DTensor's local shard, or any other tensor itself. The public `to_local` is slow."""
    return getattr(tensor, "_local_tensor", tensor)


def is_sharded(tensor: Tensor) -> bool:
    return local_tensor(tensor) is not tensor


def compute_device(param: Any) -> torch.device:
    """The device on which a parameter is used. FSDP2 may offload its shards to another."""
    return torch.device(param.device_mesh.device_type) if is_sharded(param) else param.device
