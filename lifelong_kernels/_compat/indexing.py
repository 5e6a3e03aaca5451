"""Keeps an index that is out of range from reaching a kernel, as on CUDA that ends the process.

Reading each check's result would make the host wait for an accelerator at every op. So there a bad
argument is replaced by zeros, and the error is raised at the end. Arguments are known by their
names in aten's schemas.
"""

from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def checked_indices(strict: bool = True) -> Iterator[None]:
    """A block that raises IndexError if an op in it is given an index that is out of range.

    If `strict`, so does an integer tensor in an argument that is not known here.
    """
    checks = _Checks(strict)
    with dispatch_watcher()(checks.before_op):
        yield
    for device, valid in checks.valid.items():
        if not valid:
            raise IndexError(f"an index on {device} was out of range")


class _Checks:
    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self.valid: dict[torch.device, Tensor] = {}  # whether all checks there have passed

    def before_op(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        operation, names = _signature(op)
        named: dict[Any, Any] = dict(zip(names or count(), args, strict=False)) | kwargs
        for place, (name, value) in enumerate(named.items()):
            if (conditions := _conditions(operation, name, named)) is None and self._strict:
                raise IndexError(f"the range of {name!r} of {operation or 'an op'} is not known")
            for holds in conditions or ():
                if holds.is_cpu and not holds:
                    raise IndexError(f"{name!r} of {op} is out of range")
                if not holds.is_cpu:
                    self.valid[holds.device] = holds & self.valid.get(holds.device, True)
                    value = holds | True if operation == "assert_async" else _zeroed(value, holds)
            if name in kwargs:
                kwargs[name] = value
            else:
                args[place] = value


def _zeroed(value: Any, unless: Tensor) -> Any:
    if isinstance(value, list | tuple):  # a mask among indices keeps its number of rows
        return [_zeroed(each, unless) if _has_integers(each) else each for each in value]
    return value * unless if value.device == unless.device else value


def _conditions(operation: str, name: str, named: dict[str, Any]) -> list[Tensor] | None:
    """0-dim tensors that are all true if the argument is safe. None if that is not known."""
    value = named[name]
    if (operation, name) == ("assert_async", "self"):
        return [value.bool().reshape(())]
    if (operation, name) == ("masked_scatter", "mask"):
        return [value.broadcast_to(named["self"].shape).sum() <= named["source"].numel()]
    if (operation and name in _DATA) or not _has_integers(value):
        return []
    if not (ranges := [*_ranges(operation, name, named)]):
        return None
    if any(high < 1 and indices.numel() for indices, _, high in ranges):  # even 0 would be out
        raise IndexError(f"{name!r} of {operation} points into an empty tensor")
    return [((indices >= low) & (indices < high)).all() for indices, low, high in ranges]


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
    """The index tensors in an argument, each with its lowest valid value and its highest plus 1.

    There are none if the argument is not known.
    """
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
    elif operation in ("take", "put"):
        yield value, -named["self"].numel(), named["self"].numel()
    elif operation.startswith("embedding") and name == "indices":
        yield value, 0, len(named["weight" if "weight" in named else "self"])
    elif operation.startswith("nll_loss"):
        classes = named["self"].shape[min(1, named["self"].dim() - 1)]
        yield value.masked_fill(value == named["ignore_index"], 0), 0, classes
    elif operation.startswith("embedding_bag") or operation == "grouped_mm":  # sorted offsets
        end = len(named.get("indices", named.get("self", ()))) + 1
        yield from ((value, 0, end), (value.diff(), 0, end))
    elif operation == "repeat_interleave" and named.get("output_size") is None:
        yield value, 0, torch.iinfo(torch.int32).max
