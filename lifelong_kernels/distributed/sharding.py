"""Sharded tensors (DTensor, as FSDP2 makes them). Plain tensors pass through unchanged.

torch.distributed.tensor is slow to import, so it is imported only where a DTensor already exists.
"""

import sys
from collections.abc import Container, Iterable, Sequence
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.dtensor import is_sharded, local_tensor
from .._compat.fsdp import compiled_wrappers

local = local_tensor  # this rank's shard, which shares memory with the tensor


def full_tensor(tensor: Any) -> Tensor:
    """The unsharded tensor, from an all-gather that every rank must call."""
    if not is_sharded(tensor):
        return tensor
    return tensor.to(tensor.device_mesh.device_type).full_tensor()  # shards may be offloaded


def sharded_like(shard: Tensor, like: Any) -> Tensor:
    """Wraps this rank's `shard` in a tensor that is sharded as `like` is."""
    if not is_sharded(like):
        return shard
    if shard.device.type != like.device_mesh.device_type:  # from_local would undo offloading
        result = torch.empty_like(like, dtype=shard.dtype)
        local(result).copy_(shard)
        return result
    from torch.distributed.tensor import DTensor

    layout = {"shape": like.shape, "stride": like.stride()}  # shards may be uneven
    return DTensor.from_local(shard, like.device_mesh, like.placements, **layout)


def same_sharding(a: Any, b: Any) -> bool:
    if is_sharded(a) and is_sharded(b):
        return bool(a.placements == b.placements and a.device_mesh == b.device_mesh)
    return is_sharded(a) == is_sharded(b)


def matching_shard(value: Any, like: Any) -> Tensor:
    """The elements of `value` that pair with this rank's shard of `like`."""
    if type(value) is Tensor and type(like) is nn.Parameter:  # a shortcut for the usual case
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
    """A shard's device, and the process groups over which its tensor is sharded."""

    device: torch.device
    groups: tuple[Any, ...] = ()
    comm_device: str = "cpu"  # the type of device that the groups communicate on

    @classmethod
    def of(cls, tensor: Any, dims: Container[int] | None = None) -> "ShardGroup":
        """With `dims`, only the groups that shard those dimensions of the tensor."""
        if not is_sharded(tensor):
            return cls(tensor.device)
        split = [
            mesh_dim
            for mesh_dim, how in enumerate(tensor.placements)
            if not how.is_replicate() and (dims is None or how.dim in dims)
        ]
        mesh = tensor.device_mesh
        return cls(local(tensor).device, tuple(map(mesh.get_group, split)), mesh.device_type)

    def reduce(self, value: Tensor, how: str = "SUM") -> Tensor:
        """All-reduces `value` in place, over the ranks that hold the shards."""
        return all_reduce(value, how, self.groups, self.comm_device)


def local_indices(tensor: Any, dims: Sequence[int]) -> Tensor | None:
    """This rank's indices into the flattened `dims` of the tensor, or None if it has them all."""
    if not ShardGroup.of(tensor, dims).groups:
        return None
    from torch.distributed.tensor import Replicate, distribute_tensor

    shape = [size if dim in dims else 1 for dim, size in enumerate(tensor.shape)]
    mesh, ways = tensor.device_mesh, tensor.placements
    ways = [Replicate() if how.is_replicate() or how.dim not in dims else how for how in ways]
    indices = torch.arange(prod(shape), device=mesh.device_type).view(shape)
    split = distribute_tensor(indices, mesh, ways, src_data_rank=None)
    return local(split).flatten().to(local(tensor).device)


def gather_along(values: Tensor, axis: int, like: Tensor, dims: Sequence[int]) -> Tensor:
    """Completes an axis of `values` that runs over `local_indices(like, dims)`, on all ranks."""
    if (indices := local_indices(like, dims)) is None:
        return values
    shape = [*values.shape]
    shape[axis] = prod(like.shape[dim] for dim in dims)
    return ShardGroup.of(like, dims).reduce(
        values.new_zeros(shape).index_copy_(axis, indices, values)
    )


def all_reduce(value: Tensor, how: str, groups: Iterable[Any], comm_device: Any) -> Tensor:
    """All-reduces in place, on `comm_device`: NCCL takes only contiguous GPU tensors."""
    for group in groups:
        sent = (value if value.device.type == comm_device else value.to(comm_device)).contiguous()
        dist.all_reduce(sent, getattr(dist.ReduceOp, how), group)
        if sent is not value:
            value.copy_(sent)
    return value


def by_shard_group(tensors: Iterable[Tensor]) -> dict[ShardGroup, list[int]]:
    """Groups the positions of `tensors` so that each group can share one all-reduce."""
    positions: dict[ShardGroup, list[int]] = {}
    for position, tensor in enumerate(tensors):
        positions.setdefault(ShardGroup.of(tensor), []).append(position)
    return positions


def sum_scalars(parts: Iterable[Tensor]) -> Tensor:
    """The sum of 0-dim tensors, on the device of the first."""
    result, *others = list(parts) or [torch.zeros((), dtype=torch.float64, device="cpu")]
    for other in others:
        result = result + other.to(result.device)
    return result


def fsdp_modules(model: nn.Module) -> list[Any]:
    """The modules that were given to FSDP2's `fully_shard`, the model's compiled wrapper too."""
    if not (fsdp := sys.modules.get("torch.distributed.fsdp")):
        return []
    modules = chain(compiled_wrappers(model), model.modules())
    return [module for module in modules if isinstance(module, fsdp.FSDPModule)]


def wait_for_offloaded_grad(param: Any) -> None:
    """For a gradient hook. Before pytorch#180666, FSDP2's `CPUOffloadPolicy` calls the hook on the
    stream that is still copying the gradient to the host."""
    if is_sharded(param) and local(param).is_cpu and param.device_mesh.device_type != "cpu":
        torch.get_device_module(param.device_mesh.device_type).current_stream().synchronize()


def reshard(model: nn.Module) -> None:
    """Puts the sharded parameters back. A forward pass with no backward leaves gathered copies."""
    for module in fsdp_modules(model):
        module.reshard()
