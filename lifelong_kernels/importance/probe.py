"""Finds out which sample each row of a layer belongs to, and never assumes it.

Dimension 0 is not always the sample: tokens are flattened, time comes first, experts see routed
rows, and samples may even mix. So two backward passes are compared. In the second each sample's
cotangent is scaled by a power of two, which is exact, and a row that belongs to one sample alone
is scaled by just that.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .graph import Node, Use, shape_of
from .layers import BySample

_ROUTING = (
    "Index",
    "Gather",
    "Scatter",
    "Take",
    "Sort",
    "Topk",
    "MaskedSelect",
    "RepeatInterleave",
)


def listen(
    output: Tensor, cotangent: Tensor, listeners: dict[Node, Callable[[Any], None]], keep: bool
) -> None:
    """A backward pass that shows each node's gradient to its listener, and skips the weights'."""
    handles = [node.register_prehook(listener) for node, listener in listeners.items()]
    try:
        with torch.autocast(output.device.type, enabled=False):
            edges = [GradientEdge(node, 0) for node in listeners]
            torch.autograd.backward(output, cotangent, retain_graph=keep, inputs=edges)
    finally:
        for handle in handles:
            handle.remove()


def structure(graph: Iterable[Node], uses: Sequence[Use], samples: int) -> Any:
    """Batches of equal structure have the same answers. None if the data itself may route rows."""
    kinds = [type(node).__name__ for node in graph]
    if any(word in kind for kind in set(kinds) for word in _ROUTING):
        return None
    units = [tuple((size == 1, size == samples) for size in shape_of(node)) for node in graph]
    rows = [(use.rows == samples, use.rows % samples == 0) for use in uses]
    return samples, *kinds, *units, *rows


def _sample_major(samples: int, rows: Tensor) -> Tensor:
    return rows.unflatten(0, (samples, -1))


def _sample_minor(samples: int, rows: Tensor) -> Tensor:
    return rows.unflatten(0, (-1, samples)).transpose(0, 1)


def orders(output: Tensor, uses: Sequence[Use], always: bool) -> tuple[list[BySample | None], bool]:
    """How each use's rows go by sample, or None; and whether that holds for like batches."""
    samples = len(output)
    candidates = [partial(_sample_major, samples), partial(_sample_minor, samples)]
    if samples == 1 and not always:
        return [candidates[0]] * len(uses), True
    generator = torch.Generator(output.device).manual_seed(0)
    cotangent = torch.empty_like(output).uniform_(-1, 1, generator=generator)
    hops = torch.randint(1, 7, (samples,), generator=generator, device=output.device)
    scales = 2.0 ** (hops.cumsum(0) % 7 - 4)  # neighbours always differ
    plain = _row_sizes(output, cotangent, uses)
    scaled = _row_sizes(output, cotangent.mul_(scales.view(-1, *[1] * (output.dim() - 1))), uses)

    found: list[BySample | None] = []
    certain = True
    for use in uses:
        fits = []
        if use.rows % samples == 0 and (use.node, use.rows) in plain:
            (before, slack), (after, _) = plain[use.node, use.rows], scaled[use.node, use.rows]
            for dim, order in enumerate(candidates[: 1 if use.rows == samples else 2]):
                error = (order(after) / scales.to(after.device)[:, None] - order(before)).abs_()
                fits += [dim] if (error <= order(slack)).all() else []
            # Unless a dimension of its own holds the samples, rows may just happen to divide
            # evenly, as those of ragged bags can.
            shown = all(use.shape[dim : dim + 1] == (samples,) for dim in fits)
            certain &= shown and len(fits) < 2 and bool(before.any())
        found.append(candidates[fits[0]] if fits else None)
    return found, certain


def _row_sizes(
    output: Tensor, cotangent: Tensor, uses: Sequence[Use]
) -> dict[tuple[Node, int], tuple[Tensor, Tensor]]:
    """The L1 norm of each row's gradient, and how far rounding and atomics may move it."""
    sizes = {}
    wanted: dict[Node, set[int]] = {}
    for use in uses:
        wanted.setdefault(use.node, set()).add(use.rows)

    def measure(node: Node, grads: tuple[Tensor | None, ...]) -> None:
        if (grad := grads[0]) is None:
            return
        info, dtype = torch.finfo(grad.dtype), torch.promote_types(grad.dtype, torch.float32)
        for rows in wanted[node]:
            size = grad.abs().reshape(rows, -1).sum(1, dtype=dtype)
            underflow = 64 * info.tiny * info.eps * grad.numel() / rows
            sizes[node, rows] = size, (size + size.mean()) * min(64 * info.eps, 0.02) + underflow

    listen(output, cotangent, {node: partial(measure, node) for node in wanted}, keep=True)
    return sizes
