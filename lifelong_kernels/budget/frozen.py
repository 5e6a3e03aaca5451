"""Watches a model's frozen weights, which a Budget does not copy, for a thaw or a change."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from weakref import WeakMethod, finalize

import torch
from torch import Tensor

from ..distributed import sharding

_CHUNK = 1 << 22  # words that are converted to int64 at a time
_WORDS = {1: torch.uint8, 2: torch.int16}  # by the size of an element; wider ones take int32


class FrozenWeights:
    """Calls `on_thaw(name, param)` at a watched parameter's gradient, before any step uses that."""

    def __init__(self, on_thaw: Callable[[str, Tensor], None]) -> None:
        self._on_thaw = WeakMethod(on_thaw)  # a hook must not keep a dropped Budget's copies alive
        self._hooks: dict[Tensor, Any] = {}
        self._checksums: dict[str, tuple[Any, ...]] = {}
        finalize(self, _remove_hooks, self._hooks)

    def watch(self, params: Mapping[str, Tensor]) -> None:
        """From now on, watches these parameters and no others."""
        for param in self._hooks.keys() - {*params.values()}:
            self._hooks.pop(param).remove()
        for name, param in params.items():
            can_thaw = param.is_floating_point() or param.is_complex()
            if can_thaw and param not in self._hooks and not param.is_inference():
                self._hooks[param] = _add_hook(param, partial(_call, self._on_thaw, name))

    def record(self, params: Mapping[str, Tensor]) -> None:
        """Takes a checksum of each parameter that has none yet."""
        for name in params.keys() - self._checksums:
            self._checksums[name] = _checksum(params[name])

    def changed(self, params: Mapping[str, Tensor]) -> Iterator[str]:
        """The names of the recorded parameters that have changed on this rank."""
        for name, param in params.items():
            if name in self._checksums and self._checksums[name] != _checksum(param):
                yield name


def _add_hook(param: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """torch hooks only tensors that require a gradient, but keeps the hook while they do not."""
    required = param.requires_grad
    param.requires_grad_(True)
    try:
        if sharding.is_sharded(param):  # FSDP2 calls no other kind of hook
            return param.register_post_accumulate_grad_hook(hook)
        return param.register_hook(lambda _: hook(param))  # before any hook that steps
    finally:
        param.requires_grad_(required)


def _call(method: WeakMethod[Any], name: str, param: Tensor) -> None:
    if (alive := method()) is not None:
        alive(name, param)


def _remove_hooks(hooks: dict[Tensor, Any]) -> None:
    for hook in hooks.values():
        hook.remove()


def _checksum(param: Tensor) -> tuple[Any, ...]:
    """The dtype, and a sum of the bits that is the same on any device and in any layout."""
    values = sharding.local(param).detach()
    if type(values) is not Tensor or values.layout != torch.strided or not values.numel():
        return (values.dtype,)  # such as a quantized weight, whose values lie elsewhere
    words = values.contiguous().view(-1).view(_WORDS.get(values.itemsize, torch.int32))
    return values.dtype, int(sum(chunk.sum() for chunk in words.split(_CHUNK)))
