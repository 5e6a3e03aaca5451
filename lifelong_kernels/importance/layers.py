"""The rules: from the gradient of an operation's result to each sample's gradient of its weight.

A rule is called with that gradient and with `by_sample`, which turns anything that has the same
rows into [samples, rows of a sample, ...].
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from .factors import Convolved, Dense, Factor, Outer, Rows, widen

BySample = Callable[[Tensor], Tensor]
Rule = Callable[[Tensor, BySample], Factor]
Shape = tuple[int, ...]

_BATCH_NORMS = {
    "NativeBatchNormBackward0",
    "CudnnBatchNormBackward0",
    "MiopenBatchNormBackward0",
}


def signed(saved: int) -> int:
    """Autograd reports a saved -1 as 2**64 - 1."""
    return saved - 2**64 if saved >= 2**63 else saved


def rule_for(
    node: Any, argument: int, operand: Shape, result: Shape, transposed: bool
) -> tuple[int, Rule] | None:
    """The row count and the rule, for a weight of shape `operand` in that argument of `node`."""
    name = type(node).__name__
    if name == "AddmmBackward0" and not node._saved_alpha == node._saved_beta == 1:
        return None
    if (name, argument) in (("MmBackward0", 1), ("AddmmBackward0", 2)):
        saved = "_saved_self" if name == "MmBackward0" else "_saved_mat1"
        return result[0], partial(_linear, node, saved, transposed)
    if transposed or not result:
        return None
    if name == "EmbeddingBackward0" and not node._saved_scale_grad_by_freq:
        return prod(result[:-1]), partial(_embedding, node)
    if (name, argument) == ("ConvolutionBackward0", 1):
        return result[0], partial(_convolution, node)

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
        other = "_saved_self" if argument else "_saved_other"
        return _elementwise(operand, result, lambda node: getattr(node, other), node)
    if (name, argument) in (("AddmmBackward0", 0), ("ExpandBackward0", 0)) or (
        name == "AddBackward0" and node._saved_alpha == 1
    ):
        return _elementwise(operand, result, None)
    return None


def _linear(node: Any, saved: str, transposed: bool, grad: Tensor, by_sample: BySample) -> Factor:
    inputs, grad = by_sample(getattr(node, saved).to_dense()), by_sample(grad)
    return Outer(grad, inputs) if transposed else Outer(inputs, grad)


def _embedding(node: Any, grad: Tensor, by_sample: BySample) -> Factor:
    indices = by_sample(node._saved_indices.expand(grad.shape[:-1]).flatten()).long()
    values = widen(by_sample(grad.reshape(-1, grad.shape[-1])))
    if (padding := signed(node._saved_padding_idx)) >= 0:
        values = values * (indices != padding)[..., None]
    return Rows(indices, values)


def _convolution(node: Any, grad: Tensor, by_sample: BySample) -> Factor:
    fields = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    settings = [getattr(node, f"_saved_{field}") for field in fields]
    return Convolved(by_sample(grad), by_sample(node._saved_input), *settings)


def _elementwise(
    operand: Shape, result: Shape, multiplier: Callable[[Any], Tensor] | None, node: Any = None
) -> tuple[int, Rule]:
    """The rows are the leading dimensions over which the weight is broadcast."""
    padded = (*[1] * (len(result) - len(operand)), *operand)
    leading = next((d for d, size in enumerate(padded) if size != 1), len(padded))
    rows = prod(result[:leading])

    def rule(grad: Tensor, by_sample: BySample) -> Factor:
        terms = widen(grad) if multiplier is None else widen(grad) * multiplier(node)
        terms = by_sample(terms.reshape(rows, *result[leading:]))
        return Dense(terms.sum_to_size(len(terms), 1, *padded[leading:]))

    return rows, rule


def _layer_normalized(node: Any) -> Tensor:
    return (widen(node._saved_input) - node._saved_result1).mul_(node._saved_result2)


def _rms_normalized(node: Any) -> Tensor:
    return widen(node._saved_input) * node._saved_result1


def _group_normalized(node: Any) -> Tensor:
    x, mean, scale = widen(node._saved_input), node._saved_result1, node._saved_result2
    return (x.reshape(*mean.shape, -1) - mean[..., None]).mul_(scale[..., None]).view(x.shape)


def _batch_normalized(node: Any) -> Tensor:
    x = widen(node._saved_input)
    mean, variance = node._saved_running_mean.to(x), node._saved_running_var.to(x)
    eps = node._saved_eps if hasattr(node, "_saved_eps") else node._saved_epsilon
    return torch.nn.functional.batch_norm(x, mean, variance, eps=eps)
