"""A new task's importance: read, checked, and folded into the terms."""

from collections.abc import Callable, Mapping
from math import isnan
from typing import Any

import torch
from torch import Tensor

from .._native import buffers, table
from .._native.extension import _C
from .._native.table import Table
from ..distributed import sharding
from .diagonal import STREAMS, Terms
from .names import Names

_MIXABLE = {torch.float32, torch.bfloat16, torch.float16}


def read(
    importance: Mapping[str, Any], names: Names
) -> tuple[dict[Tensor, Tensor], dict[Any, Any]]:
    """This rank's part of each tensor, by its parameter, and the named factors of each layer."""
    found, factors = dict[Tensor, Tensor](), {}
    for count, (name, tensor) in enumerate(importance.items(), 1):
        if isinstance(tensor, dict):
            factors[names.find_layer(name, "importance")] = name, tensor
            continue
        param = names.find(name, "importance")
        if not isinstance(tensor, Tensor) or tensor.is_complex():
            raise TypeError(f"importance[{name!r}] must be a real tensor")
        if tensor.shape != param.shape:
            raise ValueError(
                f"importance[{name!r}] has shape {tuple(tensor.shape)} but the parameter has "
                f"{tuple(param.shape)}"
            )
        found[param] = sharding.matching_shard(
            tensor.to_dense() if tensor.is_sparse else tensor, param
        )
        if len(found) + len(factors) < count:
            raise ValueError(f"importance names one parameter twice, once as {name!r}")
    return found, factors


def mean(additions: Mapping[Tensor, Any]) -> float:
    """Over all their elements, on all ranks."""
    params, total = [*additions], 0.0
    for home, positions in sharding.by_shard_group(params).items():
        parts = (additions[params[position]] for position in positions)
        sums = [b.sum(dtype=torch.promote_types(b.dtype, torch.float32)) for b in parts]
        total += home.reduce(torch.stack([s.to(home.device) for s in sums]).double().sum()).item()
    return total / (sum(param.numel() for param in params) or 1)


def first_fault(work: _C.Work, backend: str) -> tuple[int, bool] | None:
    """The first row that CountInvalid objects to on any rank, and whether for its weight."""
    if table.sum_all_rows(work.run("CountInvalid", [], 0.0, backend)).item() == 0:
        return None
    sums = table.sum_per_row(work.run("CountInvalid", [], 0.0, backend, per_row=True))
    return next((position, isnan(count)) for position, count in sums.items() if count != 0)


def _needs_converting(addition: Tensor, param: Tensor) -> bool:
    own = sharding.local(param)
    readable = addition.dtype is own.dtype or {addition.dtype, own.dtype} <= _MIXABLE
    return not (readable and addition.stride() == own.stride() and addition.device == own.device)


class Fold:
    """Every check and allocation comes first, so that `run` has nothing left to fail on.

    Importances that the kernel cannot read as they are pass through one scratch tensor in turn.
    """

    def __init__(
        self,
        rows: Table,
        terms: Terms,
        additions: Mapping[Tensor, Tensor | None],
        others: list[Tensor],
        prepare: Callable[..., None],
    ) -> None:
        odd = {p: b for p, b in additions.items() if b is not None and _needs_converting(b, p)}
        direct = {p: b for p, b in additions.items() if p not in odd} if odd else dict(additions)
        # Beside a weight with gaps, the table would copy the scratch tensor before it is filled.
        for param in [
            p for p in odd if (own := sharding.local(p)).stride() != buffers.dense_strides(own)
        ]:
            addition = odd.pop(param).to(
                sharding.local(param).device, buffers.state_dtype(param, compact=False)
            )
            direct[param] = addition * (1 + 1j) if param.is_complex() else addition
        groups = [{"params": [*direct]}, {"params": others}]
        work = rows.collect_work(
            groups, (terms,), prepare, None, [*direct.values(), *[None] * len(others)]
        )
        self._steps: list[tuple[list[Tensor], _C.Work, Any]] = [([*direct, *others], work, None)]

        scratch: dict[torch.device, Tensor] = {}
        for param in sorted(odd, key=Tensor.numel, reverse=True):
            own, dtype = sharding.local(param), buffers.state_dtype(param, compact=False)
            if (size := own.numel() * dtype.itemsize) >= len(scratch.get(own.device, ())):
                scratch[own.device] = buffers.allocate_bytes(size + 16 - size % 16, own.device)
            view = scratch[own.device].view(dtype).as_strided(own.shape, buffers.dense_strides(own))
            single = Table("Fold", STREAMS)
            single.rounding_seeds = (
                [rows.rounding_seeds[0] - len(self._steps)] if rows.rounding_seeds else []
            )
            work = single.collect_work([{"params": [param]}], (terms,), prepare, None, [view])
            self._steps.append(([param], work, (view, odd[param])))

    def _each_step(self) -> Any:
        for params, work, conversion in self._steps:
            if conversion:
                view, source = conversion
                # Both parts of a complex weight get the importance.
                view.copy_(source).mul_(1 + 1j) if view.is_complex() else view.copy_(source)
            yield params, work

    def check(self, terms: Terms, backend: str) -> None:
        for params, work in self._each_step():
            if fault := first_fault(work, backend):
                name = terms[params[fault[0]]].place.name
                raise ValueError(
                    f"the parameter {name!r} contains NaN or inf"
                    if fault[1]
                    else f"importance[{name!r}] contains NaN, inf or a negative number"
                )

    def run(
        self, settings: dict[str, Any], backend: str, stochastic: bool
    ) -> list[tuple[list[Tensor], table.PartialSums]]:
        """Returns what is left over in each row. A second call only finishes the first."""
        groups = [settings, {**settings, "uniform": 0.0}]
        return [
            (params, work.run("Fold", groups, 0.0, backend, stochastic=stochastic, per_row=True))
            for params, work in self._each_step()
        ]
