"""The fast path: every sample's gradient from one backward pass, for the weights that allow it."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import GraphExecGroup

from . import graph, probe
from .factors import Factor, accumulate
from .graph import Node, Use
from .layers import BySample
from .loop import Cotangents

log = logging.getLogger("lifelong_kernels")
Plan = dict[Tensor, list[tuple[Use, BySample]]]


class BatchedPath:
    def __init__(self, sums: Mapping[Tensor, Tensor], power: int) -> None:
        self._sums, self._power = sums, power
        self._orders: dict[Any, list[BySample | None]] = {}  # by the structure of the graph

    def add(self, output: Tensor, cotangents: Cotangents) -> list[Tensor]:
        """Adds what it can of this batch to the sums. Returns the parameters that it left out."""
        nodes = graph.nodes(output)
        if any("Checkpoint" in type(node).__name__ for node in nodes):
            return list(self._sums)  # the reentrant kind, which refuses a partial backward pass
        found = graph.uses_by_parameter(nodes)
        covered = {param: uses for param in self._sums if (uses := found.get(param))}
        opaque = graph.is_opaque(nodes)
        plan = self._plan(output, nodes, covered, opaque) if covered else {}
        rest = [param for param in self._sums if param not in plan and (opaque or param in found)]
        if rest:
            log.info("%d of %d parameters take the general path", len(rest), len(self._sums))
        for index, cotangent in enumerate(cotangents.of(slice(None)) if plan else ()):
            keep = bool(rest) or index + 1 < cotangents.passes
            self._pass(output, cotangent, cotangents.weight, plan, keep)
        return rest

    def _plan(
        self, output: Tensor, nodes: Any, covered: dict[Tensor, list[Use]], opaque: bool
    ) -> Plan:
        uses = [use for own in covered.values() for use in own]
        key = None if opaque else probe.structure(nodes, uses, len(output))
        if (orders := self._orders.get(key)) is None:
            for param in covered:
                param.grad = None
            orders, certain = probe.orders(output, uses, always=opaque)
            if certain and key is not None:
                self._orders[key] = orders
        remaining = iter(orders)
        paired = {param: [(use, next(remaining)) for use in own] for param, own in covered.items()}
        # A gradient that appeared while probing came from a use inside a Python function.
        return {
            param: pairs  # type: ignore[misc]
            for param, pairs in paired.items()
            if param.grad is None and all(order for _, order in pairs)
        }

    def _pass(
        self, output: Tensor, cotangent: Tensor, weight: float, plan: Plan, keep: bool
    ) -> None:
        factors: dict[Tensor, list[Factor]] = {param: [] for param in plan}
        waiting: dict[Node, list[tuple[Tensor, Use, BySample]]] = {}
        for param, pairs in plan.items():
            for use, order in pairs:
                waiting.setdefault(use.node, []).append((param, use, order))
        # Activation checkpointing hands out a saved tensor once for each group of readers.
        readers = GraphExecGroup()

        @torch.no_grad()
        def finish(param: Tensor) -> None:
            total = self._sums[param]
            for method, *arguments in plan[param][0][0].views:
                total = getattr(total, method)(*arguments)
            if own := factors.pop(param):
                accumulate(total, own, self._power, weight)

        def collect(node: Node, grads: tuple[Tensor | None, ...]) -> None:
            for param, use, order in waiting[node] if grads[0] is not None else ():
                with readers:
                    factors[param].append(use.rule(grads[0], order))  # type: ignore[arg-type]
                if len(factors[param]) == len(plan[param]):  # tied uses are summed before the power
                    finish(param)

        probe.listen(output, cotangent, {node: partial(collect, node) for node in waiting}, keep)
        for param in list(factors):
            finish(param)
