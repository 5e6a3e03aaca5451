"""Folds a new task into the diagonal terms. A sum of quadratics is one quadratic and a constant."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._native import buffers
from .._native.extension import _C
from .._native.table import Table, sum_per_row
from ..distributed import sharding
from ..importance.spectrum import DIRECTIONS
from ..optim.protocols import TERM_STREAMS, PenaltyLike
from .diagonal import DiagonalTerms, first_invalid_row
from .names import Names

_MIXABLE = {torch.float32, torch.bfloat16, torch.float16}  # the kernel reads any pair of these


def read_importance(
    importance: Mapping[str, Any], names: Names
) -> tuple[dict[Tensor, Tensor], dict[Tensor, Any], dict[Any, Any]]:
    """Checks the argument of `consolidate`.

    Returns this rank's shard of each diagonal importance, each low-rank entry after its name, and
    each LoRA layer's name and factors. A weight's diagonal importance replaces its low-rank entry.
    """
    shards, low_rank, factors = dict[Tensor, Tensor](), dict[Tensor, Any](), {}
    for name, value in importance.items():
        if isinstance(value, dict) and DIRECTIONS not in value:
            factors[names.find_layer(name, "importance")] = name, value
            continue
        param = names.find(name, "importance")
        if param in (low_rank if isinstance(value, dict) else shards):
            raise ValueError(f"importance names one parameter twice, once as {name!r}")
        if isinstance(value, dict):
            low_rank[param] = name, value
            continue
        if not isinstance(value, Tensor) or value.is_complex():
            raise TypeError(f"importance[{name!r}] must be a real tensor")
        if value.shape != param.shape:
            raise ValueError(
                f"importance[{name!r}] has shape {tuple(value.shape)} but the parameter has "
                f"{tuple(param.shape)}"
            )
        dense = value.to_dense() if value.is_sparse else value
        shards[param] = sharding.matching_shard(dense, param)
    return shards, {p: entry for p, entry in low_rank.items() if p not in shards}, factors


def mean(additions: Mapping[Tensor, Any]) -> float:
    """The mean of all elements of these importances, over all ranks."""
    params, total = [*additions], 0.0
    for group, positions in sharding.by_shard_group(params).items():
        shards = (additions[params[position]] for position in positions)
        sums = [b.sum(dtype=torch.promote_types(b.dtype, torch.float32)) for b in shards]
        total += group.reduce(torch.stack([s.to(group.device) for s in sums]).double().sum()).item()
    return total / (sum(param.numel() for param in params) or 1)


def _is_readable(addition: Tensor, param: Tensor) -> bool:
    weight = sharding.local(param)
    mixable = addition.dtype is weight.dtype or {addition.dtype, weight.dtype} <= _MIXABLE
    return mixable and addition.stride() == weight.stride() and addition.device == weight.device


def _copy_importance(target: Tensor, source: Tensor) -> Tensor:
    """The real and the imaginary part of a complex weight get the same importance."""
    return target.copy_(source).mul_(1 + 1j) if target.is_complex() else target.copy_(source)


class Fold:
    """One task's fold. Making it does every check and allocation, so that `run` cannot fail.

    Importances that the kernel cannot read as they are pass through one scratch tensor in turn.

    Args:
        additions: Each parameter's new importance, or None for just the uniform one.
        constants: Parameters whose new importance is this one number, with no uniform one added.
            Those that the task leaves out have 0, if their terms decay or move all the same.
        seed: Rounds stochastically with this seed, or to nearest if it is 0.
    """

    def __init__(
        self,
        table: Table,
        terms: DiagonalTerms,
        additions: Mapping[Tensor, Tensor | None],
        constants: Mapping[Tensor, float],
        penalty: PenaltyLike,
        seed: int,
    ) -> None:
        self._terms, self._backend, self._stochastic = terms, penalty.backend, bool(seed)
        self._constants = {id(param): term.constant for param, term in terms.items()}
        if seed:
            table.rounding_seeds = [(seed << 20) + row & 0xFFFFFFFF for row in range(len(terms))]
        staged = {p: b for p, b in additions.items() if b is not None and not _is_readable(b, p)}
        direct = {p: b for p, b in additions.items() if not staged or p not in staged}
        for param in [*staged]:
            # For a weight with gaps, the table would copy the scratch tensor before it is filled.
            if (weight := sharding.local(param)).stride() != buffers.dense_strides(weight):
                copy = weight.new_empty(weight.shape, dtype=buffers.state_dtype(param, False))
                direct[param] = _copy_importance(copy, staged.pop(param))
        groups = [{"params": [*direct]}, *({"params": [param]} for param in constants)]
        values, self._uniforms = [*direct.values(), *[None] * len(constants)], [*constants.values()]
        work = table.collect_work(groups, (terms,), penalty.prepare_rows, None, values)
        self._calls: list[tuple[list[Tensor], _C.Work, Any]] = [([*direct, *constants], work, None)]

        scratch: dict[torch.device, Tensor] = {}
        for param in sorted(staged, key=Tensor.numel, reverse=True):
            weight, dtype = sharding.local(param), buffers.state_dtype(param, compact=False)
            device, size = weight.device, weight.numel() * dtype.itemsize
            if size >= len(scratch.get(device, ())):
                scratch[device] = buffers.allocate_bytes(size + 16 - size % 16, device)
            view = scratch[device].view(dtype).as_strided(weight.shape, weight.stride())
            single = Table("Fold", TERM_STREAMS)
            single.rounding_seeds = [first - len(self._calls) for first in table.rounding_seeds[:1]]
            groups = [{"params": [param]}]
            work = single.collect_work(groups, (terms,), penalty.prepare_rows, None, [view])
            self._calls.append(([param], work, (view, staged[param])))

        for params, work in self._each_call():
            if invalid := first_invalid_row(work, self._backend):
                name = terms[params[invalid[0]]].location.name
                raise ValueError(
                    f"the parameter {name!r} contains NaN or inf"
                    if invalid[1]
                    else f"importance[{name!r}] contains NaN, inf or a negative number"
                )

    def _each_call(self) -> Iterator[tuple[list[Tensor], _C.Work]]:
        for params, work, staging in self._calls:
            if staging:
                _copy_importance(*staging)
            yield params, work

    def run(self, decay: float, online: bool, uniform: float) -> None:
        """Folds in place. A second call only completes an interrupted first one."""
        groups = [
            {"decay": decay, "online": online, "uniform": u} for u in (uniform, *self._uniforms)
        ]
        kept = 0.0 if online else decay
        options: Any = {"stochastic": self._stochastic, "per_row": True}
        sums = [
            (params, work.run("Fold", groups, 0.0, self._backend, **options))
            for params, work in self._each_call()
        ]
        for params, by_row in sums:  # after all the launches, as this waits for the device
            for row, constant in sum_per_row(by_row).items():
                param = params[row]
                self._terms[param].constant = kept * self._constants[id(param)] + constant
