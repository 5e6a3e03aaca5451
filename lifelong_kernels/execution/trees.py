"""The tensors inside a batch, whatever holds them."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

_DEEPEST = 6  # a batch may refer to itself


def _is_tensor(item: Any) -> bool:
    return isinstance(item, Tensor)


def mapped(
    change: Callable[[Any], Any],
    tree: Any,
    is_leaf: Callable[[Any], bool] = _is_tensor,
    depth: int = _DEEPEST,
) -> Any:
    """`tree` with its leaves changed. Only the containers around a changed leaf are copied."""
    if is_leaf(tree):
        return change(tree)
    before = _children(tree) if depth else {}
    after = {key: mapped(change, child, is_leaf, depth - 1) for key, child in before.items()}
    return tree if all(after[key] is before[key] for key in before) else _rebuilt(tree, after)


def leaves(tree: Any, is_leaf: Callable[[Any], bool] = _is_tensor) -> list[Any]:
    """In the order in which `mapped` meets them."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    mapped(note, tree, is_leaf)
    return found


def plain(tree: Any) -> Any:
    """In the lists, dictionaries and tensors that `torch.load` trusts."""
    if isinstance(tree, list | tuple):
        return [*map(plain, tree)]
    if isinstance(tree, np.ndarray | np.generic):
        return torch.tensor(tree) if tree.ndim and tree.dtype.kind in "biuf" else tree.tolist()
    return {key: plain(child) for key, child in _children(tree).items()} or tree


def containers(tree: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    """The lists and dictionaries in it, with those that hold an object's attributes."""
    if isinstance(tree, list | tuple):
        yield tree
    elif _is_open(tree):
        yield (tree := tree if isinstance(tree, dict) else getattr(tree, "__dict__", {}))
    for child in _children(tree).values() if depth else ():
        yield from containers(child, depth - 1)


def _is_open(item: Any) -> bool:
    """Whether its attributes are data of this batch."""
    closed = (Tensor, int, float, str, ModuleType, Dataset, DataLoader)
    return not (isinstance(item, closed) or callable(item))


def _children(tree: Any) -> dict[Any, Any]:
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if not _is_open(tree):
        return {}
    if isinstance(tree, Mapping):
        return dict(tree)
    slots = [name for name in getattr(tree, "__slots__", ()) if hasattr(tree, name)]
    return {**getattr(tree, "__dict__", {}), **{name: getattr(tree, name) for name in slots}}


def _rebuilt(tree: Any, children: dict[Any, Any]) -> Any:
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(children.values())
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return children
    twin = copy.copy(tree)
    for key, child in children.items():
        if isinstance(twin, MutableMapping):
            twin[key] = child
        else:
            object.__setattr__(twin, key, child)  # which a frozen dataclass allows
    return twin
