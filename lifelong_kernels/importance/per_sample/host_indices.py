"""The index tensors that a graph has saved, on the host, where the trace reads them.

A model with routed experts has several in each layer. So they are downloaded together, and the host
waits once for each device. Activation checkpointing saves none, so each is then downloaded alone.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..._compat import autograd
from ..._compat.autograd import Node

_KEY = "lifelong_kernels.host_indices"  # in a node's metadata, so a copy is freed with its graph
_SAVED_AS = {
    "IndexBackward0": "indices",
    **{f"Index{op}Backward0": "index" for op in ("Select", "Add", "Copy")},
    "GroupedMmBackward0": "offs",
}


def download_indices(nodes: Iterable[Node]) -> None:
    """Prepares `saved_indices` for these nodes."""
    by_device: dict[torch.device, list[tuple[list[Any], int]]] = defaultdict(list)
    for node in nodes:
        if _saved_name(node.__class__) and not autograd.has_saved_tensor_hooks(node):
            indices = node.metadata[_KEY] = _read(node)
            for place, index in enumerate(indices):
                if index is not None and not index.is_cpu:
                    by_device[index.device].append((indices, place))
    for slots in by_device.values():
        originals = [indices[place] for indices, place in slots]
        joined = torch.cat([each.reshape(-1).contiguous().view(torch.uint8) for each in originals])
        pieces = joined.cpu().split([each.nbytes for each in originals])
        for (indices, place), piece, like in zip(slots, pieces, originals, strict=True):
            indices[place] = piece.clone().view(like.dtype).view(like.shape)  # a clone is aligned


def saved_indices(node: Node) -> list[Any]:
    """The node's index tensors on the CPU. `Index` has None for a dimension that it takes whole."""
    indices = node.metadata.get(_KEY) or _read(node)
    return [index if index is None else index.cpu() for index in indices]


def _read(node: Node) -> list[Any]:
    saved = autograd.saved(node, _saved_name(node.__class__))
    return [saved] if isinstance(saved, Tensor | None) else [*saved]


@cache
def _saved_name(kind: type) -> str:
    """The name under which such nodes save their indices, or "" if the trace reads none."""
    return _SAVED_AS.get(kind.__name__, "") if autograd.is_builtin(kind) else ""
