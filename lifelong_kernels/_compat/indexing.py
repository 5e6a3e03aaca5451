"""Checks on the host that an op's indices are in range, before the op runs.

On CUDA an index that is out of range ends the process. Arguments are known by their names in
aten's schemas. An integer tensor in an argument that is not known here stops the op too.
"""

from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor

from .autograd import dispatch_watcher

_INTEGERS = (torch.int32, torch.int64)
# Arguments whose integers are data, or sizes that torch checks on the host.
_DATA = {"self", "other", "input", "tensors", "tensor1", "tensor2", "mat2", "src", "source", "out"}
_DATA |= {"value", "values", "min", "max", "exponent", "boundaries", "sorted_sequence"}
_DATA |= {"elements", "test_elements", "lengths", "batch_sizes"}


def checked_indices() -> Any:
    """A context in which an op raises IndexError instead of running, unless it is surely safe."""
    return dispatch_watcher()(_check)


def _check(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    operation, names = _signature(op)
    named: dict[Any, Any] = dict(zip(names or count(), args, strict=False)) | kwargs
    if operation == "assert_async" and not named["self"]:
        raise IndexError(f"{op} would fail")
    if operation == "masked_scatter":
        filled = named["mask"].broadcast_to(named["self"].shape).sum()
        if filled > named["source"].numel():
            raise IndexError(f"{op} would read past its source")
    for name, value in named.items():
        if (operation and name in _DATA) or not _has_integers(value):
            continue
        for indices, low, high in _ranges(operation, name, named):
            if ((indices < low) | (indices >= high)).any():
                raise IndexError(f"{name!r} of {op} is out of range")


@cache
def _signature(op: Any) -> tuple[str, list[str]]:
    """An aten op's name and its arguments' names. Both are empty for any other op."""
    if getattr(op, "namespace", "") != "aten":
        return "", []
    return op.overloadpacket.__name__.strip("_"), [each.name for each in op._schema.arguments]


def _has_integers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_integers, value))
    return isinstance(value, Tensor) and value.dtype in _INTEGERS


def _ranges(operation: str, name: str, named: dict[str, Any]) -> Iterator[tuple[Tensor, int, int]]:
    """The index tensors in an argument, each with its lowest valid value and its highest plus 1."""
    value = named[name]
    if operation in ("index", "index_put", "index_put_impl", "unsafe_index"):
        lengths = iter(named["self"].shape)
        for index in value:
            is_mask = index is not None and index.dtype not in _INTEGERS
            covered = [next(lengths) for _ in range(index.dim() if is_mask else 1)]
            if index is not None and not is_mask:
                yield index, -covered[0], covered[0]
    elif operation and name == "index" and "dim" in named:  # such as gather and index_add
        yield value, 0, named["self"].shape[named["dim"]]
    elif operation.startswith("embedding") and name == "indices":
        yield value, 0, len(named["weight"])
    elif operation.startswith("nll_loss"):
        classes = named["self"].shape[min(1, named["self"].dim() - 1)]
        yield value[value != named["ignore_index"]], 0, classes
    elif operation.startswith("embedding_bag") or operation == "grouped_mm":  # sorted offsets
        end = len(named.get("indices", named.get("self", ()))) + 1
        yield from ((value, 0, end), (value.diff(), 0, end))
    elif operation == "repeat_interleave" and named.get("output_size") is None:
        yield value, 0, torch.iinfo(torch.int32).max
    else:
        raise IndexError(f"the range of {name!r} of {operation or 'an op'} is not known")
