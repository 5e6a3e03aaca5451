"""Finds every use of every parameter in the autograd graph.

The graph shows what module hooks miss: functional uses, tied weights and autocast's copies.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import layers

Node = Any  # torch.autograd.graph.Node, whose saved values have no static types
_COPIES = {"ToCopyBackward0", "CloneBackward0", "AliasBackward0", "AddBackward1"}
_RESHAPES = {"ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0", "UnsqueezeBackward0"}


def nodes(output: Tensor) -> dict[Node, list[tuple[Node, int]]]:
    """Each node, with the nodes that consume its result and in which of their arguments."""
    root = torch.autograd.graph.get_gradient_edge(output).node
    consumers: dict[Node, list[tuple[Node, int]]] = {root: [(None, 0)]}
    pending = [root]
    while pending:
        node = pending.pop()
        for argument, (source, _) in enumerate(node.next_functions):
            if source is not None:
                if source not in consumers:
                    pending.append(source)
                consumers.setdefault(source, []).append((node, argument))
    return consumers


def is_opaque(graph: Iterable[Node]) -> bool:
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in graph)


def shape_of(node: Node) -> tuple[int, ...]:
    """Of the node's first result."""
    return tuple(node._input_metadata[0].shape)


class Use(NamedTuple):
    """A rule that gives a parameter's per-sample gradients from those of `node`'s result."""

    node: Node
    rows: int  # the result is this many rows, and each must belong to one sample
    rule: layers.Rule
    views: tuple[tuple[Any, ...], ...]  # Tensor methods, with arguments, that lead to the operand
    shape: tuple[int, ...]  # of the result, as the model goes on to use it


def uses_by_parameter(
    graph: Mapping[Node, list[tuple[Node, int]]],
) -> dict[Tensor, list[Use] | None]:
    """For each leaf of the graph, all its uses, or None if the rules do not cover them."""
    found: dict[Tensor, list[Use] | None] = {}
    for node in graph:
        if type(node).__name__ == "AccumulateGrad":
            uses = list(_follow(graph, node, (), transposed=False))
            covered = [use for use in uses if use is not None]
            alike = len(covered) == len(uses) and len({use.views for use in covered}) == 1
            found[node.variable] = covered if alike else None
    return found


def _follow(
    graph: Mapping[Node, list[tuple[Node, int]]],
    source: Node,
    views: tuple[Any, ...],
    transposed: bool,
) -> Iterable[Use | None]:
    """Walks from a parameter through whatever only rearranges it."""
    operand = shape_of(source)
    for node, argument in graph[source]:
        name = type(node).__name__
        if node is None or node._input_metadata[0].dtype.is_complex:
            yield None
        elif 0 in shape_of(node):
            continue  # as for an expert that got no rows
        elif name in _COPIES or _adds_a_constant(node, operand):
            yield from _follow(graph, node, views, transposed)
        elif len(operand) == 2 and _transposes(node):
            yield from _follow(graph, node, views, not transposed)
        elif name in _RESHAPES and not transposed and all(view[0] == "view" for view in views):
            yield from _follow(graph, node, (("view", shape_of(node)),), transposed)
        elif name == "SliceBackward0" and not transposed and node._saved_step == 1:
            dim = layers.signed(node._saved_dim)
            start = slice(layers.signed(node._saved_start or 0), None).indices(operand[dim])[0]
            narrow = ("narrow", dim, start, shape_of(node)[dim])
            yield from _follow(graph, node, (*views, narrow), transposed)
        else:
            listener = _broadcaster(graph, node) if name == "EmbeddingBackward0" else node
            found = layers.rule_for(node, argument, operand, shape_of(listener), transposed)
            yield found and Use(listener, *found, views, _unflattened(graph, listener))


def _transposes(node: Node) -> bool:
    name = type(node).__name__
    if name == "PermuteBackward0":
        return bool(node._saved_dims[0] % 2)
    if name == "TransposeBackward0":
        return bool((node._saved_dim0 + node._saved_dim1) % 2)
    return name == "TBackward0"


def _unflattened(graph: Mapping[Node, list[tuple[Node, int]]], node: Node) -> tuple[int, ...]:
    consumer, _ = graph[node][0]
    flattened = len(shape_of(node)) == 2 and type(consumer).__name__ in _RESHAPES
    return shape_of(consumer if flattened else node)


def _adds_a_constant(node: Node, operand: tuple[int, ...]) -> bool:
    """As in the `1 + weight` of some RMSNorms."""
    return (
        type(node).__name__ == "AddBackward0"
        and node._saved_alpha == 1
        and shape_of(node) == operand
        and any(source is None for source, _ in node.next_functions)
    )


def _broadcaster(graph: Mapping[Node, list[tuple[Node, int]]], embedding: Node) -> Node:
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
