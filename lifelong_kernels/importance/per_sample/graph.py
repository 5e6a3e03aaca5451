"""The autograd graph of one batch, and what its structure proves about the samples.

Dimension 0 is not always the sample: tokens are flattened, time comes first, experts see routed
rows, and samples may even mix. So the owners of the output's rows are followed back through every
operation, for every batch. No gradient is looked at, so nothing can pass by luck or fail by noise.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..._compat import autograd
from ..._compat.autograd import Node, Shape
from . import batch_dim_rules
from .sample_index import Label, Owners, RowOwners, Unowned, joined

Consumers = dict[Node, list[tuple[Node, int]]]  # who takes a node's results, in which argument


class Graph:
    def __init__(self, output: Tensor, hooked: bool) -> None:
        """`hooked`: hooks were registered while it was made, and they may change any gradient."""
        self.root = get_gradient_edge(output)
        self.shape = tuple(output.shape)
        self.consumers: Consumers = {self.root.node: [(None, 0)]}
        self.sources: dict[Node, tuple[tuple[Node, int], ...]] = {}
        self.leaves: dict[Tensor, Node] = {}
        pending: list[Node] = [self.root.node]
        while pending:
            node = pending.pop()
            if type(node).__name__ == "AccumulateGrad":
                self.leaves[node.variable] = node
                continue
            self.sources[node] = node.next_functions
            for argument, (source, _) in enumerate(self.sources[node]):
                if source is not None:
                    if source not in self.consumers:
                        pending.append(source)
                    self.consumers.setdefault(source, []).append((node, argument))
        custom = [kind for kind in set(map(type, self.sources)) if not autograd.is_builtin(kind)]
        if custom and any("NotImplemented" in node.name() for node in self.sources):
            raise ValueError(
                "the model calls an op that has no derivative, so gradients would be lost; if a "
                "layer has converted itself for inference, load the model again"
            )
        self._builtin = not (hooked or custom)
        # A custom function may use weights out of sight, or run a backward pass of its own.
        self.known = not hooked and all(map(batch_dim_rules.is_quantized_product, custom))

    @cached_property
    def reusable(self) -> bool:
        """Whether a second backward pass is sure to give what a first would."""
        return self._builtin and not any(map(autograd.is_packed, self.sources))

    def dtypes(self) -> set[torch.dtype]:
        return set(filter(None, map(autograd.dtype_of, self.sources)))


class Trace:
    """The owners of each node's results."""

    def __init__(self, graph: Graph) -> None:
        self._sources, self._samples = graph.sources, graph.shape[0]
        self._labels: dict[Node, dict[int, Label]] = {node: {} for node in graph.sources}
        self._shapes: dict[tuple[Node, int], Shape] = {}
        self.mixed = False  # samples seem to interact
        self.surely_mixed = False
        # Where samples are picked out one by one or by index, a label may claim elements that get
        # no gradient. That is safe, but two such claims can clash with no interaction behind them.
        self._rough = False
        self.lost = False  # an operation on the samples has no rule
        root = graph.root
        if root.node in self._labels:
            self._labels[root.node][root.output_nr] = Owners.along(
                graph.shape, 0, np.arange(self._samples)
            )
        # Checkpointing keeps no indices. From the first node that needs some, the trace goes on
        # during the backward pass, which recomputes them.
        self._later: list[Node] = []
        for node in _backward_order(graph):
            reads = batch_dim_rules.reads_indices(node.__class__)
            if self._later or (reads and self._is_owned(node) and autograd.is_packed(node)):
                self._later.append(node)
            else:
                self._visit(node)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Around the first backward pass."""
        later, self._later = self._later, []
        with ExitStack() as hooks:
            for node in later:
                hooks.enter_context(node.register_prehook(partial(self._visit, node)))
            yield

    def rows(self, node: Node, rows: int) -> RowOwners | None:
        """The owners of its first result, as so many rows, once the backward pass is there."""
        if not isinstance(label := self._labels[node].get(0), Owners):
            return None
        return label.of_rows(self._shape((node, 0)), rows, self._samples)

    def _is_owned(self, node: Node) -> bool:
        return any(isinstance(label, Owners) for label in self._labels[node].values())

    def _shape(self, result: tuple[Node, int]) -> Shape:
        if (shape := self._shapes.get(result)) is None:
            shape = self._shapes[result] = autograd.shape_of(*result)
        return shape

    def _visit(self, node: Node, _grads: Any = None) -> None:
        for which, label in self._labels[node].items():
            for argument, source in enumerate(self._sources[node]):
                if source[0] is None:
                    continue
                if not isinstance(label, Owners):
                    self._add(source, label)
                    continue
                result, operand = self._shape((node, which)), self._shape(source)
                if 0 not in result and 0 not in operand:  # or no gradient goes this way
                    self._rough |= len(label.ids) == 1 or batch_dim_rules.reads_indices(
                        node.__class__
                    )
                    step = batch_dim_rules.Step(
                        node, which, result, label, argument, operand, self._samples
                    )
                    self._add(source, batch_dim_rules.through(step))

    def _add(self, result: tuple[Node, int], label: Label) -> None:
        node, which = result
        self.lost |= label is Unowned.LOST
        mixed = label is Unowned.MIXED
        if (labels := self._labels.get(node)) is not None:  # a leaf needs none
            if which in labels:
                label = joined(labels[which], label, self._shape(result))
            labels[which] = label
        if mixed or label is Unowned.MIXED:
            self.mixed = True
            self.surely_mixed |= not self._rough


def _backward_order(graph: Graph) -> Iterator[Node]:
    """Each operation after all its consumers."""
    waiting = {node: len(graph.consumers[node]) for node in graph.sources}
    ready = [graph.root.node] if waiting else []
    while ready:
        yield (node := ready.pop())
        for source, _ in graph.sources[node]:
            if source in waiting:
                waiting[source] -= 1
                if not waiting[source]:
                    ready.append(source)
