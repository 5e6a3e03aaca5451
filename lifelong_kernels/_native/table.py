"""The door to the native table (csrc/table), which keeps a checked row for each parameter."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..distributed import sharding
from .extension import _C

PartialSums = list[tuple[Tensor, sharding.ShardGroup | None, Any]]


class Table(_C.Table):
    """Rows for one rule. `keys` says, for each store, what its entries call each stream."""

    def __init__(self, rule: str, *keys: Mapping[str, str]) -> None:
        super().__init__(rule, keys)
        self._arguments = rule, *keys

    def __reduce__(self) -> Any:
        return Table, self._arguments, (None, {"rounding_seeds": self.rounding_seeds})


def _ends_lease(name: str) -> Any:
    method = getattr(dict, name)

    def change(self: "StateEntry", *args: Any, **kwargs: Any) -> Any:
        self.cached_handles = None
        return method(self, *args, **kwargs)

    return change


class StateEntry(dict[str, Any]):
    """A parameter's tensors. Tables refer to them under a lease that ends when the entry changes
    or dies, so a tensor that is replaced, offloaded or released is freed at once."""

    cached_handles: object = None

    __setitem__, __delitem__, __ior__ = map(_ends_lease, ("__setitem__", "__delitem__", "__ior__"))
    clear, pop, popitem = map(_ends_lease, ("clear", "pop", "popitem"))
    setdefault, update = map(_ends_lease, ("setdefault", "update"))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "cached_handles": None}


def stream_set(*names: str) -> int:
    """A bit for each of these streams. The count of steps comes after the last."""
    return sum(1 << [*_C.streams, "step"].index(name) for name in names)


def sum_all_rows(sums: PartialSums) -> Tensor:
    """The sum over all rows and ranks, on the device of the first row."""
    return sharding.sum_scalars([home.reduce(value) if home else value for value, home, _ in sums])


def sum_per_row(sums: PartialSums) -> dict[int, float]:
    """Each row's sum over all ranks, by its position. It waits for the device."""
    found: dict[int, float] = {}
    for values, home, positions in sums:
        whole = home.reduce(values.clone()) if home else values
        found.update(zip(positions, whole.tolist(), strict=True))
    return found


# What follows is called from csrc/table.

local_shard, matching_shard, shard_group_of = (
    sharding.local,
    sharding.matching_shard,
    sharding.ShardGroup.of,
)
increment_version = torch.autograd.graph.increment_version


def is_parameter_and_is_sharded(param: Tensor) -> tuple[bool, bool]:
    return isinstance(param, torch.nn.Parameter), sharding.is_sharded(param)


@torch.no_grad()
def writable_grad(param: Tensor, fresh: bool) -> Tensor:
    """This rank's part of `.grad`, which is first made to exist and to be sharded like `param`.
    With `fresh`, it is moved to dense memory of its own."""
    grad = param.grad
    if grad is None:
        param.grad = torch.zeros_like(param)
    elif fresh or not sharding.same_sharding(grad, param):
        param.grad = torch.empty_like(param, dtype=grad.dtype)
        local_shard(param.grad).copy_(matching_shard(grad, param).to_dense())
    return local_shard(param.grad)
