"""Per-sample rules: from the gradient of an operation's result to each sample's weight gradient.

A rule belongs to an operation of the autograd graph, not to a module class. So it also covers
functional calls and tied weights. To add a rule:

1. Call `logging.basicConfig(level="INFO")`, and run `lk.ewc`. The log names what is missing.
   - "no batch-dimension rule": first add the operation to `batch_dim_rules`, and run again.
   - "no per-sample rule covers argument 1 of PreluKernelBackward0": go on below. If the operation
     only rearranges the weight, as `Permute` does in an einsum, extend `weight_uses` instead.
2. See what the operation saves: `[n for n in dir(output.grad_fn) if n.startswith("_saved_")]`.
   Read tensors with `saved(node, name)`, and settings as attributes. Your rule must honour every
   setting, such as addcmul's `_saved_value`: one that is ignored gives wrong importances. Or list
   the setting in `_USUAL_SETTINGS`, which applies to all operations.
3. Write a function from the `Operand` to a `LayerRule`. For a weight that multiplies some tensor
   element by element, `_elementwise` does the work. For a 2-D weight, follow `_linear`. For any
   other, return `Dense` as `_elementwise` does: `widen` to float32, and sum each sample's rows.
4. Register the function in `LAYER_RULES`, at the end of this file. For PReLU that is all of it:

       ("PreluKernelBackward0", 1): partial(_elementwise, lambda n: saved(n, "self").clamp(max=0)),

5. Test it as tests/importance/test_paths.py tests that rule: against a loop over samples, and with
   the fixture `general_path_params` of tests/conftest.py, which must stay empty.
"""

from collections.abc import Callable
from enum import IntEnum, auto
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat.autograd import Node, Shape, saved
from .batch_dim_rules import signed
from .factors import Convolved, Dense, Factor, Outer, Rows, widen
from .host_indices import saved_indices
from .sample_index import BySample


class Operand(NamedTuple):
    """A weight, as an operation sees it."""

    node: Node  # the operation. Read its saved tensors with `saved`, inside `LayerRule.factor`.
    shape: Shape
    result: Shape
    transposed: bool  # whether the weight's last two dimensions were swapped on the way there


class Layer(IntEnum):
    """The kinds of layer that a low-rank term describes."""

    LINEAR = auto()  # the weight is outputs x inputs
    TRANSPOSED = auto()  # the weight is inputs x outputs, as in GPT-2's Conv1D
    CONVOLUTION = auto()
    EMBEDDING = auto()


class LayerRule(NamedTuple):
    """How to get one operand's per-sample gradients.

    Attributes:
        rows: How many rows the result is flattened into. Each must belong to one sample.
        factor: Called in the backward pass as `factor(grad, by_sample)`, with the gradient of the
            result. `by_sample` turns any `[rows, ...]` into `[samples, rows of a sample, ...]`.
        layer: The kind of layer, if the weight can have a low-rank term.
        expert_ends: If dimension 0 of the weight holds experts, tells where each one's rows end.
    """

    rows: int
    factor: Callable[[Tensor, BySample], Factor]
    layer: Layer | None = None
    expert_ends: Callable[[], list[int]] | None = None


class UncoveredError(Exception):
    """The fast path does not cover a parameter. The message says why."""


def rule_for(operand: Operand, argument: int) -> LayerRule:
    """The rule for a weight in that argument of its operation. Raises `UncoveredError`."""
    name = type(operand.node).__name__
    if (make := LAYER_RULES.get((name, argument))) is None:
        raise UncoveredError(f"no per-sample rule covers argument {argument} of {name}")
    for setting, usual in _USUAL_SETTINGS.items():
        if (value := getattr(operand.node, f"_saved_{setting}", usual)) != usual:
            raise UncoveredError(f"the rule for {name} does not cover {setting}={value}")
    if not operand.result or (operand.transposed and make not in (_linear, _experts, _batched)):
        problem = "transposed weight" if operand.result else "scalar result"
        raise UncoveredError(f"the rule for {name} does not cover a {problem}")
    return make(operand)


def _linear(operand: Operand) -> LayerRule:
    name = "mat1" if type(operand.node).__name__ == "AddmmBackward0" else "self"

    def factor(grad: Tensor, by_sample: BySample) -> Factor:
        sides = saved(operand.node, name).to_dense(), grad
        inputs, grad = (by_sample(side.flatten(0, -2)) for side in sides)
        return Outer(grad, inputs) if operand.transposed else Outer(inputs, grad)

    layer = Layer.LINEAR if operand.transposed else Layer.TRANSPOSED
    return LayerRule(prod(operand.result[:-1]), factor, layer)


def _experts(operand: Operand) -> LayerRule:
    """`grouped_mm`, which is a linear layer for each range of rows."""
    if (len(operand.shape), len(operand.result)) != (3, 2):
        raise UncoveredError("the rule for grouped_mm covers only 3-D weights and 2-D inputs")
    return _linear(operand)._replace(expert_ends=lambda: saved_indices(operand.node)[0].tolist())


def _batched(operand: Operand) -> LayerRule:
    """`bmm`, in which each expert gets equally many rows."""
    experts, rows, _ = operand.result
    return _linear(operand)._replace(expert_ends=lambda: [rows * (n + 1) for n in range(experts)])


def _embedding(operand: Operand) -> LayerRule:
    def factor(grad: Tensor, by_sample: BySample) -> Factor:
        indices = saved(operand.node, "indices").to(grad.device)
        indices = by_sample(indices.expand(grad.shape[:-1]).flatten()).long()
        values = widen(by_sample(grad.reshape(-1, grad.shape[-1])))
        if (padding := signed(operand.node._saved_padding_idx)) >= 0:
            values = values * (indices != padding)[..., None]
        return Rows(indices, values)

    return LayerRule(prod(operand.result[:-1]), factor, Layer.EMBEDDING)


def _convolution(operand: Operand) -> LayerRule:
    def factor(grad: Tensor, by_sample: BySample) -> Factor:
        settings = [getattr(operand.node, f"_saved_{name}") for name in Convolved._fields[2:]]
        # One number may stand for every dimension, as it does after padding="valid".
        dims = grad.dim() - 2
        settings = [s * dims if isinstance(s, tuple) and len(s) == 1 else s for s in settings]
        return Convolved(by_sample(grad), by_sample(saved(operand.node, "input")), *settings)

    is_plain = operand.node._saved_groups == 1 and not operand.node._saved_transposed
    return LayerRule(operand.result[0], factor, Layer.CONVOLUTION if is_plain else None)


def _elementwise(multiplier: Callable[[Node], Tensor] | None, operand: Operand) -> LayerRule:
    """For `result = multiplier * weight + ...`, with broadcasting. A bias has no multiplier."""
    result = operand.result
    padded = (*[1] * (len(result) - len(operand.shape)), *operand.shape)
    # The rows are the leading dimensions over which the weight is broadcast.
    leading = next((d for d, size in enumerate(padded) if size != 1), len(padded))
    rows = prod(result[:leading])

    def factor(grad: Tensor, by_sample: BySample) -> Factor:
        terms = widen(grad) if multiplier is None else widen(grad) * multiplier(operand.node)
        terms = by_sample(terms.reshape(rows, *result[leading:]))
        return Dense(terms.sum_to_size(len(terms), 1, *padded[leading:]))

    return LayerRule(rows, factor)


def _per_channel(multiplier: Callable[[Node], Tensor] | None, operand: Operand) -> LayerRule:
    """`_elementwise`, for a vector that lies along dimension 1 of the result."""
    shape = (*operand.shape, *[1] * (len(operand.result) - 2))
    return _elementwise(multiplier, operand._replace(shape=shape))


# A norm's scale multiplies the normalized input. "result1" and "result2" are the saved statistics.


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


# No rule covers an operation that has one of these settings at another value.
_USUAL_SETTINGS = {"alpha": 1, "beta": 1, "training": False, "scale_grad_by_freq": False}
_BATCH_NORMS = [f"{backend}BatchNormBackward0" for backend in ("Native", "Cudnn", "Miopen")]
_bias, _channel_bias = partial(_elementwise, None), partial(_per_channel, None)

# By the name of the autograd node, and the weight's place in the node's `next_functions`.
LAYER_RULES: dict[tuple[str, int], Callable[[Operand], LayerRule]] = {
    ("MmBackward0", 1): _linear,
    ("AddmmBackward0", 2): _linear,
    ("AddmmBackward0", 0): _bias,
    ("GroupedMmBackward0", 1): _experts,
    ("BmmBackward0", 1): _batched,
    ("EmbeddingBackward0", 0): _embedding,
    ("ConvolutionBackward0", 1): _convolution,
    ("ConvolutionBackward0", 2): _channel_bias,
    ("NativeLayerNormBackward0", 1): partial(_elementwise, _layer_normalized),
    ("NativeLayerNormBackward0", 2): _bias,
    ("FusedRmsNormBackward0", 1): partial(_elementwise, _rms_normalized),
    ("NativeGroupNormBackward0", 1): partial(_per_channel, _group_normalized),
    ("NativeGroupNormBackward0", 2): _channel_bias,
    **{(name, 1): partial(_per_channel, _batch_normalized) for name in _BATCH_NORMS},
    **{(name, 2): _channel_bias for name in _BATCH_NORMS},
    ("MulBackward0", 0): partial(_elementwise, lambda node: saved(node, "other")),
    ("MulBackward0", 1): partial(_elementwise, lambda node: saved(node, "self")),
    ("AddBackward0", 0): _bias,
    ("AddBackward0", 1): _bias,
    ("ExpandBackward0", 0): _bias,
}
