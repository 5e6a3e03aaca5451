"""Sharded tensors (DTensor, as FSDP2 makes them). Plain tensors pass through unchanged.

torch.distributed.tensor is slow to import, so it is imported only where a DTensor already exists.
"""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Tensor:
    """This rank's part, sharing memory with `tensor`."""
    return getattr(tensor, "_local_tensor", tensor)


def whole(tensor: Any) -> Tensor:
    """All of it. Every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def sharded_like(part: Tensor, like: Any) -> Tensor:
    """The tensor, sharded as `like` is, of which `part` is this rank's part."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor

    layout = {"shape": like.shape, "stride": like.stride()}  # shards may be uneven
    return DTensor.from_local(part, like.device_mesh, like.placements, **layout)


def same_sharding(a: Any, b: Any) -> bool:
    if is_sharded(a) and is_sharded(b):
        return bool(a.placements == b.placements and a.device_mesh == b.device_mesh)
    return is_sharded(a) == is_sharded(b)


def part_for(value: Any, like: Any) -> Tensor:
    """The elements of `value` that pair with this rank's part of `like`."""
    if same_sharding(value, like):
        return local(value)
    if not is_sharded(like):
        return whole(value)
    from torch.distributed.tensor import distribute_tensor

    return local(
        distribute_tensor(whole(value), like.device_mesh, like.placements, src_data_rank=None)
    )


class Home(NamedTuple):
    """A device, and the process groups over which a tensor there is split."""

    device: torch.device
    groups: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: Any) -> "Home":
        if not is_sharded(tensor):
            return cls(tensor.device, ())
        split = [dim for dim, how in enumerate(tensor.placements) if not how.is_replicate()]
        return cls(local(tensor).device, tuple(map(tensor.device_mesh.get_group, split)))

    def reduce(self, value: Tensor, how: str = "SUM") -> Tensor:
        """Combines each rank's `value`, in place."""
        for group in self.groups:
            dist.all_reduce(value, getattr(dist.ReduceOp, how), group)
        return value


def by_home(tensors: Iterable[Tensor]) -> dict[Home, list[int]]:
    """The positions of the tensors that can share one op call."""
    homes: dict[Home, list[int]] = {}
    for position, tensor in enumerate(tensors):
        homes.setdefault(Home.of(tensor), []).append(position)
    return homes


def total(parts: Iterable[Tensor]) -> Tensor:
    """The sum of 0-dim tensors, on the device of the first."""
    result, *others = list(parts) or [torch.zeros((), dtype=torch.float64)]
    for other in others:
        result = result + other.to(result.device)
    return result


def fsdp_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for m in model.modules() if isinstance(m, fsdp.FSDPModule)] if fsdp else []


def reshard(model: nn.Module) -> None:
    """After a forward pass alone, FSDP2 shows gathered copies in place of the parameters."""
    for module in fsdp_modules(model):
        module.reshard()


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP, DataParallel and torch.compile."""
    replicators = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    while isinstance(model, replicators) or "_orig_mod" in model._modules:
        model = next(model.children())
    return model
