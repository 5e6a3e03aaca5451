"""From the gradient of an operation's result to each sample's gradient of its weight."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.autograd import Node, Shape, saved
from .batch_dim_rules import signed
from .factors import Convolved, Dense, Factor, Outer, Rows, widen
from .sample_index import BySample

_BATCH_NORMS = {
    "NativeBatchNormBackward0",
    "CudnnBatchNormBackward0",
    "MiopenBatchNormBackward0",
}


View = tuple[Any, ...]  # the name of a Tensor method, and its arguments
Arrangements = Callable[..., Iterator[BySample]]  # `RowOwners.by_sample`, less its first argument
Pieces = Iterator[tuple[tuple[View, ...], Iterator[Factor]]]  # a factor for each arrangement


class Rule(NamedTuple):
    rows: int  # the result is this many rows, and each must belong to one sample
    pieces: Callable[
        [Tensor, Arrangements], Pieces
    ]  # each with the views to its part of the weight
    splits: bool = False  # there are several, as opposed to one for the whole operand


def _whole(rows: int, factor: Callable[[Tensor, BySample], Factor]) -> Rule:
    def pieces(grad: Tensor, arrangements: Arrangements) -> Pieces:
        yield (), map(partial(factor, grad), arrangements())

    return Rule(rows, pieces)


def rule_for(
    node: Node, argument: int, operand: Shape, result: Shape, transposed: bool
) -> Rule | None:
    """For a weight of shape `operand` in that argument of `node`."""
    name = type(node).__name__
    if name == "AddmmBackward0" and not node._saved_alpha == node._saved_beta == 1:
        return None
    if (name, argument) in (("MmBackward0", 1), ("AddmmBackward0", 2)):
        inputs = "self" if name == "MmBackward0" else "mat1"
        return _whole(result[0], partial(_linear, node, inputs, transposed))
    if (name, argument, len(operand), len(result)) == ("GroupedMmBackward0", 1, 3, 2):
        return Rule(result[0], partial(_experts, node, transposed), splits=True)
    if transposed or not result:
        return None
    if name == "EmbeddingBackward0" and not node._saved_scale_grad_by_freq:
        return _whole(prod(result[:-1]), partial(_embedding, node))
    if (name, argument) == ("ConvolutionBackward0", 1):
        return _whole(result[0], partial(_convolution, node))

    # The rest scale or shift their result element by element.
    channels = (*operand, *[1] * (len(result) - 2))
    if (name, argument) == ("ConvolutionBackward0", 2):
        return _elementwise(channels, result, None)
    if name in _BATCH_NORMS and argument > 0 and not node._saved_training:
        return _elementwise(channels, result, _batch_normalized if argument == 1 else None, node)
    if name == "NativeGroupNormBackward0" and argument > 0:
        return _elementwise(channels, result, _group_normalized if argument == 1 else None, node)
    if name == "NativeLayerNormBackward0" and argument > 0:
        return _elementwise(operand, result, _layer_normalized if argument == 1 else None, node)
    if (name, argument) == ("FusedRmsNormBackward0", 1):
        return _elementwise(operand, result, _rms_normalized, node)
    if name == "MulBackward0":
        other = "self" if argument else "other"
        return _elementwise(operand, result, lambda node: saved(node, other), node)
    if (name, argument) in (("AddmmBackward0", 0), ("ExpandBackward0", 0)) or (
        name == "AddBackward0" and node._saved_alpha == 1
    ):
        return _elementwise(operand, result, None)
    return None


def _outer(inputs: Tensor, grad: Tensor, transposed: bool, by_sample: BySample) -> Factor:
    inputs, grad = by_sample(inputs), by_sample(grad)
    return Outer(grad, inputs) if transposed else Outer(inputs, grad)


def _linear(node: Node, inputs: str, transposed: bool, grad: Tensor, by_sample: BySample) -> Factor:
    return _outer(saved(node, inputs).to_dense(), grad, transposed, by_sample)


def _experts(node: Node, transposed: bool, grad: Tensor, arrangements: Arrangements) -> Pieces:
    """A linear layer for each run of rows. The offsets say where each ends."""
    inputs = saved(node, "self")
    for expert, ends in enumerate(pairwise([0, *saved(node, "offs").tolist()])):
        rows = slice(*ends)
        factor = partial(_outer, inputs[rows], grad[rows], transposed)
        yield (("select", 0, expert),), map(factor, arrangements(rows))


def _embedding(node: Node, grad: Tensor, by_sample: BySample) -> Factor:
    indices = by_sample(saved(node, "indices").expand(grad.shape[:-1]).flatten()).long()
    values = widen(by_sample(grad.reshape(-1, grad.shape[-1])))
    if (padding := signed(node._saved_padding_idx)) >= 0:
        values = values * (indices != padding)[..., None]
    return Rows(indices, values)


def _convolution(node: Node, grad: Tensor, by_sample: BySample) -> Factor:
    fields = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    settings = [getattr(node, f"_saved_{field}") for field in fields]
    # One number stands for every dimension, as it does after padding="valid".
    settings = [
        s * (grad.dim() - 2) if isinstance(s, tuple) and len(s) == 1 else s for s in settings
    ]
    return Convolved(by_sample(grad), by_sample(saved(node, "input")), *settings)


def _elementwise(
    operand: Shape, result: Shape, multiplier: Callable[[Node], Tensor] | None, node: Node = None
) -> Rule:
    """The rows are the leading dimensions over which the weight is broadcast."""
    padded = (*[1] * (len(result) - len(operand)), *operand)
    leading = next((d for d, size in enumerate(padded) if size != 1), len(padded))
    rows = prod(result[:leading])

    def factor(grad: Tensor, by_sample: BySample) -> Factor:
        terms = widen(grad) if multiplier is None else widen(grad) * multiplier(node)
        terms = by_sample(terms.reshape(rows, *result[leading:]))
        return Dense(terms.sum_to_size(len(terms), 1, *padded[leading:]))

    return _whole(rows, factor)


def _layer_normalized(node: Node) -> Tensor:
    return (widen(saved(node, "input")) - saved(node, "result1")).mul_(saved(node, "result2"))


def _rms_normalized(node: Node) -> Tensor:
    return widen(saved(node, "input")) * saved(node, "result1")


def _group_normalized(node: Node) -> Tensor:
    x, mean, scale = widen(saved(node, "input")), saved(node, "result1"), saved(node, "result2")
    return (x.reshape(*mean.shape, -1) - mean[..., None]).mul_(scale[..., None]).view(x.shape)


def _batch_normalized(node: Node) -> Tensor:
    x = widen(saved(node, "input"))
    mean, variance = saved(node, "running_mean").to(x), saved(node, "running_var").to(x)
    eps = node._saved_eps if hasattr(node, "_saved_eps") else node._saved_epsilon
    return torch.nn.functional.batch_norm(x, mean, variance, eps=eps)
