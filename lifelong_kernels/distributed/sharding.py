"""Sharded tensors (DTensor, as FSDP2 makes them). Plain tensors pass through unchanged.

torch.distributed.tensor is slow to import, so it is imported only where a DTensor already exists.
"""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.dtensor import local_tensor
from .._compat.modules import module_members

local = local_tensor  # this rank's part, sharing memory with the tensor
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def is_sharded(tensor: Tensor) -> bool:
    return local(tensor) is not tensor


def full_tensor(tensor: Any) -> Tensor:
    """All of it. Every rank must call this."""
    if not is_sharded(tensor):
        return tensor
    return tensor.to(tensor.device_mesh.device_type).full_tensor()  # it may be offloaded


def sharded_like(part: Tensor, like: Any) -> Tensor:
    """The tensor, sharded as `like` is, of which `part` is this rank's part."""
    if not is_sharded(like):
        return part
    if part.device.type != like.device_mesh.device_type:  # from_local would move an offloaded part
        result = torch.empty_like(like, dtype=part.dtype)
        local(result).copy_(part)
        return result
    from torch.distributed.tensor import DTensor

    layout = {"shape": like.shape, "stride": like.stride()}  # shards may be uneven
    return DTensor.from_local(part, like.device_mesh, like.placements, **layout)


def same_sharding(a: Any, b: Any) -> bool:
    if is_sharded(a) and is_sharded(b):
        return bool(a.placements == b.placements and a.device_mesh == b.device_mesh)
    return is_sharded(a) == is_sharded(b)


def matching_shard(value: Any, like: Any) -> Tensor:
    """The elements of `value` that pair with this rank's part of `like`."""
    if type(value) is Tensor and type(like) is nn.Parameter:  # the usual case, told quickly
        return value
    if same_sharding(value, like):
        return local(value)
    if not is_sharded(like):
        return full_tensor(value)
    from torch.distributed.tensor import distribute_tensor

    split = distribute_tensor(
        full_tensor(value).detach(), like.device_mesh, like.placements, src_data_rank=None
    )
    return local(split).to(local(like).device)


class ShardGroup(NamedTuple):
    """A device, and the process groups over which a tensor there is split."""

    device: torch.device
    groups: tuple[Any, ...] = ()
    comm_device: str = (
        "cpu"  # the type of device that the groups take, which for NCCL is not the CPU
    )

    @classmethod
    def of(cls, tensor: Any) -> "ShardGroup":
        if not is_sharded(tensor):
            return cls(tensor.device)
        split = [dim for dim, how in enumerate(tensor.placements) if not how.is_replicate()]
        mesh = tensor.device_mesh
        return cls(local(tensor).device, tuple(map(mesh.get_group, split)), mesh.device_type)

    def reduce(self, value: Tensor, how: str = "SUM") -> Tensor:
        """Combines each rank's `value`, in place."""
        return all_reduce(value, how, self.groups, self.comm_device)


def all_reduce(value: Tensor, how: str, groups: Iterable[Any], comm_device: Any) -> Tensor:
    """In place, by way of `comm_device`: NCCL takes only contiguous tensors on the GPU."""
    for group in groups:
        sent = (value if value.device.type == comm_device else value.to(comm_device)).contiguous()
        dist.all_reduce(sent, getattr(dist.ReduceOp, how), group)
        if sent is not value:
            value.copy_(sent)
    return value


def by_shard_group(tensors: Iterable[Tensor]) -> dict[ShardGroup, list[int]]:
    """The positions of the tensors that can share one op call."""
    positions: dict[ShardGroup, list[int]] = {}
    for position, tensor in enumerate(tensors):
        positions.setdefault(ShardGroup.of(tensor), []).append(position)
    return positions


def sum_scalars(parts: Iterable[Tensor]) -> Tensor:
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
    while isinstance(model, replicators) or "_orig_mod" in module_members(model)[0]:
        model = next(model.children())
    return model


def strip_wrappers(name: str, *others: str) -> str:
    """A name without what torch.compile and activation checkpointing put into it."""
    return ".".join(part for part in name.split(".") if part not in (*WRAPPERS, *others))
