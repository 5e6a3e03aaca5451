"""Adds the powers of per-sample gradients to the sums, from hooks in one backward pass."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..._compat.autograd import Node
from ...execution.weights import Sums
from ..batches import Batch
from ..passes import ForwardPass, Objective
from .factors import Factor, accumulate
from .layer_rules import UncoveredError
from .weight_uses import Use, Views, uses_of


def add(
    sums: Sums, power: int, batch: Batch, objective: Objective, params: Sequence[Tensor]
) -> dict[Tensor, str]:
    """Adds this batch to the sums of `params`. Returns those that it left out, with the reasons."""
    plan, left_out = None, dict[Tensor, str]()
    for run in batch.backward_passes(objective, whole=True):
        plan = plan if plan and run is plan.run else _Plan(run, params, sums, power)
        failed = plan.backward()
        if run.index and failed.keys() != left_out.keys():
            raise RuntimeError(
                "the model runs different operations each time that it runs on the same batch; "
                "make it deterministic, or pass batches of one sample"
            )
        left_out = failed
    return left_out


class _Plan:
    """The uses of the parameters in one forward pass, and the hooks that serve them."""

    def __init__(self, run: ForwardPass, params: Sequence[Tensor], sums: Sums, power: int) -> None:
        self.run, self._sums, self._power = run, sums, power
        self.uses: dict[Tensor, list[Use]] = {}
        self.uncovered: dict[Tensor, str] = {}
        # Factors wait here for a parameter's other uses, by operand and by group of samples.
        self._waiting: dict[Tensor, dict[tuple[Views, int], list[Factor]]] = defaultdict(dict)
        self._trace = run.trace
        for param in params:
            try:
                if uses := uses_of(run.graph.consumers, run.leaf_nodes(param)):
                    self.uses[param] = uses
            except UncoveredError as reason:
                self.uncovered[param] = str(reason)

    def backward(self) -> dict[Tensor, str]:
        """Runs one backward pass. Returns the parameters that it left out."""
        self._failed = dict(self.uncovered)
        self._remaining = {param: len(uses) for param, uses in self.uses.items()}
        self._operands = Counter((p, use.views) for p, uses in self.uses.items() for use in uses)
        by_node: dict[Node, list[tuple[Tensor, Use]]] = defaultdict(list)
        for param, uses in self.uses.items():
            for use in uses:
                by_node[use.node].append((param, use))
        hooks = {node: partial(self._on_gradient, uses) for node, uses in by_node.items()}
        self.run.backward_to_nodes(hooks, self._flush)
        return self._failed

    @torch.no_grad()
    def _on_gradient(self, uses: list[tuple[Tensor, Use]], grads: Any) -> None:
        for param, use in uses:
            self._remaining[param] -= 1
            if grads[0] is not None and param not in self._failed:
                self._apply_rule(param, use, grads[0])
            if not self._remaining[param]:
                self._flush([param])

    def _apply_rule(self, param: Tensor, use: Use, grad: Tensor) -> None:
        rows = self._trace.rows(use.node, use.rule.rows)
        if rows is None:
            self._failed[param] = (
                f"the rows of {use.node.name()} do not each belong to one sample, as when a layer "
                "runs once for the whole batch"
            )
            return
        operands: list[tuple[Views, slice | None]] = [(use.views, None)]
        if use.rule.expert_ends:
            ranges = enumerate(pairwise([0, *use.rule.expert_ends()]))
            operands = [((*use.views, ("select", 0, n)), slice(*ends)) for n, ends in ranges]
        # Uses of one operand are added sample by sample, so they must all group the samples alike.
        in_groups = self._operands[param, use.views] == 1
        for views, row_range in operands:
            for group, by_sample in enumerate(rows.by_sample(in_groups, row_range)):
                factors = self._waiting[param].setdefault((views, group), [])
                factors.append(use.rule.factor(grad, by_sample))
            if len(self.uses[param]) == 1:  # so that only one expert's factors exist at a time
                self._flush([param])

    @torch.no_grad()
    def _flush(self, params: Iterable[Tensor]) -> None:
        for param in params:
            waiting = self._waiting.pop(param, None)
            while waiting and param not in self._failed:
                (views, _), factors = waiting.popitem()
                total = self._sums[param]
                for method, *arguments in views:
                    total = getattr(total, method)(*arguments)
                accumulate(total, factors, self._power, self.run.scale)
