"""Keeps torch.distributed.checkpoint (DCP) from writing into tensors that are in use.

DCP loads in place: it asks for a state dict, overwrites its tensors, and only then calls
`load_state_dict`. By that time a penalty that refuses the checkpoint would have lost its terms.
Copying the terms in `state_dict` would double their memory at every save, and nothing tells a save
from a load. So `state_dict` returns aliases, and an alias gets memory of its own just before DCP
writes to it. DCP has no hook for that moment, so its default planner's `lookup_tensor` is wrapped.

DCP also demands every tensor that the loading side has. That side cannot know which parameters
had a diagonal term, so the planner's `create_local_plan` is wrapped to make those terms optional.
"""

import sys
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from threading import Lock
from traceback import walk_stack
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .dtensor import local_tensor

# For each alias, the tensor whose memory it shares, or None once DCP has loaded into the alias.
_originals = WeakIdKeyDictionary()
# For each tensor that a checkpoint may lack, whether a load has found that it does.
_is_absent = WeakIdKeyDictionary()


def guard() -> Callable[[Any], Any]:
    """Returns a function that makes aliases of tensors, which DCP's loads cannot write through.

    Apply it to each live tensor, or dict of them, that goes into a state dict.
    """
    if "torch.distributed.checkpoint" not in sys.modules:  # importing it would take a second
        return lambda value: value
    # With full_state_dict=True, DCP's `set_state_dict` copies in place without a planner.
    if _options_of_running_load():
        return partial(_map_tensors, Tensor.clone)
    _wrap_planner()
    return partial(_map_tensors, _alias)


def optional(value: Any) -> Any:
    """Marks a tensor, or a dict of them, as one that a checkpoint may lack. Returns the value."""
    _map_tensors(lambda tensor: _is_absent.setdefault(tensor, False), value)
    return value


def unguard(values: Iterable[Any]) -> Callable[[Any], Any]:
    """Returns the function that undoes `guard` for these values of one state dict.

    The function maps an alias that was not loaded to its original. If other aliases were loaded,
    the checkpoint lacked this one (`allow_partial_load=True`), and the function gives None.
    """
    if not _originals:
        return lambda value: value
    loaded: list[bool] = []
    for value in values:
        _map_tensors(lambda tensor: loaded.append(_originals.get(tensor, tensor) is None), value)
    any_loaded = any(loaded)

    def original_of(tensor: Tensor) -> Tensor | None:
        if _is_absent.get(tensor):
            return None
        if (original := _originals.get(tensor)) is None:
            return tensor
        return None if any_loaded and local_tensor(tensor).numel() else original

    return partial(_map_tensors, original_of)


def is_broadcasting() -> bool:
    """Whether `set_state_dict` is running with `broadcast_from_rank0=True`."""
    return bool(getattr(_options_of_running_load(), "broadcast_from_rank0", False))


def _options_of_running_load() -> Any:
    """None unless DCP's `set_state_dict` is among the callers."""
    frames = (frame for frame, _ in walk_stack(None))
    loads = (frame for frame in frames if frame.f_code.co_name == "_load_optim_state_dict")
    return next((frame.f_locals["info"] for frame in loads), None)


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, Tensor) else value


def _alias(tensor: Tensor) -> Tensor:
    alias = tensor.detach()
    _originals[alias] = tensor
    return alias


@cache
def _wrap_planner() -> None:
    from torch.distributed.checkpoint import DefaultLoadPlanner

    lookup_tensor, lock = DefaultLoadPlanner.lookup_tensor, Lock()  # a reader may use threads

    @wraps(lookup_tensor)
    def wrapper(self: DefaultLoadPlanner, index: Any) -> Tensor:
        target = self.state_dict.get(index.fqn)
        with lock:
            if isinstance(target, Tensor) and _originals.get(target) is not None:
                local_tensor(target).data = local_tensor(target).clone()
                _originals[target] = None
        return lookup_tensor(self, index)

    DefaultLoadPlanner.lookup_tensor = wrapper  # type: ignore[method-assign]
    create_local_plan = DefaultLoadPlanner.create_local_plan

    @wraps(create_local_plan)
    def without_optional(self: Any) -> Any:
        saved = self.metadata.state_dict_metadata
        for key, value in [*self.state_dict.items()]:
            if isinstance(value, Tensor) and value in _is_absent and key not in saved:
                _is_absent[value] = True
                del self.state_dict[key]
        return create_local_plan(self)

    DefaultLoadPlanner.create_local_plan = without_optional  # type: ignore[method-assign]
