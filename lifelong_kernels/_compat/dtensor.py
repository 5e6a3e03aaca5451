"""DTensor, without importing torch.distributed.tensor, which is slow to import."""

from typing import Any

from torch import Tensor


def local_tensor(tensor: Any) -> Tensor:
    """A DTensor's part, or any other tensor itself. `to_local` is public, but far slower."""
    return getattr(tensor, "_local_tensor", tensor)
