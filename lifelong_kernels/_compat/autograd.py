"""What the estimators need of torch's insides. Nothing private is looked up on import.

The nodes' `_saved_*` values, which torch documents, and the modules' own dictionaries are the only
such names elsewhere in this package.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

Node = Any  # torch.autograd.graph.Node, whose saved values have no static types
Shape = tuple[int, ...]


def shape_of(node: Node, result: int = 0) -> Shape:
    return tuple(node._input_metadata[result].shape)


def results_of(node: Node) -> int:
    return len(node._input_metadata)


def dtype_of(node: Node) -> torch.dtype:
    return node._input_metadata[0].dtype


def is_builtin(kind: type) -> bool:
    """Whether nodes of this kind are torch's own, as opposed to a custom function's."""
    return getattr(torch._C._functions, kind.__name__, None) is kind


def function_of(kind: type) -> type:
    """The `autograd.Function` that makes nodes of this kind."""
    return getattr(kind, "_forward_cls", kind)


def in_place_operation(copy_slices: Node) -> Node:
    """The node of the operation that was applied to a view, or None if torch does not tell."""
    return getattr(copy_slices, "_wrapped_node", None)


def clock() -> int:
    """The number of the next node to be made. A backward pass runs the latest first."""
    return torch.autograd._get_sequence_nr()


def made_at(node: Node) -> int:
    return node._sequence_nr()


def version(tensor: Tensor) -> int:
    """It grows with each write in place."""
    return 0 if tensor.is_inference() else tensor._version


def hooks_so_far() -> int:
    """The id of the next hook. One on a tensor shows nowhere in the graph, but it takes an id."""
    return RemovableHandle.next_id


def gradient_hooks(leaf: Tensor) -> Iterator[dict[int, Any]]:
    return filter(None, (leaf._backward_hooks, leaf._post_accumulate_grad_hooks))


def _slots(node: Node, name: str) -> tuple[Any, ...]:
    slots = getattr(node, f"_raw_saved_{name}")
    return slots if isinstance(slots, tuple) else (slots,)


@cache
def _saved_tensors(kind: type) -> list[str]:
    return [
        name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_")
    ]


def is_packed(node: Node) -> bool:
    """Whether it gets its saved tensors through hooks, as under activation checkpointing."""
    names = _saved_tensors(node.__class__)
    return any(slot.unpack_hook is not None for name in names for slot in _slots(node, name))


class _Unspent(dict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        if value is not None:
            super().__setitem__(key, value)


def saved(node: Node, name: str) -> Any:
    """A node's saved tensor, read just before the node runs.

    Checkpointing hands out each recomputed tensor once, and then sets its handle to None. That is
    held off here, so that the node finds it too, with no second recomputation.
    """
    packed = (slot.data for slot in _slots(node, name) if slot.unpack_hook is not None)
    holders = [holder for holder in packed if hasattr(holder, "handles")]
    for holder in holders:
        holder.handles = _Unspent(holder.handles)
    try:
        return getattr(node, f"_saved_{name}")
    finally:
        for holder in holders:
            holder.handles = dict(holder.handles)


def owns_its_memory(tensor: Tensor) -> bool:
    """Whether no other tensor, in the graph or in anyone's hands, shares it."""

    def users(of: Tensor) -> int:
        return torch._C._storage_Use_Count(of.untyped_storage()._cdata)

    return type(tensor) is Tensor and users(tensor) == users(torch.empty(1))


@cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments if hasattr(op, "_schema") else ())
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


@cache
def _write_watcher() -> type:
    from torch.utils._python_dispatch import TorchDispatchMode

    class WriteWatcher(TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, before_write: Callable[[Tensor], None]) -> None:
            super().__init__()
            self.before_write = before_write

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or the first op imports it, which takes seconds

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            for index, name in _written_arguments(op):
                written = args[index] if index < len(args) else kwargs.get(name)
                for tensor in written if isinstance(written, list | tuple) else [written]:
                    if isinstance(tensor, Tensor):
                        self.before_write(tensor)
            return op(*args, **kwargs)

    return WriteWatcher


def watching_writes(before_write: Callable[[Tensor], None]) -> AbstractContextManager[Any]:
    """Shows each tensor that an op is about to write to, even through `.data`."""
    return _write_watcher()(before_write)


def fsdp_precision(module: Any) -> Any:
    """Its `MixedPrecisionPolicy`."""
    return module._get_fsdp_state()._mp_policy


def remove_fsdp_hooks(module: nn.Module) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if str(getattr(hook, "func", hook).__module__).startswith("torch.distributed.fsdp"):
                del hooks[key]
