"""Finds every use of every parameter in the autograd graph.

The graph shows what module hooks miss: functional uses, tied weights and autocast's copies.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ..._compat.autograd import Node, Shape, dtype_of, results_of, shape_of
from . import layer_rules
from .batch_dim_rules import signed
from .graph import Consumers
from .layer_rules import View

_COPIES = {"ToCopyBackward0", "CloneBackward0", "AliasBackward0", "AddBackward1"}
_SPLITS = {"SplitBackward0", "SplitWithSizesBackward0"}
_RESHAPES = {"ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0", "UnsqueezeBackward0"}


class Use(NamedTuple):
    """A rule that gives a parameter's per-sample gradients from those of `node`'s result."""

    node: Node
    rule: layer_rules.Rule
    views: tuple[View, ...]  # that lead from the parameter to the operand


def uses_of(graph: Consumers, leaves: Iterable[Node]) -> list[Use] | None:
    """All uses of the parameter behind these leaves, or None if the rules do not cover them."""
    found = [use for leaf in leaves for use in _follow(graph, leaf, (), transposed=False)]
    uses = [use for use in found if use is not None]
    return uses if len(uses) == len(found) and _same_or_disjoint(uses) else None


def _same_or_disjoint(uses: Sequence[Use]) -> bool:
    """Gradients that overlap are added before the power, which takes operands of one shape."""
    operands = {(use.views, use.rule.splits) for use in uses}
    ranges = sorted(filter(None, (_rows(views) for views, _ in operands)))
    disjoint = all(a[1] <= b[0] for a, b in pairwise(ranges))
    return len(operands) < 2 or (disjoint and len(ranges) == len(operands))


def _rows(views: tuple[View, ...]) -> tuple[int, int] | None:
    """The range of the parameter's dimension 0 that they stay within."""
    match views:
        case (("select", 0, index), *_):
            return index, index + 1
        case (("narrow", 0, start, length), *_):
            return start, start + length
    return None


def _follow(
    graph: Consumers, source: Node, views: tuple[View, ...], transposed: bool, which: int = 0
) -> Iterable[Use | None]:
    """Walks from a parameter through whatever only rearranges it."""
    operand = shape_of(source, which)
    for node, argument in graph[source]:
        name = type(node).__name__
        if node is not None and node.next_functions[argument][1] != which:
            continue  # it takes another of the source's results
        if node is None or dtype_of(node).is_complex:
            yield None
        elif name in _SPLITS and not transposed:
            dim, start = signed(node._saved_dim) % len(operand), 0
            for part in range(results_of(node)):
                narrow = ("narrow", dim, start, length := shape_of(node, part)[dim])
                yield from _follow(graph, node, (*views, narrow), transposed, part)
                start += length
        elif 0 in shape_of(node):
            continue  # as for an expert that got no rows
        elif name in _COPIES or _adds_a_constant(node, operand):
            yield from _follow(graph, node, views, transposed)
        elif _transposes(node, len(operand)):
            yield from _follow(graph, node, views, not transposed)
        elif name in _RESHAPES and not transposed and all(view[0] == "view" for view in views):
            yield from _follow(graph, node, (("view", shape_of(node)),), transposed)
        elif name == "SliceBackward0" and not transposed and node._saved_step == 1:
            dim = signed(node._saved_dim) % len(operand)
            start = slice(signed(node._saved_start or 0), None).indices(operand[dim])[0]
            narrow = ("narrow", dim, start, shape_of(node)[dim])
            yield from _follow(graph, node, (*views, narrow), transposed)
        elif name == "SelectBackward0" and not transposed:
            dim = signed(node._saved_dim) % len(operand)
            select = ("select", dim, signed(node._saved_index) % operand[dim])
            yield from _follow(graph, node, (*views, select), transposed)
        else:
            listener = _broadcaster(graph, node) if name == "EmbeddingBackward0" else node
            rule = layer_rules.rule_for(node, argument, operand, shape_of(listener), transposed)
            yield rule and Use(listener, rule, views)


def _transposes(node: Node, dims: int) -> bool:
    """Whether it swaps the last two dimensions."""
    name = type(node).__name__
    if name == "PermuteBackward0":
        return dims == 2 and bool(node._saved_dims[0] % 2)
    if name == "TransposeBackward0" and dims > 1:
        swapped = {signed(dim) % dims for dim in (node._saved_dim0, node._saved_dim1)}
        return swapped == {dims - 2, dims - 1}
    return name == "TBackward0" and dims == 2


def _adds_a_constant(node: Node, operand: Shape) -> bool:
    """As in the `1 + weight` of some RMSNorms."""
    return (
        type(node).__name__ == "AddBackward0"
        and node._saved_alpha == 1
        and shape_of(node) == operand
        and any(source is None for source, _ in node.next_functions)
    )


def _broadcaster(graph: Consumers, embedding: Node) -> Node:
    """Position embeddings are looked up once for all samples, and their gradient arrives summed.
    It is still separate at the addition that spreads them over the batch."""
    node = embedding
    while len(graph[node]) == 1:
        ((node, _),) = graph[node]
        name = type(node).__name__
        if name == "AddBackward0" and node._saved_alpha == 1:
            return node if shape_of(node)[-1] == shape_of(embedding)[-1] else embedding
        if name not in _COPIES:
            break
    return embedding
