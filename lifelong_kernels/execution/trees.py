"""Finds and replaces the tensors in a batch, through lists, mappings and objects' attributes."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

_MAX_DEPTH = 6  # levels that are searched, as a batch may refer to itself


def _is_tensor(item: Any) -> bool:
    return isinstance(item, Tensor)


def mapped(
    change: Callable[[Any], Any],
    tree: Any,
    is_leaf: Callable[[Any], bool] = _is_tensor,
    depth: int = _MAX_DEPTH,
) -> Any:
    """`tree` with its leaves changed. Only the containers around a changed leaf are copied."""
    if is_leaf(tree):
        return change(tree)
    before = _children(tree) if depth else {}
    after = {key: mapped(change, child, is_leaf, depth - 1) for key, child in before.items()}
    return tree if all(after[key] is before[key] for key in before) else _with_children(tree, after)


def leaves(tree: Any, is_leaf: Callable[[Any], bool] = _is_tensor) -> list[Any]:
    """The tensors in `tree`, or whatever `is_leaf` picks, in the order of `mapped`."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    mapped(note, tree, is_leaf)
    return found


def leaves_by_path(tree: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Tensor]:
    """`leaves`, each under the keys, indices and attribute names that lead to it."""
    if _is_tensor(tree):
        return {path: tree}
    found: dict[tuple[Any, ...], Tensor] = {}
    for key, child in _children(tree).items() if len(path) < _MAX_DEPTH else ():
        found |= leaves_by_path(child, (*path, key))
    return found


def plain(tree: Any) -> Any:
    """`tree` as lists, dictionaries and tensors, which `torch.load(weights_only=True)` takes."""
    if isinstance(tree, list | tuple):
        return [*map(plain, tree)]
    if isinstance(tree, np.ndarray | np.generic):
        is_numeric = tree.ndim and tree.dtype.kind in "biuf"
        return torch.tensor(tree, device="cpu") if is_numeric else tree.tolist()
    return {key: plain(child) for key, child in _children(tree).items()} or tree


def containers(tree: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """The lists and dictionaries in `tree`, including each object's `__dict__`."""
    if isinstance(tree, list | tuple):
        yield tree
    elif _holds_data(tree):
        yield (tree := tree if isinstance(tree, dict) else getattr(tree, "__dict__", {}))
    for child in _children(tree).values() if depth else ():
        yield from containers(child, depth - 1)


def _holds_data(item: Any) -> bool:
    """Whether the item's attributes are part of the batch, unlike a data set's or a function's."""
    others = (Tensor, int, float, str, ModuleType, Dataset, DataLoader)
    return not (isinstance(item, others) or callable(item))


def _children(tree: Any) -> dict[Any, Any]:
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if not _holds_data(tree):
        return {}
    if isinstance(tree, Mapping):
        return dict(tree)
    slots = [name for name in getattr(tree, "__slots__", ()) if hasattr(tree, name)]
    return {**getattr(tree, "__dict__", {}), **{name: getattr(tree, name) for name in slots}}


def _with_children(tree: Any, children: dict[Any, Any]) -> Any:
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(children.values())
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return children
    rebuilt = copy.copy(tree)
    for key, child in children.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)  # works on a frozen dataclass too
    return rebuilt
