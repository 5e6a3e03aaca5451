"""The tensors inside a batch, whatever holds them."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

_DEEPEST = 6  # a batch may refer to its data set, or to itself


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


def _children(tree: Any) -> dict[Any, Any]:
    if isinstance(tree, Mapping):
        return dict(tree)
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if isinstance(tree, Tensor) or callable(tree) or isinstance(tree, type(copy)):
        return {}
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
