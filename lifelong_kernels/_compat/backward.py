"""Detects DDP and loss scaling, which an optimizer that steps in backward must refuse.

torch shows neither to an optimizer until the backward pass is over. So methods of both classes are
wrapped to note that they were called. That changes nothing that torch computes.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakSet

from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from .compiler import uncompiled

ddp_wrappers: WeakSet[DistributedDataParallel] = WeakSet()
_wrapped: set[tuple[type, str]] = set()
_loss_is_scaled = False  # a plain flag, which torch.compile can set without a graph break


def _call_first(cls: type, name: str, note: Callable[[Any], None]) -> None:
    """Has the class's own method `name`, if it has one, begin with `note(self)`."""
    if (cls, name) in _wrapped or (method := vars(cls).get(name)) is None:
        return

    @wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        note(self)
        return method(self, *args, **kwargs)

    _wrapped.add((cls, name))
    setattr(cls, name, wrapper)


def _record_ddp(wrapper: DistributedDataParallel) -> None:
    ddp_wrappers.add(wrapper)


_call_first(DistributedDataParallel, "__init__", _record_ddp)


def watch_ddp_forward() -> None:
    """Also records a DDP wrapper that was made before this package was imported, when it runs."""
    _call_first(DistributedDataParallel, "_pre_forward", uncompiled(_record_ddp))


def watch_loss_scaling(cls: type[GradScaler] = GradScaler) -> None:
    """Wraps `GradScaler`, and those of its subclasses that exist by now."""
    # A subclass that is defined later may replace `scale`, yet needs the third method.
    for name in ("scale", "get_scale", "_lazy_init_scale_growth_tracker"):
        _call_first(cls, name, _note_scaling)
    _call_first(cls, "update", forget_loss_scaling)
    for subclass in cls.__subclasses__():
        watch_loss_scaling(subclass)


def loss_is_scaled() -> bool:
    """Whether an enabled scaler's factor has been used, and its `update` has not come since."""
    return _loss_is_scaled


def _note_scaling(scaler: GradScaler) -> None:
    global _loss_is_scaled
    if scaler.is_enabled():
        _loss_is_scaled = True


def forget_loss_scaling(scaler: GradScaler | None = None) -> None:
    global _loss_is_scaled
    if scaler is None or scaler.is_enabled():
        _loss_is_scaled = False
