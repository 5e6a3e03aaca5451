"""The private parts of autograd and of torch's dispatcher. None is looked up on import.

A *node* is an operation in the autograd graph. Other packages may read a node's `_saved_*`
attributes directly, because torch documents those.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

Node = Any  # torch.autograd.graph.Node, whose saved values have no static types
Shape = tuple[int, ...]


def result_shape(node: Node, result_nr: int = 0) -> Shape:
    """The shape of a tensor that the node's operation returned in the forward pass."""
    return tuple(node._input_metadata[result_nr].shape)


def result_count(node: Node) -> int:
    return len(node._input_metadata)


def result_dtype(node: Node) -> torch.dtype:
    return node._input_metadata[0].dtype


def is_builtin(node_type: type) -> bool:
    """Whether such nodes are torch's, as opposed to those of a custom `autograd.Function`."""
    return getattr(torch._C._functions, node_type.__name__, None) is node_type


def function_of(node_type: type) -> type:
    """The `autograd.Function` that makes such nodes."""
    return getattr(node_type, "_forward_cls", node_type)


def in_place_operation(copy_slices: Node) -> Node:
    """The node of the operation that wrote to a view, or None if torch does not tell."""
    return getattr(copy_slices, "_wrapped_node", None)


def sequence_nr(node: Node = None) -> int:
    """A node's place in the order of creation, or by default the next node's.

    A backward pass runs the node with the highest number first.
    """
    return torch.autograd._get_sequence_nr() if node is None else node._sequence_nr()


def version(tensor: Tensor) -> int:
    """A counter that grows with each in-place write to the tensor."""
    return 0 if tensor.is_inference() else tensor._version


def _hooked_slots(node: Node, name: str) -> list[Any]:
    """The slots of a saved tensor, or of a saved list of tensors, that have an unpack hook."""
    slots = getattr(node, f"_raw_saved_{name}")
    return [s for s in (slots if isinstance(slots, tuple) else [slots]) if s.unpack_hook]


@cache
def _saved_names(node_type: type) -> list[str]:
    return [n.removeprefix("_raw_saved_") for n in dir(node_type) if n.startswith("_raw_saved_")]


def has_saved_tensor_hooks(node: Node) -> bool:
    """Whether the node gets its saved tensors through hooks, as under activation checkpointing."""
    return any(_hooked_slots(node, name) for name in _saved_names(node.__class__))


class _IgnoringNone(dict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        if value is not None:
            super().__setitem__(key, value)


def saved(node: Node, name: str) -> Any:
    """`node._saved_<name>`, for use in the backward pass just before the node runs.

    Activation checkpointing hands out each recomputed tensor once, and then sets its handle to
    None. We keep the handle, so that the node still finds the tensor with no second recomputation.
    """
    holders = [slot.data for slot in _hooked_slots(node, name) if hasattr(slot.data, "handles")]
    for holder in holders:
        holder.handles = _IgnoringNone(holder.handles)
    try:
        return getattr(node, f"_saved_{name}")
    finally:
        for holder in holders:
            holder.handles = dict(holder.handles)


def owns_its_memory(tensor: Tensor) -> bool:
    """Whether no other tensor shares the storage, not even one that the graph has saved."""

    def users(of: Tensor) -> int:
        return torch._C._storage_Use_Count(of.untyped_storage()._cdata)

    return type(tensor) is Tensor and users(tensor) == users(torch.empty(1, device="cpu"))


@cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments if hasattr(op, "_schema") else ())
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


def write_watcher(before_write: Callable[[Tensor], None]) -> Any:
    """A context that passes on each tensor that an op is about to write to, even by `.data`."""

    def before_op(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        for index, name in _written_arguments(op):
            written = args[index] if index < len(args) else kwargs.get(name)
            for tensor in written if isinstance(written, list | tuple) else [written]:
                if isinstance(tensor, Tensor):
                    before_write(tensor)

    return dispatch_watcher()(before_op)


@cache
def dispatch_watcher() -> type:
    """A context manager class. It takes a function to call as `(op, args, kwargs)` first.

    That function may replace items of `args` and `kwargs`.
    """
    from torch.utils._python_dispatch import TorchDispatchMode

    class DispatchWatcher(TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, before_op: Callable[..., None]) -> None:
            super().__init__()
            self.before_op = before_op

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or the first op imports Dynamo, which takes seconds

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.before_op(op, args := [*args], kwargs := kwargs or {})
            return op(*args, **kwargs)

    return DispatchWatcher
