"""For each operation: from the owners of its result to those of an argument.

A rule may say too little, which costs speed, but never what is false for some values. So rules read
shapes, settings and indices, and no activation or gradient.
"""

import re
from collections.abc import Callable
from functools import cache, partial, wraps
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._compat import autograd
from ..._compat.autograd import Node, Shape
from .sample_index import NOBODY, Label, Owners, Unowned

SHARED, MIXED, LOST = Unowned.SHARED, Unowned.MIXED, Unowned.LOST


class Step(NamedTuple):
    node: Node
    which: int  # of its results
    result: Shape
    owners: Owners
    argument: int
    operand: Shape
    samples: int

    def dims(self, saved: int | tuple[int, ...], of: Shape) -> list[int]:
        dims = saved if isinstance(saved, tuple) else (saved,)
        return [signed(dim) % max(len(of), 1) for dim in dims]

    @property
    def operand_dim(self) -> int:
        return self.dims(self.node._saved_dim, self.operand)[0]

    @property
    def result_dim(self) -> int:
        return self.dims(self.node._saved_dim, self.result)[0]


Rule = Callable[[Step], Label]


def signed(saved: int) -> int:
    """Autograd reports a saved -1 as 2**64 - 1."""
    return saved - 2**64 if saved >= 2**63 else saved


def through(step: Step) -> Label:
    rule = rule_for(step.node.__class__)
    label = rule(step) if rule else LOST
    if label is LOST or label is MIXED:
        return step.owners.sole() or label
    return label


def _by_dimension(where: Callable[[Step, int], int | Unowned]) -> Rule:
    """A rule that only says which dimension of the argument the samples' one comes from."""

    @wraps(where)
    def rule(step: Step) -> Label:
        dim = step.owners.dim(step.result)
        source = LOST if dim is None else where(step, dim)
        if isinstance(source, Unowned):
            return source
        assert dim is not None
        if step.operand[source] != step.result[dim]:
            return LOST
        return step.owners.moved(step.result, dim, step.operand, source)

    return rule


# Operations that keep the samples' dimension as it is.


def _reshape(step: Step) -> Label:
    return step.owners


def _spread_dim(step: Step, dim: int) -> int | Unowned:
    source = dim - len(step.result) + len(step.operand)
    return SHARED if source < 0 or step.operand[source] == 1 else source


_spread = _by_dimension(_spread_dim)


def _pointwise(step: Step) -> Label:
    return step.owners if step.operand == step.result else _spread(step)


def _in_place(step: Step) -> Label:
    """On a view. A pointwise operation leaves each element of the base where it is."""
    operation = autograd.in_place_operation(step.node)
    return (
        step.owners if not step.argument and rule_for(operation.__class__) is _pointwise else LOST
    )


def _strided(step: Step) -> Label:
    """It is a reshape if both sides are contiguous, as the results of these operations are. torch
    makes one of a view that was written to, and in global pooling with channels last."""
    base = step.node.next_functions[0][0]
    while type(base).__name__ == "CopySlices":
        base = base.next_functions[0][0]
    result = torch.empty_strided(step.result, step.node._saved_stride, device="meta")
    reshapes = result.is_contiguous() and result.numel() == prod(step.operand)
    return step.owners if reshapes and name_of(base.__class__) in ("Addmm", "Mm", "Mean") else LOST


@_by_dimension
def _permute(step: Step, dim: int) -> int:
    return step.dims(step.node._saved_dims, step.result)[dim]


@_by_dimension
def _transpose(step: Step, dim: int) -> int:
    a, b = step.dims((step.node._saved_dim0, step.node._saved_dim1), step.result)
    return {a: b, b: a}.get(dim, dim)


@_by_dimension
def _t(step: Step, dim: int) -> int:
    return len(step.result) - 1 - dim


@_by_dimension
def _reduction(step: Step, dim: int) -> int:
    if len(step.operand) == len(step.result):
        return dim
    reduced = step.dims(step.node._saved_dim, step.operand)
    return [each for each in range(len(step.operand)) if each not in reduced][dim]


def _along(on_the_samples: Unowned, step: Step, dim: int) -> int | Unowned:
    return on_the_samples if dim == step.result_dim else dim


@_by_dimension
def _reorder(step: Step, dim: int) -> int | Unowned:
    dims = step.dims(step.node._saved_dims, step.result)
    return dim if dims and dim not in dims else LOST


@_by_dimension
def _pad(step: Step, dim: int) -> int | Unowned:
    start = 2 * (len(step.result) - 1 - dim)
    return LOST if any(step.node._saved_pad[start : start + 2]) else dim


@_by_dimension
def _batched(step: Step, dim: int) -> int | Unowned:
    """Dimension 0 is a batch, and the other arguments are weights."""
    return LOST if dim else SHARED if step.argument else 0


@_by_dimension
def _unfold(step: Step, dim: int) -> int | Unowned:
    (unfolded,) = step.dims(step.node._saved_dimension, step.operand)
    return LOST if dim in (unfolded, len(step.operand)) else dim


@_by_dimension
def _layer_norm(step: Step, dim: int) -> int | Unowned:
    if dim >= len(step.result) - len(step.node._saved_normalized_shape):
        return MIXED
    return SHARED if step.argument else dim


@_by_dimension
def _batch_norm(step: Step, dim: int) -> int | Unowned:
    if step.argument:
        return SHARED
    return MIXED if step.node._saved_training and dim != 1 else dim  # InstanceNorm has them on 1


def _product(left: int, step: Step, dim: int) -> int | Unowned:
    """`left` is the argument with the rows. One before it is added to the product."""
    if step.argument < left:
        return _spread_dim(step, dim)
    rows_or_columns = len(step.result) - 2 + (step.argument - left)
    return dim if dim < len(step.result) - 2 or dim == rows_or_columns else SHARED


@_by_dimension
def _grouped_product(step: Step, dim: int) -> int | Unowned:
    if dim or len(step.result) != 2 or len(step.node._saved_mat2_sym_sizes) != 3:
        return LOST
    return SHARED if step.argument else 0


@_by_dimension
def _attention(step: Step, dim: int) -> int | Unowned:
    """The arguments are queries, keys, values and a bias. Dimension 2 has the queries."""
    if dim not in (0, 2):
        return LOST
    return SHARED if dim and step.argument in (1, 2) else _spread_dim(step, dim)


@_by_dimension
def _last_dimension(step: Step, dim: int) -> int | Unowned:
    return LOST if dim == len(step.result) - 1 else SHARED if step.argument else dim


# Operations that pick or place along a dimension, which may be that of the samples.


def _others(step: Step, dim: int) -> Label | None:
    """The label, if the samples lie elsewhere than on `dim`, which one of the shapes may lack."""
    own, change = step.owners.dim(step.result), len(step.operand) - len(step.result)
    if own is None or (own == dim and change <= 0):
        return None
    return step.owners.moved(step.result, own, step.operand, own + change * (own >= dim))


def _scattered(step: Step, dim: int, positions: np.ndarray, ids: np.ndarray | None) -> Label:
    if ids is None:
        return LOST
    positions, ids = positions[ids != NOBODY], ids[ids != NOBODY]
    owners = np.full(step.operand[dim], NOBODY)
    owners[positions] = ids
    # Samples that pick the same row have looked it up in a table.
    return Owners.along(step.operand, dim, owners) if (owners[positions] == ids).all() else SHARED


def _picks(positions: Callable[[Step], np.ndarray], step: Step) -> Label:
    """Index `i` of the result is index `positions[i]` of the argument."""
    dim = step.operand_dim
    if (sole := step.owners.sole()) and np.array_equal(positions(step), sole.ids):
        step = step._replace(owners=sole)  # the `[n]` in sample n's `h[n, t]` says more than `[t]`
    if (label := _others(step, dim)) is not None:
        return label
    result = (*step.result[:dim], 1, *step.result[dim:])
    result = step.result if len(step.result) == len(step.operand) else result
    return _scattered(step, dim, positions(step), step.owners.of_indices(result, dim))


def _sliced(step: Step) -> np.ndarray:
    ends = [
        None if end is None else signed(end)
        for end in (step.node._saved_start, step.node._saved_end)
    ]
    return np.arange(step.operand[step.operand_dim])[ends[0] : ends[1] : step.node._saved_step]


def _split(step: Step) -> np.ndarray:
    sizes = [autograd.shape_of(step.node, n)[step.operand_dim] for n in range(step.which + 1)]
    return np.arange(sum(sizes[:-1]), sum(sizes))


def _indices(step: Step) -> np.ndarray:
    return _numbers(autograd.saved(step.node, "index")).reshape(-1)


def _numbers(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def _places(positions: Callable[[Step], np.ndarray], step: Step) -> Label:
    """Index `i` of the argument is index `positions[i]` of the result."""
    dim = step.result_dim
    if (label := _others(step, dim)) is not None:
        return label
    if (ids := step.owners.of_indices(step.result, dim)) is None:
        return LOST
    operand = (*step.result[:dim], -1, *step.result[dim + 1 :])
    return Owners.along(operand, dim, ids[positions(step)])


def _repeat(step: Step) -> Label:
    dim = step.owners.dim(step.result)
    if (label := _spread(step)) is not LOST or dim is None:
        return label
    source = dim - len(step.result) + len(step.operand)
    positions = np.arange(step.result[dim]) % step.operand[source]
    return _scattered(step, source, positions, step.owners.of_indices(step.result, dim))


def _cat(step: Step) -> Label:
    """Where a part begins is known only if the parts before it are in the graph."""
    before = step.node.next_functions[: step.argument]
    shapes = [autograd.shape_of(*part) if part[0] is not None else () for part in before]
    if any(len(shape) != len(step.result) for shape in shapes):
        return _others(step, step.result_dim) or LOST
    start = sum(shape[step.result_dim] for shape in shapes)
    return _places(lambda step: start + np.arange(step.operand[step.result_dim]), step)


def _index_into(step: Step) -> Label:
    return _places(_indices, step) if step.argument else step.owners


def _index(step: Step) -> Label:
    """`operand[:, ..., a, b, ...]`, with index tensors on neighbouring dimensions."""
    indices = autograd.saved(step.node, "indices")
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    first, given = dims[0], [indices[dim] for dim in dims]
    if any(index.dtype in (torch.bool, torch.uint8) for index in given):
        if len(given) > 1:
            return LOST
        given = given[0].nonzero(as_tuple=True)
    if dims[-1] - first >= len(dims):
        return LOST
    after = len(step.operand) - first - len(given)
    end, own = len(step.result) - after, step.owners.dim(step.result)
    if own is not None and not first <= own < end:
        source = own if own < first else own + len(step.operand) - len(step.result)
        return step.owners.moved(step.result, own, step.operand, source)
    picked = step.result[first:end]
    flat = (*step.result[:first], prod(picked), *step.result[end:])
    if (ids := step.owners.of_indices(flat, first)) is None:
        return LOST
    positions = [np.broadcast_to(_numbers(index), picked).reshape(-1) for index in given]
    # Each index gives a true label. The telling one numbers the samples, or else comes first.
    in_order = np.array_equal(ids, np.arange(step.samples))
    numbering = (n for n, each in enumerate(positions) if in_order and np.array_equal(each, ids))
    best = next(numbering, 0)
    return _scattered(step, first + best, positions[best], ids)


# Without "Backward" and its number.
_RULES: dict[str, Rule] = {
    r"View|UnsafeView|ReshapeAlias|ReshapeCopy|Squeeze|Unsqueeze": _reshape,
    r"Alias|ToCopy|CopyBackwards|Expand|Tri[lu]|Hardswish|LogSigmoid|Log1P|PreluKernel": _pointwise,
    r"NativeDropout|(Mse|SmoothL1|Huber)Loss|BinaryCrossEntropy(WithLogits)?": _pointwise,
    r"CopySlices": _in_place,
    r"AsStrided": _strided,
    r"Permute": _permute,
    r"Transpose": _transpose,
    r"T": _t,
    r"Sum|Mean|Prod|Max|Min|Amax|Amin|Median|Logsumexp|(LinalgVector)?Norm": _reduction,
    r"(Var|Std)(Mean)?": _reduction,
    r"(Log|Safe)?Softmax|Cumsum|Cumprod|Logcumsumexp": _by_dimension(partial(_along, MIXED)),
    r"Glu|Topk|Sort|Gather|Scatter(Add)?": _by_dimension(partial(_along, LOST)),
    r"Flip|Roll": _reorder,
    r"ConstantPadNd": _pad,
    r"Repeat": _repeat,
    r"ViewAs(Real|Complex)": _by_dimension(
        lambda step, dim: dim if dim < len(step.operand) else LOST
    ),
    r"Unfold": _unfold,
    r"Convolution|NativeGroupNorm|(Adaptive)?(Avg|Max)Pool\dD(WithIndices)?|Upsample\w+": _batched,
    r"(Reflection|Replication)Pad\dD|Pixel(Shuffle|Unshuffle)|Im2Col|Col2Im|NllLoss(2D)?": _batched,
    r"NativeLayerNorm|FusedRmsNorm": _layer_norm,
    r"(Native|Cudnn|Miopen)BatchNorm": _batch_norm,
    r"Mm|Bmm": _by_dimension(partial(_product, 0)),
    r"Addmm|Baddbmm": _by_dimension(partial(_product, 1)),
    r"Mv": _batched,
    r"GroupedMm": _grouped_product,
    r"ScaledDotProduct\w+": _attention,
    r"Embedding": lambda step: SHARED,
    r"Slice": partial(_picks, _sliced),
    r"Select": partial(_picks, lambda step: np.array([signed(step.node._saved_index)])),
    r"Unbind": partial(_picks, lambda step: np.array([step.which])),
    r"(Unsafe)?Split(WithSizes)?": partial(_picks, _split),
    r"IndexSelect": partial(_picks, _indices),
    r"Index": _index,
    r"Cat": _cat,
    r"Stack": partial(_places, lambda step: np.array([step.argument])),
    r"IndexAdd|IndexCopy": _index_into,
}
# Python functions that are known to multiply each row by a frozen matrix, and to do nothing else.
_QUANTIZED = {"MatMul4Bit", "MatMul8bitLt", "MatMul8bitFp"}


@cache
def name_of(kind: type) -> str:
    return re.sub(r"Backward\d*$", "", kind.__name__)


@cache
def reads_indices(kind: type) -> bool:
    return name_of(kind) in ("Index", "IndexSelect", "IndexAdd", "IndexCopy")


def is_quantized_product(kind: type) -> bool:
    package = autograd.function_of(kind).__module__.partition(".")[0]
    return package == "bitsandbytes" and name_of(kind) in _QUANTIZED


@cache
def rule_for(kind: type) -> Rule | None:
    if not autograd.is_builtin(kind):
        return _last_dimension if is_quantized_product(kind) else None
    name = name_of(kind)
    for pattern, rule in _RULES.items():
        if re.fullmatch(pattern, name):
            return rule
    op = getattr(torch.ops.aten, re.sub(r"\B[A-Z]", r"_\g<0>", name).lower(), None)
    overloads = [getattr(op, overload) for overload in op.overloads()] if op else []
    return _pointwise if any(torch.Tag.pointwise in each.tags for each in overloads) else None
