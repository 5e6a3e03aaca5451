"""The general path: one backward pass for each sample. It is right for any model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from . import graph
from .factors import add_power
from .forwards import Result


class Cotangents(NamedTuple):
    """What to send back through the output. The powers from the passes add up."""

    passes: int
    of: Callable[[slice], Iterator[Tensor]]  # for a range of samples
    weight: float = 1.0  # of the result, in the sum


def backward(
    output: Tensor, cotangent: Tensor, params: Sequence[Tensor], opaque: bool, keep: bool = True
) -> None:
    """Fills `.grad`. Python's autograd functions may run a backward pass of their own inside, as
    reentrant checkpointing does, and so with one of them (`opaque`) nothing can be left out."""
    with torch.autocast(output.device.type, enabled=False):
        output.backward(cotangent, retain_graph=keep, inputs=None if opaque else list(params))


def add(
    sums: Mapping[Tensor, Tensor],
    power: int,
    data: Any,
    output: Tensor,
    cotangents: Cotangents,
    rerun: Callable[[Any], Result],
) -> None:
    params, opaque = list(sums), graph.is_opaque(graph.nodes(output))
    for param in params:
        param.grad = None
    for n in range(len(output)):
        alone = _alone(data, n, output, rerun)
        if alone is not None and alone.is_cpu:
            _guard_batch_norms(alone)
        for cotangent in cotangents.of(slice(n, n + 1)):
            if alone is None:  # the whole batch's graph will do, at the whole batch's cost
                cotangent = torch.zeros_like(output).slice_scatter(cotangent, 0, n, n + 1)
            backward(output if alone is None else alone, cotangent, params, opaque)
            for param, total in sums.items():
                if param.grad is not None:
                    grad, param.grad = param.grad.to_dense(), None
                    grad = grad.abs() if grad.is_complex() else grad.to(total.dtype)
                    add_power(total, grad, power, cotangents.weight)


def _guard_batch_norms(output: Tensor) -> None:
    """In InstanceNorm on one sample, torch's CPU kernel misreads a channels_last gradient."""
    for node in graph.nodes(output):
        if type(node).__name__ == "NativeBatchNormBackward0":
            node.register_prehook(
                lambda grads: (grads[0].flatten().view(grads[0].shape), *grads[1:])
            )


def _alone(data: Any, n: int, output: Tensor, rerun: Callable[[Any], Result]) -> Tensor | None:
    """The output for sample `n` on its own, if cutting it out of the batch reproduces it."""

    def cut(item: Any) -> Any:
        return (
            item[n : n + 1]
            if isinstance(item, Tensor) and item.shape[:1] == output.shape[:1]
            else item
        )

    if len(output) == 1:
        return output
    # The batch is the user's own structure, and any error here means that the cut was wrong.
    with suppress(Exception):
        alone = rerun(tree_map(cut, dict(data) if isinstance(data, Mapping) else data)).output
        expected = output[n : n + 1].detach()
        tolerance = torch.finfo(output.dtype).eps ** 0.4 * expected.abs().max()
        if alone.shape == expected.shape and (alone - expected).abs().max() <= tolerance:
            return alone
    return None
