"""Detects DDP and loss scaling, which an optimizer that steps in backward must refuse.

torch shows neither to an optimizer until the backward pass is over. So DDP wrappers are recorded
as they are made, and `GradScaler.scale` is wrapped to mark the backward pass of a scaled loss.
Neither changes what torch computes.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .compiler import uncompiled

ddp_wrappers: WeakSet[DistributedDataParallel] = WeakSet()
# A callback for each running backward pass of a scaled loss. Autograd holds the only reference to
# the callback, so the entry disappears when the pass ends, even by an exception.
scaled_passes: WeakSet[Callable[[], None]] = WeakSet()


def _record_ddp(module: nn.Module, *_: Any) -> None:
    if isinstance(module, DistributedDataParallel):
        ddp_wrappers.add(module)


register_module_module_registration_hook(_record_ddp)


@cache
def watch_ddp_forward() -> None:
    """Also records a DDP wrapper that was made before this package was imported, when it runs."""
    pre_forward, record = DistributedDataParallel._pre_forward, uncompiled(_record_ddp)

    @wraps(pre_forward)
    def wrapper(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        record(self)
        return pre_forward(self, *args, **kwargs)

    DistributedDataParallel._pre_forward = wrapper  # type: ignore[method-assign]


def _mark_scaled_pass(_grad: Tensor) -> None:
    def callback() -> None:
        """Only its lifetime matters."""

    scaled_passes.add(callback)
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@cache
def watch_loss_scaling() -> None:
    """From now on, `scaled_passes` is not empty during the backward pass of a scaled loss."""
    scale = torch.amp.GradScaler.scale

    def marked(scaled: Any) -> Any:
        if not isinstance(scaled, Tensor):
            each = map(marked, scaled)
            return type(scaled)(each) if isinstance(scaled, list | tuple) else each
        if scaled.requires_grad:
            scaled.register_hook(_mark_scaled_pass)
        return scaled

    @wraps(scale)
    def wrapper(self: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        return marked(scaled) if self.is_enabled() and not torch.compiler.is_compiling() else scaled

    torch.amp.GradScaler.scale = wrapper  # type: ignore[method-assign]
