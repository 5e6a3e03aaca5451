"""The table that `penalty.summary()` returns."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed import sharding
from .diagonal import DiagonalTerm
from .running_statistics import RunningStatistics


class Row(NamedTuple):
    """One parameter, LoRA layer or running statistic."""

    importance_share: float  # of the whole model's importance
    unprotected_share: float  # of this tensor's weights, with importance zero
    drift: float  # root mean square distance of the protected weights from the anchor
    # A low-rank term with no floor protects only some directions of a weight. The last two fields
    # then count directions, and the drift is the distance along the protected ones.


class Summary(dict[str, Row]):
    """A row for each term and running statistic, by name. It prints as a table."""

    def __str__(self) -> str:
        width = max(map(len, ["parameter", *self]))
        lines = [f"{'parameter':{width}}  importance  unprotected     drift"]
        lines += [f"{n:{width}}  {a:10.1%}  {b:11.1%}  {c:8.2e}" for n, (a, b, c) in self.items()]
        return "\n".join(lines)


@torch.no_grad()
def summarize(
    terms: Iterable[tuple[Tensor, DiagonalTerm, DiagonalTerm]],
    layer_totals: Iterable[Any],
    statistics: RunningStatistics,
) -> Summary:
    """Takes the results of `diagonal.readable` and of `totals` for the other kinds of term."""
    totals: dict[str, Any] = {name: numbers for name, *numbers in layer_totals}
    for param, term, tensors in terms:
        weight, anchor = sharding.local(param), sharding.local(tensors.anchor)
        importance = sharding.local(tensors.importance)
        protected = importance != 0
        gap = (weight.to(torch.promote_types(anchor.dtype, torch.float32)) - anchor).abs()
        summands = (importance.real, protected, gap.mul_(protected).square_())
        sums = torch.stack([summand.sum(dtype=torch.float64) for summand in summands])
        sums = sharding.ShardGroup.of(param).reduce(sums)
        _, low_rank_importance, _, _ = totals.get(term.location.name, (0, 0, 0, 0))
        importance_sum, *others = sums.tolist()
        totals[term.location.name] = param.numel(), importance_sum + low_rank_importance, *others
    all_importance = sum(row[1] for row in totals.values()) or 1.0
    rows = {
        name: Row(importance / all_importance, 1 - count / (size or 1), (gap / (count or 1)) ** 0.5)
        for name, (size, importance, count, gap) in totals.items()
    }
    free = float(not statistics.held)
    return Summary(rows | {name: Row(0.0, free, drift) for name, drift in statistics.drifts()})
