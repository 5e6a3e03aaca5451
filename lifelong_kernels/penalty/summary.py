"""A look at where a penalty's importance lies and how far the weights have drifted."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import shards
from .terms import Bound


class Row(NamedTuple):
    importance_share: float  # of the whole model's importance
    unprotected_share: float  # of this tensor's weights, with importance zero
    drift: float  # root mean square distance of the protected weights from the anchor


class Summary(dict[str, Row]):
    """A row for each parameter name. It prints as a table."""

    def __str__(self) -> str:
        width = max(map(len, ["parameter", *self]))
        lines = [f"{'parameter':{width}}  importance  unprotected     drift"]
        lines += [f"{n:{width}}  {a:10.1%}  {b:11.1%}  {c:8.2e}" for n, (a, b, c) in self.items()]
        return "\n".join(lines)


@torch.no_grad()
def summarize(bound: Sequence[Bound]) -> Summary:
    sums = []
    for entry in bound:
        param, importance, anchor = map(shards.local, entry[1:])
        protected = importance != 0
        gap = (
            param.to(torch.promote_types(anchor.dtype, torch.float32)) - anchor
        ).abs() * protected
        parts = (importance.real, protected, gap.square_())
        local = torch.stack([part.sum(dtype=torch.float64) for part in parts])
        sums.append(shards.Home.of(entry.param).reduce(local).tolist())
    whole = sum(importance for importance, _, _ in sums) or 1.0
    return Summary(
        (entry.name, Row(b / whole, 1 - n / (entry.param.numel() or 1), (gap / (n or 1)) ** 0.5))
        for entry, (b, n, gap) in zip(bound, sums, strict=True)
    )
