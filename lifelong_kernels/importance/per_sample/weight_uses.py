"""Finds every operation that uses a parameter, and the per-sample rule for each.

The autograd graph shows what module hooks miss: functional calls, tied weights, autocast's copies.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from ..._compat.autograd import Node, Shape, result_count, result_dtype, result_shape
from .batch_dim_rules import signed
from .graph import Consumers
from .layer_rules import LayerRule, Operand, UncoveredError, rule_for

Views = tuple[tuple[Any, ...], ...]  # a chain of Tensor methods, each a name and its arguments

_COPIES = {"ToCopyBackward0", "CloneBackward0", "AliasBackward0", "AddBackward1"}
_SPLITS = {"SplitBackward0", "SplitWithSizesBackward0"}
_RESHAPES = {"ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0", "UnsqueezeBackward0"}


class Use(NamedTuple):
    """One use of a parameter. `rule` needs the gradient of the result of `node`."""

    node: Node
    rule: LayerRule
    views: Views  # from the parameter to the part of it that the operation takes


def uses_of(graph: Consumers, leaves: Iterable[Node]) -> list[Use]:
    """All uses of the parameter that has these leaves. Raises `UncoveredError`."""
    uses = [use for leaf in leaves for use in _follow(graph, leaf, (), transposed=False)]
    # Gradients that overlap are added before they are squared, which takes equal shapes.
    operands = {(use.views, use.rule.expert_ends is None) for use in uses}
    ranges = sorted(filter(None, (_row_range(views) for views, _ in operands)))
    disjoint = len(ranges) == len(operands) and all(a[1] <= b[0] for a, b in pairwise(ranges))
    if len(operands) > 1 and not disjoint:
        raise UncoveredError("the model uses different views of the weight, which may overlap")
    return uses


def _row_range(views: Views) -> tuple[int, int] | None:
    """The range of the parameter's dimension 0 that the views stay within."""
    match views:
        case (("select", 0, index), *_):
            return index, index + 1
        case (("narrow", 0, start, length), *_):
            return start, start + length
    return None


def _follow(
    graph: Consumers, source: Node, views: Views, transposed: bool, result_nr: int = 0
) -> Iterator[Use]:
    """Walks from a parameter to its uses, through operations that only copy or rearrange it."""
    shape = result_shape(source, result_nr)
    for node, argument in graph[source]:
        name = type(node).__name__
        if node is not None and node.next_functions[argument][1] != result_nr:
            continue  # the node takes another of the source's results
        if node is None or result_dtype(node).is_complex:
            raise UncoveredError(f"{name} is complex" if node else "the model returns the weight")
        if name in _SPLITS and not transposed:
            dim, start = signed(node._saved_dim) % len(shape), 0
            for nr in range(result_count(node)):
                narrow = ("narrow", dim, start, length := result_shape(node, nr)[dim])
                yield from _follow(graph, node, (*views, narrow), transposed, nr)
                start += length
        elif 0 in result_shape(node):
            continue  # such as an expert that got no rows
        elif name in _COPIES or _keeps_the_shape(node, shape) or _adds_a_constant(node, shape):
            yield from _follow(graph, node, views, transposed)
        elif _swaps_last_dims(node, len(shape)):
            yield from _follow(graph, node, views, not transposed)
        elif not transposed and (longer := _with_view(views, node, shape)):
            yield from _follow(graph, node, longer, transposed)
        else:
            end = _broadcaster(graph, node) if name == "EmbeddingBackward0" else node
            rule = rule_for(Operand(node, shape, result_shape(end), transposed), argument)
            yield Use(end, rule, views)


def _with_view(views: Views, node: Node, shape: Shape) -> Views | None:
    """`views` followed by the node's operation, if that is a view which we can repeat."""
    name = type(node).__name__
    if name in _RESHAPES and all(view[0] == "view" for view in views):
        return (("view", result_shape(node)),)
    if name == "SliceBackward0" and node._saved_step == 1:
        dim = signed(node._saved_dim) % len(shape)
        start = slice(signed(node._saved_start or 0), None).indices(shape[dim])[0]
        return (*views, ("narrow", dim, start, result_shape(node)[dim]))
    if name == "SelectBackward0":
        dim = signed(node._saved_dim) % len(shape)
        return (*views, ("select", dim, signed(node._saved_index) % shape[dim]))
    return None


def _swaps_last_dims(node: Node, dims: int) -> bool:
    name = type(node).__name__
    if name == "PermuteBackward0":
        return dims == 2 and bool(node._saved_dims[0] % 2)
    if name == "TransposeBackward0" and dims > 1:
        swapped = {signed(dim) % dims for dim in (node._saved_dim0, node._saved_dim1)}
        return swapped == {dims - 2, dims - 1}
    return name == "TBackward0" and dims == 2


def _is_plain_sum(node: Node) -> bool:
    return type(node).__name__ == "AddBackward0" and node._saved_alpha == 1


def _keeps_the_shape(node: Node, shape: Shape) -> bool:
    """`matmul` expands and reshapes a stack of matrices, even where that changes nothing."""
    return type(node).__name__ in {"ExpandBackward0", *_RESHAPES} and result_shape(node) == shape


def _adds_a_constant(node: Node, shape: Shape) -> bool:
    """As in the `1 + weight` of some RMSNorms."""
    same_shape = _is_plain_sum(node) and result_shape(node) == shape
    return same_shape and any(source is None for source, _ in node.next_functions)


def _broadcaster(graph: Consumers, embedding: Node) -> Node:
    """The addition that broadcasts an embedding over the batch, or else the embedding itself.

    Position embeddings are looked up once for all samples, so their gradient arrives summed. At
    the addition it is still separate for each sample.
    """
    node = embedding
    while len(graph[node]) == 1:
        ((node, _),) = graph[node]
        if _is_plain_sum(node) and result_shape(node)[-1] == result_shape(embedding)[-1]:
            return node
        if type(node).__name__ not in _COPIES:
            break
    return embedding
