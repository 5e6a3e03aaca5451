"""DTensor, without importing torch.distributed.tensor, which is slow to import."""

from typing import Any

from torch import Tensor


def local_tensor(tensor: Any) -> Tensor:
    """A DTensor's local shard, or any other tensor itself. The public `to_local` is slow."""
    return getattr(tensor, "_local_tensor", tensor)
