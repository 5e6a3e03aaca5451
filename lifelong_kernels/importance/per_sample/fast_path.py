"""The fast path: every sample's gradient from one backward pass, for the weights that allow it."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from ..._compat.autograd import Node
from ...execution.weights import Sums, Weights
from ..batches import Batch
from ..cotangents import Objective
from ..passes import Run
from .factors import Factor, accumulate
from .layer_rules import View
from .weight_uses import Use, uses_of

_Factors = dict[tuple[tuple[View, ...], int], list[Factor]]  # by operand, and by set of samples


def add(
    sums: Sums, power: int, batch: Batch, objective: Objective, weights: Weights
) -> list[Tensor]:
    """Adds what it can of this batch to the sums. Returns the parameters that it left out."""
    if batch.size == 1 or not batch.traced:
        return weights.params
    run = batch.whole()
    plan, left_out = _Plan(run, weights), None
    if plan.uses:
        cotangents = objective(run)
        for each in cotangents.aimed(run, batch.whole):
            plan = plan if each is plan.run else _Plan(each, weights)
            failed = _Pass(plan, sums, power, cotangents.weight).run()
            if left_out not in (None, failed):
                raise RuntimeError("the model takes another path each time it runs on a batch")
            left_out = failed
    return [param for param in weights.params if param in (left_out or plan.uncovered)]


class _Plan:
    """The uses of each parameter that the rules cover."""

    def __init__(self, run: Run, weights: Weights) -> None:
        assert run.graph is not None
        self.run, graph = run, run.graph
        self.uses: dict[Tensor, list[Use]] = {}
        self.uncovered: set[Tensor] = set()
        for param, leaves in weights.leaves.items():
            if nodes := [graph.leaves[leaf] for leaf in leaves if leaf in graph.leaves]:
                if (uses := uses_of(graph.consumers, nodes)) is None:
                    self.uncovered.add(param)
                elif uses:
                    self.uses[param] = uses


class _Pass:
    """A parameter is added once all its uses are in, and only if the rows of each had owners."""

    def __init__(self, plan: _Plan, sums: Sums, power: int, weight: float) -> None:
        self._plan, self._sums, self._power, self._weight = plan, sums, power, weight
        self._failed = set(plan.uncovered)
        self._awaited = {param: len(uses) for param, uses in plan.uses.items()}
        self._operands = {p: Counter(use.views for use in uses) for p, uses in plan.uses.items()}
        self._factors: dict[Tensor, _Factors] = {}

    def run(self) -> set[Tensor]:
        """Returns the parameters that it left out."""
        at: dict[Node, list[tuple[Tensor, Use]]] = {}
        for param, uses in self._plan.uses.items():
            for use in uses:
                at.setdefault(use.node, []).append((param, use))
        listeners = {node: partial(self._collect, own) for node, own in at.items()}
        self._plan.run.listen(dict(listeners), self._finish)
        return self._failed

    @torch.no_grad()
    def _collect(self, uses: list[tuple[Tensor, Use]], grads: tuple[Tensor | None, ...]) -> None:
        for param, use in uses:
            self._awaited[param] -= 1
            if grads[0] is not None and param not in self._failed:
                self._take(param, use, grads[0])
            if not self._awaited[param]:
                self._finish([param])

    def _take(self, param: Tensor, use: Use, grad: Tensor) -> None:
        rows = self._plan.run.trace.rows(use.node, use.rule.rows)
        if rows is None:
            self._failed.add(param)
            return
        uses, own = self._plan.uses[param], self._factors.setdefault(param, {})
        # Uses of one operand are added sample by sample, so they must arrange the samples alike.
        apart = self._operands[param][use.views] == 1
        for views, factors in use.rule.pieces(grad, partial(rows.by_sample, apart)):
            for samples, factor in enumerate(factors):
                own.setdefault(((*use.views, *views), samples), []).append(factor)
            if len(uses) == 1:  # so that one expert's factors exist at a time
                self._add(param, own)

    @torch.no_grad()
    def _finish(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if (own := self._factors.pop(param, None)) and param not in self._failed:
                self._add(param, own)

    def _add(self, param: Tensor, own: _Factors) -> None:
        while own:
            (views, _), factors = own.popitem()
            total = self._sums[param]
            for method, *arguments in views:
                total = getattr(total, method)(*arguments)
            accumulate(total, factors, self._power, self._weight)
