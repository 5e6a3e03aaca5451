"""Batch-dimension rules: from the sample index of an operation's result to that of an argument.

A rule may answer `LOST`, which only costs speed. It must never give an index that is false for some
values. So rules read shapes, settings and index tensors, but no activation or gradient.

To cover a new operation, add its name to `BATCH_DIM_RULES`. Most can share an existing rule, such
as `_batch_first`. For a new rule, see `_transpose`.
"""

import re
from collections.abc import Callable
from functools import cache, partial, wraps
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from ..._compat import autograd
from ..._compat.autograd import Node, Shape
from .host_indices import saved_indices
from .sample_index import NO_SAMPLE, NoIndex, SampleIndex, Traced

SHARED, MIXED, LOST = NoIndex.SHARED, NoIndex.MIXED, NoIndex.LOST


class Edge(NamedTuple):
    """The way from one result of an operation back to one of its arguments."""

    node: Node
    result_nr: int  # which of the node's results
    result: Shape
    sample_index: SampleIndex  # of the result
    argument: int  # the place in the node's `next_functions`
    operand: Shape  # that argument's shape
    samples: int  # in the batch

    def dims(self, saved: int | tuple[int, ...], of: Shape) -> list[int]:
        dims = saved if isinstance(saved, tuple) else (saved,)
        return [signed(dim) % max(len(of), 1) for dim in dims]

    @property
    def operand_dim(self) -> int:
        return self.dims(self.node._saved_dim, self.operand)[0]

    @property
    def result_dim(self) -> int:
        return self.dims(self.node._saved_dim, self.result)[0]


BatchDimRule = Callable[[Edge], Traced]


def signed(saved: int) -> int:
    """Autograd reports a saved -1 as 2**64 - 1."""
    return saved - 2**64 if saved >= 2**63 else saved


def follow(edge: Edge) -> Traced:
    """The sample index of the edge's argument."""
    rule = _rule_for(edge.node.__class__)
    traced = rule(edge) if rule else LOST
    if traced is LOST or traced is MIXED:
        return edge.sample_index.only_sample() or traced
    return traced


def _by_dimension(source_dim: Callable[[Edge, int], int | NoIndex]) -> BatchDimRule:
    """Makes a rule from a function that maps the result's batch dimension to the argument's."""

    @wraps(source_dim)
    def rule(edge: Edge) -> Traced:
        dim = edge.sample_index.dim(edge.result)
        source = LOST if dim is None else source_dim(edge, dim)
        if isinstance(source, NoIndex):
            return source
        assert dim is not None
        if edge.operand[source] != edge.result[dim]:
            return LOST
        return edge.sample_index.moved(edge.result, dim, edge.operand, source)

    return rule


# Operations that keep the batch dimension whole.


def _reshape(edge: Edge) -> Traced:
    return edge.sample_index


def _broadcast_dim(edge: Edge, dim: int) -> int | NoIndex:
    source = dim - len(edge.result) + len(edge.operand)
    return SHARED if source < 0 or edge.operand[source] == 1 else source


_broadcast = _by_dimension(_broadcast_dim)


def _pointwise(edge: Edge) -> Traced:
    return edge.sample_index if edge.operand == edge.result else _broadcast(edge)


def _in_place(edge: Edge) -> Traced:
    """An in-place operation on a view. A pointwise one leaves each element in its place."""
    operation = autograd.in_place_operation(edge.node)
    is_pointwise = _rule_for(operation.__class__) is _pointwise
    return edge.sample_index if is_pointwise and not edge.argument else LOST


def _strided(edge: Edge) -> Traced:
    """`as_strided`, which torch records for a view that was written to, and in global pooling.

    It is a reshape if both sides are contiguous, and the results of Addmm, Mm and Mean are.
    """
    base = edge.node.next_functions[0][0]
    while type(base).__name__ == "CopySlices":
        base = base.next_functions[0][0]
    result = torch.empty_strided(edge.result, edge.node._saved_stride, device="meta")
    reshapes = result.is_contiguous() and result.numel() == prod(edge.operand)
    is_contiguous = _op_name(base.__class__) in ("Addmm", "Mm", "Mean")
    return edge.sample_index if reshapes and is_contiguous else LOST


@_by_dimension
def _permute(edge: Edge, dim: int) -> int:
    return edge.dims(edge.node._saved_dims, edge.result)[dim]


@_by_dimension
def _transpose(edge: Edge, dim: int) -> int:
    a, b = edge.dims((edge.node._saved_dim0, edge.node._saved_dim1), edge.result)
    return {a: b, b: a}.get(dim, dim)


@_by_dimension
def _t(edge: Edge, dim: int) -> int:
    return len(edge.result) - 1 - dim


@_by_dimension
def _reduction(edge: Edge, dim: int) -> int:
    if len(edge.operand) == len(edge.result):
        return dim
    reduced = edge.dims(edge.node._saved_dim, edge.operand)
    return [each for each in range(len(edge.operand)) if each not in reduced][dim]


def _along(on_batch_dim: NoIndex, edge: Edge, dim: int) -> int | NoIndex:
    return on_batch_dim if dim == edge.result_dim else dim


@_by_dimension
def _reorder(edge: Edge, dim: int) -> int | NoIndex:
    dims = edge.dims(edge.node._saved_dims, edge.result)
    return dim if dims and dim not in dims else LOST


@_by_dimension
def _pad(edge: Edge, dim: int) -> int | NoIndex:
    start = 2 * (len(edge.result) - 1 - dim)
    return LOST if any(edge.node._saved_pad[start : start + 2]) else dim


@_by_dimension
def _batch_first(edge: Edge, dim: int) -> int | NoIndex:
    """Dimension 0 is a batch, and the other arguments are weights."""
    return LOST if dim else SHARED if edge.argument else 0


@_by_dimension
def _unfold(edge: Edge, dim: int) -> int | NoIndex:
    (unfolded,) = edge.dims(edge.node._saved_dimension, edge.operand)
    return LOST if dim in (unfolded, len(edge.operand)) else dim


@_by_dimension
def _layer_norm(edge: Edge, dim: int) -> int | NoIndex:
    if dim >= len(edge.result) - len(edge.node._saved_normalized_shape):
        return MIXED
    return SHARED if edge.argument else dim


@_by_dimension
def _batch_norm(edge: Edge, dim: int) -> int | NoIndex:
    if edge.argument:
        return SHARED
    # InstanceNorm runs as BatchNorm with the samples along dimension 1, where they do not mix.
    return MIXED if edge.node._saved_training and dim != 1 else dim


def _matmul(left: int, edge: Edge, dim: int) -> int | NoIndex:
    """`left` is the left matrix's argument. An argument before it is added to the product."""
    if edge.argument < left:
        return _broadcast_dim(edge, dim)
    rows_or_columns = len(edge.result) - 2 + (edge.argument - left)
    return dim if dim < len(edge.result) - 2 or dim == rows_or_columns else SHARED


@_by_dimension
def _grouped_matmul(edge: Edge, dim: int) -> int | NoIndex:
    if dim or len(edge.result) != 2 or len(edge.node._saved_mat2_sym_sizes) != 3:
        return LOST
    return SHARED if edge.argument else 0


@_by_dimension
def _attention(edge: Edge, dim: int) -> int | NoIndex:
    """The arguments are queries, keys, values and a bias. Dimension 2 has the queries."""
    if dim not in (0, 2):
        return LOST
    return SHARED if dim and edge.argument in (1, 2) else _broadcast_dim(edge, dim)


@_by_dimension
def _last_dimension(edge: Edge, dim: int) -> int | NoIndex:
    return LOST if dim == len(edge.result) - 1 else SHARED if edge.argument else dim


# Operations that pick or place along a dimension, which may be the batch dimension.


def _on_other_dim(edge: Edge, dim: int) -> Traced | None:
    """The argument's index if the batch dimension is not `dim`, which one shape may lack."""
    batch_dim, change = edge.sample_index.dim(edge.result), len(edge.operand) - len(edge.result)
    if batch_dim is None or (batch_dim == dim and change <= 0):
        return None
    source = batch_dim + change * (batch_dim >= dim)
    return edge.sample_index.moved(edge.result, batch_dim, edge.operand, source)


def _scattered(edge: Edge, dim: int, positions: np.ndarray, ids: np.ndarray | None) -> Traced:
    """The argument's index, if sample `ids[i]` reads position `positions[i]` of its `dim`."""
    if ids is None:
        return LOST
    positions, ids = positions[ids != NO_SAMPLE], ids[ids != NO_SAMPLE]
    readers = np.full(edge.operand[dim], NO_SAMPLE)
    readers[positions] = ids
    # Samples that pick the same row have looked it up in a table.
    shared = (readers[positions] != ids).any()
    return SHARED if shared else SampleIndex.along(edge.operand, dim, readers)


def _picks(positions: Callable[[Edge], np.ndarray], edge: Edge) -> Traced:
    """Index `i` of the result is index `positions[i]` of the argument."""
    dim = edge.operand_dim
    if (single := edge.sample_index.only_sample()) and np.array_equal(positions(edge), single.ids):
        edge = edge._replace(sample_index=single)  # in sample n's `h[n, t]`, go by `n` and not `t`
    if (traced := _on_other_dim(edge, dim)) is not None:
        return traced
    result = (*edge.result[:dim], 1, *edge.result[dim:])
    result = edge.result if len(edge.result) == len(edge.operand) else result
    return _scattered(edge, dim, positions(edge), edge.sample_index.of_indices(result, dim))


def _slice_positions(edge: Edge) -> np.ndarray:
    start, end = (at and signed(at) for at in (edge.node._saved_start, edge.node._saved_end))
    return np.arange(edge.operand[edge.operand_dim])[start : end : edge.node._saved_step]


def _split_positions(edge: Edge) -> np.ndarray:
    shapes = [autograd.result_shape(edge.node, n) for n in range(edge.result_nr + 1)]
    sizes = [shape[edge.operand_dim] for shape in shapes]
    return np.arange(sum(sizes[:-1]), sum(sizes))


def _index_positions(edge: Edge) -> np.ndarray:
    return saved_indices(edge.node)[0].numpy().reshape(-1)


def _places(positions: Callable[[Edge], np.ndarray], edge: Edge) -> Traced:
    """Index `i` of the argument is index `positions[i]` of the result."""
    dim = edge.result_dim
    if (traced := _on_other_dim(edge, dim)) is not None:
        return traced
    if (ids := edge.sample_index.of_indices(edge.result, dim)) is None:
        return LOST
    operand = (*edge.result[:dim], -1, *edge.result[dim + 1 :])
    return SampleIndex.along(operand, dim, ids[positions(edge)])


def _repeat(edge: Edge) -> Traced:
    dim = edge.sample_index.dim(edge.result)
    if (traced := _broadcast(edge)) is not LOST or dim is None:
        return traced
    source = dim - len(edge.result) + len(edge.operand)
    positions = np.arange(edge.result[dim]) % edge.operand[source]
    return _scattered(edge, source, positions, edge.sample_index.of_indices(edge.result, dim))


def _cat(edge: Edge) -> Traced:
    """Where a part begins is known only if the parts before it are in the graph."""
    before = edge.node.next_functions[: edge.argument]
    shapes = [autograd.result_shape(*part) if part[0] is not None else () for part in before]
    if any(len(shape) != len(edge.result) for shape in shapes):
        return _on_other_dim(edge, edge.result_dim) or LOST
    start = sum(shape[edge.result_dim] for shape in shapes)
    return _places(lambda edge: start + np.arange(edge.operand[edge.result_dim]), edge)


def _index_into(edge: Edge) -> Traced:
    return _places(_index_positions, edge) if edge.argument else edge.sample_index


def _index(edge: Edge) -> Traced:
    """`operand[:, ..., a, b, ...]`, with index tensors on neighbouring dimensions."""
    indices = saved_indices(edge.node)
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    first, given = dims[0], [indices[dim] for dim in dims]
    if any(index.dtype in (torch.bool, torch.uint8) for index in given):
        if len(given) > 1:
            return LOST
        given = given[0].nonzero(as_tuple=True)
    if dims[-1] - first >= len(dims):
        return LOST
    after = len(edge.operand) - first - len(given)
    end, batch_dim = len(edge.result) - after, edge.sample_index.dim(edge.result)
    if batch_dim is not None and not first <= batch_dim < end:
        source = batch_dim + (0 if batch_dim < first else len(edge.operand) - len(edge.result))
        return edge.sample_index.moved(edge.result, batch_dim, edge.operand, source)
    picked = edge.result[first:end]
    flat = (*edge.result[:first], prod(picked), *edge.result[end:])
    if (ids := edge.sample_index.of_indices(flat, first)) is None:
        return LOST
    positions = [np.broadcast_to(index.numpy(), picked).reshape(-1) for index in given]
    # Any of the index tensors gives a true answer. The most precise is one that counts through the
    # samples, as `arange(n)` does in `h[arange(n), t]`.
    in_order = np.array_equal(ids, np.arange(edge.samples))
    numbering = (n for n, each in enumerate(positions) if in_order and np.array_equal(each, ids))
    best = next(numbering, 0)
    return _scattered(edge, first + best, positions[best], ids)


# By a pattern for the node's name without "Backward0". Pointwise operations need no entry.
BATCH_DIM_RULES: dict[str, BatchDimRule] = {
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
    r"ViewAs(Real|Complex)": _by_dimension(lambda e, dim: dim if dim < len(e.operand) else LOST),
    r"Unfold": _unfold,
    r"Convolution|NativeGroupNorm|(Adaptive)?(Avg|Max)Pool\dD(WithIndices)?": _batch_first,
    r"(Reflection|Replication)Pad\dD|Pixel(Shuffle|Unshuffle)|Im2Col|Col2Im": _batch_first,
    r"NativeLayerNorm|FusedRmsNorm": _layer_norm,
    r"(Native|Cudnn|Miopen)BatchNorm": _batch_norm,
    r"Mm|Bmm": _by_dimension(partial(_matmul, 0)),
    r"Addmm|Baddbmm": _by_dimension(partial(_matmul, 1)),
    r"Mv|Upsample\w+|NllLoss(2D)?": _batch_first,
    r"GroupedMm": _grouped_matmul,
    r"ScaledDotProduct\w+": _attention,
    r"Embedding": lambda edge: SHARED,
    r"Slice": partial(_picks, _slice_positions),
    r"Select": partial(_picks, lambda edge: np.array([signed(edge.node._saved_index)])),
    r"Unbind": partial(_picks, lambda edge: np.array([edge.result_nr])),
    r"(Unsafe)?Split(WithSizes)?": partial(_picks, _split_positions),
    r"IndexSelect": partial(_picks, _index_positions),
    r"Index": _index,
    r"Cat": _cat,
    r"Stack": partial(_places, lambda edge: np.array([edge.argument])),
    r"IndexAdd|IndexCopy": _index_into,
}
# bitsandbytes' autograd functions, which are known to only multiply each row by a frozen matrix.
_QUANTIZED = {"MatMul4Bit", "MatMul8bitLt", "MatMul8bitFp"}


@cache
def _op_name(kind: type) -> str:
    return re.sub(r"Backward\d*$", "", kind.__name__)


@cache
def reads_indices(kind: type) -> bool:
    return _op_name(kind) in ("Index", "IndexSelect", "IndexAdd", "IndexCopy")


def is_quantized_matmul(kind: type) -> bool:
    package = autograd.function_of(kind).__module__.partition(".")[0]
    return package == "bitsandbytes" and _op_name(kind) in _QUANTIZED


@cache
def _rule_for(kind: type) -> BatchDimRule | None:
    if not autograd.is_builtin(kind):
        return _last_dimension if is_quantized_matmul(kind) else None
    name = _op_name(kind)
    for pattern, rule in BATCH_DIM_RULES.items():
        if re.fullmatch(pattern, name):
            return rule
    op = getattr(torch.ops.aten, re.sub(r"\B[A-Z]", r"_\g<0>", name).lower(), None)
    overloads = [getattr(op, overload) for overload in op.overloads()] if op else []
    return _pointwise if any(torch.Tag.pointwise in each.tags for each in overloads) else None
