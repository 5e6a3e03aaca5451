"""The Python side of the native table (csrc/table), which caches a checked row for each parameter.

    work = table.collect_work(param_groups, stores)
    work.run(rule, settings, strength, backend)

lifelong_kernels/_C.pyi documents these two calls, and docs/architecture.md the terms.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..distributed import sharding
from .extension import _C

# What `Work.run` returns for a reduction; see _C.pyi.
PartialSums = list[tuple[Tensor, sharding.ShardGroup | None, Any]]


class Table(_C.Table):
    """A table for one rule. Pickling keeps only its arguments and its rounding seeds.

    Args:
        rule: The name of a rule in csrc/rules.h.
        keys: For each store, a mapping from stream names to the keys of that store's entries.
    """

    def __init__(self, rule: str, *keys: Mapping[str, str]) -> None:
        super().__init__(rule, keys)
        self._arguments = rule, *keys

    def __reduce__(self) -> Any:
        return Table, self._arguments, (None, {"rounding_seeds": self.rounding_seeds})


def _mutator(name: str) -> Any:
    """The dict method `name`, changed to drop a StateEntry's cached handles first."""
    method = getattr(dict, name)

    def change(self: "StateEntry", *args: Any, **kwargs: Any) -> Any:
        self.cached_handles = None
        return method(self, *args, **kwargs)

    return change


class StateEntry(dict[str, Any]):
    """One parameter's tensors in a store, such as one value of `optimizer.state`.

    Tables reach the tensors through `cached_handles`, which every change to the dict resets. So a
    tensor that is replaced, offloaded or released is freed at once, and its rows are rebuilt.
    """

    cached_handles: object = None

    __setitem__, __delitem__, __ior__ = map(_mutator, ("__setitem__", "__delitem__", "__ior__"))
    clear, pop, popitem = map(_mutator, ("clear", "pop", "popitem"))
    setdefault, update = map(_mutator, ("setdefault", "update"))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "cached_handles": None}


def stream_set(*names: str) -> int:
    """A bit mask of the named streams. "step", the step count, has the bit after the streams'."""
    return sum(1 << [*_C.streams, "step"].index(name) for name in names)


def sum_all_rows(sums: PartialSums) -> Tensor:
    """A reduction's total over all rows and ranks, on the device of the first row."""
    return sharding.sum_scalars(group.reduce(x) if group else x for x, group, _ in sums)


def sum_per_row(sums: PartialSums) -> dict[int, float]:
    """Each row's sum over all ranks, by the row's position. Synchronizes with the device."""
    by_position: dict[int, float] = {}
    for values, group, positions in sums:
        reduced = group.reduce(values.clone()) if group else values
        by_position.update(zip(positions, reduced.tolist(), strict=True))
    return by_position


# csrc/table looks up the rest of this file by name.

local_shard, matching_shard = sharding.local, sharding.matching_shard
shard_group_of = sharding.ShardGroup.of
increment_version = torch.autograd.graph.increment_version


def is_parameter_and_is_sharded(param: Tensor) -> tuple[bool, bool]:
    return isinstance(param, torch.nn.Parameter), sharding.is_sharded(param)


@torch.no_grad()
def writable_grad(param: Tensor, force_copy: bool) -> Tensor:
    """This rank's shard of `param.grad`, ready to be added to in place.

    A missing gradient is created as zeros. The gradient is replaced by a dense copy if it is not
    sharded like `param`, or if `force_copy` is set.
    """
    grad = param.grad
    if grad is None:
        param.grad = torch.zeros_like(param)
    elif force_copy or not sharding.same_sharding(grad, param):
        param.grad = torch.empty_like(param, dtype=grad.dtype)
        local_shard(param.grad).copy_(matching_shard(grad, param).to_dense())
    return local_shard(param.grad)
