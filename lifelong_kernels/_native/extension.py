"""Loads the compiled extension, and registers its ops' fake kernels and autograd behaviour."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

try:
    from .. import _C as _C  # torch must be loaded first
except ImportError as error:
    raise ImportError(
        "lifelong_kernels' compiled extension is missing or did not load. "
        "In a checkout, build it with: pip install -e ."
    ) from error

_library = torch.library.Library("lifelong_kernels", "FRAGMENT")


def _register(name: str, *, is_reduction: bool = False) -> Callable[..., Any]:
    def fake(first: list[Tensor], *others: Any) -> Tensor | None:
        # One meta tensor sends the whole call here, which would silently skip the real tensors.
        lists = [first, *(other if isinstance(other, list) else [other] for other in others)]
        tensors = [t for entries in lists for t in entries if isinstance(t, Tensor)]
        if len({t.is_meta for t in tensors if t.dtype != torch.bool}) > 1:
            raise RuntimeError(f"{name} got tensors on the meta device together with real ones")
        if not first:
            raise RuntimeError(f"{name} got an empty list")
        return first[0].new_empty((), dtype=torch.float64) if is_reduction else None

    torch.library.register_fake(f"lifelong_kernels::{name}", fake, lib=_library)
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # never differentiable
    return getattr(torch.ops.lifelong_kernels, name).default


_library.impl("_lend", torch.library.fallthrough_kernel, "Autograd")  # see csrc/table/python.cpp

apply_momentum_ = _register("apply_momentum_")
apply_adam_ = _register("apply_adam_")
add_penalty_grad_ = _register("add_penalty_grad_")
penalty_value = _register("penalty_value", is_reduction=True)
fold_ = _register("fold_", is_reduction=True)
encode_, decode_ = _register("encode_"), _register("decode_")
squared_norm = _register("squared_norm", is_reduction=True)
