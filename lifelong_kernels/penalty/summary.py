"""A look at where a penalty's importance lies and how far the weights have drifted."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed import sharding
from .diagonal import Term, importance_of


class Row(NamedTuple):
    importance_share: float  # of the whole model's importance
    unprotected_share: float  # of this tensor's weights, with importance zero
    drift: float  # root mean square distance of the protected weights from the anchor


class Summary(dict[str, Row]):
    """A row for each parameter and running statistic, by name. It prints as a table."""

    def __str__(self) -> str:
        width = max(map(len, ["parameter", *self]))
        lines = [f"{'parameter':{width}}  importance  unprotected     drift"]
        lines += [f"{n:{width}}  {a:10.1%}  {b:11.1%}  {c:8.2e}" for n, (a, b, c) in self.items()]
        return "\n".join(lines)


@torch.no_grad()
def summarize(
    terms: Sequence[tuple[Tensor, Term, Mapping[str, Tensor]]],
    layers: Iterable[Any],
    statistics: Iterable[tuple[str, float]],
    held: bool,
) -> Summary:
    sums: list[Any] = [*layers]
    for param, term, tensors in terms:
        weight, importance, anchor = map(
            sharding.local, (param, importance_of(tensors), tensors["anchor"])
        )
        protected = importance != 0
        gap = (weight.to(torch.promote_types(anchor.dtype, torch.float32)) - anchor).abs()
        parts = (importance.real, protected, gap.mul_(protected).square_())
        local = torch.stack([part.sum(dtype=torch.float64) for part in parts])
        sums.append(
            (term.place.name, param.numel(), *sharding.ShardGroup.of(param).reduce(local).tolist())
        )
    whole = sum(row[2] for row in sums) or 1.0
    rows = {
        name: Row(b / whole, 1 - n / (size or 1), (gap / (n or 1)) ** 0.5)
        for name, size, b, n, gap in sums
    }
    return Summary(rows | {name: Row(0.0, float(not held), drift) for name, drift in statistics})
