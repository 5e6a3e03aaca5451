"""The autograd graph of one forward pass, and the trace of the batch dimension through it.

Dimension 0 is not always the sample: tokens are flattened, time comes first, experts see routed
rows, and samples may even mix. So for every batch we follow the output's rows back through each
operation. The trace reads no gradient, so it cannot pass by luck or fail by rounding.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..._compat import autograd
from ..._compat.autograd import Node
from ..timeline import Timeline
from .batch_dim_rules import Edge, follow, is_quantized_matmul, reads_indices
from .host_indices import download_indices
from .sample_index import NoIndex, RowSamples, SampleIndex, Traced, merge

Consumers = dict[Node, list[tuple[Node, int]]]  # who takes a node's results, in which argument


class Graph:
    """It is empty if `output` depends on nothing that takes a gradient.

    Attributes:
        sources: For each operation, the nodes that made its arguments.
        leaves: The node of each leaf tensor.
        describe: Names a node, and the module that made it if the log is on.
        unsafe: Why the backward pass may do more than the graph shows, or "" if it cannot.
    """

    def __init__(self, output: Tensor, hook_ids: set[int], timeline: Timeline) -> None:
        """`hook_ids` are those of the hooks that the forward pass has registered on tensors."""
        self.describe = timeline.describe_node
        self.root = get_gradient_edge(output) if output.requires_grad else None
        self.shape = tuple(output.shape)
        pending: list[Node] = [self.root.node] if self.root else []
        self.consumers: Consumers = {node: [(None, 0)] for node in pending}
        self.sources: dict[Node, tuple[tuple[Node, int], ...]] = {}
        self.leaves: dict[Tensor, Node] = {}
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
        self._builtin = not (hook_ids or custom)
        # A custom function may use weights that are not its arguments, or run its own backward.
        self.unsafe = ""
        if unknown := {kind for kind in custom if not is_quantized_matmul(kind)}:
            first = min((n for n in self.sources if type(n) in unknown), key=autograd.sequence_nr)
            self.unsafe = f"the model calls the custom autograd function {self.describe(first)}"
            self.unsafe += ", for a backward hook" * first.name().startswith("BackwardHook")
        elif hook_ids:
            self.unsafe = f"the forward pass registers {timeline.describe_hook(min(hook_ids))}"

    @cached_property
    def reusable(self) -> bool:
        """Whether a second backward pass is sure to give what a first would."""
        return self._builtin and not any(map(autograd.has_saved_tensor_hooks, self.sources))

    def backward_order(self) -> Iterator[Node]:
        """Each operation after all its consumers."""
        waiting = {node: len(self.consumers[node]) for node in self.sources}
        ready = [self.root.node] if self.root and waiting else []
        while ready:
            yield (node := ready.pop())
            for source, _ in self.sources[node]:
                if source in waiting:
                    waiting[source] -= 1
                    if not waiting[source]:
                        ready.append(source)


class Trace:
    """The sample index of each operation's results.

    Attributes:
        mixed_at: The first operation at which samples seem to interact, or "".
        surely_mixed: Whether that interaction is certain.
        lost_at: The first operation whose batch dimension no rule could follow, or "".
    """

    def __init__(self, graph: Graph) -> None:
        self._sources, self._samples = graph.sources, graph.shape[0]
        self._traced: dict[Node, dict[int, Traced]] = {node: {} for node in graph.sources}
        self._shape, self._describe = cache(autograd.result_shape), graph.describe
        self.mixed_at, self.surely_mixed, self.lost_at = "", False, ""
        # After indexing, a sample index may claim elements that get no gradient. That is safe, but
        # two such claims can overlap although the samples do not interact.
        self._approximate = False
        if (root := graph.root) and root.node in self._traced:
            in_order = SampleIndex.along(graph.shape, 0, np.arange(self._samples))
            self._traced[root.node][root.output_nr] = in_order
        download_indices(graph.sources)
        # Activation checkpointing saves no indices. From the first node that needs some, the trace
        # continues during the backward pass, which recomputes them.
        self._deferred: list[Node] = []
        for node in graph.backward_order():
            if self._deferred or self._needs_recomputed_indices(node):
                self._deferred.append(node)
            else:
                self._visit(node)

    def finish_in_backward(self, hooks: ExitStack) -> None:
        """Has the next backward pass trace the nodes that had to wait for it."""
        while self._deferred:
            node = self._deferred.pop()
            hooks.enter_context(node.register_prehook(partial(self._visit, node)))

    def rows(self, node: Node, rows: int) -> RowSamples | None:
        """The sample of each row of the node's first result, if each of so many rows has one."""
        if not isinstance(index := self._traced[node].get(0), SampleIndex):
            return None
        return index.of_rows(self._shape(node, 0), rows, self._samples)

    def _needs_recomputed_indices(self, node: Node) -> bool:
        return (
            reads_indices(node.__class__)
            and any(isinstance(each, SampleIndex) for each in self._traced[node].values())
            and autograd.has_saved_tensor_hooks(node)
        )

    def _visit(self, node: Node, _grads: Any = None) -> None:
        for result_nr, index in self._traced[node].items():
            for argument, source in enumerate(self._sources[node]):
                if source[0] is None:
                    continue
                if isinstance(index, NoIndex):
                    self._record(node, source, index)
                    continue
                result, operand = self._shape(node, result_nr), self._shape(*source)
                if 0 not in result and 0 not in operand:  # an empty tensor passes no gradient
                    self._approximate |= len(index.ids) == 1 or reads_indices(node.__class__)
                    edge = Edge(node, result_nr, result, index, argument, operand, self._samples)
                    self._record(node, source, follow(edge))

    def _record(self, consumer: Node, source: tuple[Node, int], traced: Traced) -> None:
        node, result_nr = source
        if traced is NoIndex.LOST:
            self.lost_at = self.lost_at or self._describe(consumer)
        merged = traced
        if (results := self._traced.get(node)) is not None:  # a leaf needs no index
            if result_nr in results:
                merged = merge(results[result_nr], traced, self._shape(*source))
            results[result_nr] = merged
        if traced is NoIndex.MIXED or merged is NoIndex.MIXED:
            self.mixed_at = self.mixed_at or self._describe(consumer)
            self.surely_mixed |= not self._approximate
