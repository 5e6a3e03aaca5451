"""The ranks that hold different data, and collectives that cannot deadlock between them.

Ranks differ in how much data they have and in the path that it takes, and any rank may raise. So
every collective is announced first. The announcement is a *poll*: an all-reduce to which each rank
gives the id of the collective that it needs. All ranks then run the one with the lowest id, and
poll again. A rank with nothing to do polls `_IDLE`, and one that has raised polls `_FAILED`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import sharding

_FAILED, _IDLE = -1, 1 << 62


class OtherRankError(RuntimeError):
    """Raised on the other ranks when one rank raises."""


class Ranks:
    """The ranks of `group`, or of a DDP or FSDP2 model, or else this process alone."""

    def __init__(self, model: nn.Module, group: Any = None) -> None:
        sharding.reshard(model)  # or FSDP2 may show gathered copies, which name no mesh
        self._groups = _groups(model, group)
        self._device = next(model.parameters()).device
        self._collectives: list[Callable[[], None]] = []
        self._stopped = False
        self.rank, self.size = 0, 1
        for each in self._groups:
            self.rank = self.rank * dist.get_world_size(each) + dist.get_rank(each)
            self.size *= dist.get_world_size(each)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """A block in which, if one rank raises, all do."""
        try:
            yield
            self.barrier()
        except Exception:
            if not self._stopped:
                self._reduce(torch.tensor(_FAILED, device="cpu"), "MIN")
            raise
        finally:
            self._collectives.clear()

    def register(self, collective: Callable[[], None]) -> int:
        """Returns an id for `request`. All ranks must register the same, in the same order."""
        self._collectives.append(collective)
        return len(self._collectives) - 1

    def request(self, wanted: int) -> None:
        """Takes part in other ranks' collectives until the `wanted` one has run."""
        while self._groups and not self._stopped:
            self._stopped = True  # and it stays so if a collective raises
            winner = int(self._reduce(torch.tensor(wanted, device="cpu"), "MIN"))
            if winner not in (_FAILED, _IDLE):
                self._collectives[winner]()
            self._stopped = winner == _FAILED
            if winner == wanted:
                return
        if self._stopped:
            raise OtherRankError("another rank raised an error, and its log names the cause")

    def barrier(self) -> None:
        """Takes part in other ranks' collectives until all ranks are here."""
        self.request(_IDLE)

    def reduce(self, *tensors: Tensor, how: str = "SUM") -> None:
        """All-reduces each tensor in place. `how` names a `ReduceOp`."""
        self.barrier()
        for tensor in tensors:
            self._reduce(tensor, how)

    def gather_numbers(self, number: int) -> list[int]:
        """Every rank's number, in the order of the ranks."""
        if not self._groups:
            return [number]
        numbers = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        numbers[self.rank] = number
        self.reduce(numbers)
        return numbers.tolist()

    def gather(self, items: list[Any]) -> list[Any]:
        """Every rank's items, in the order of the ranks. They travel pickled, so a tensor among
        them must be on the CPU."""
        self.barrier()
        for group in reversed(self._groups):
            lists: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(lists, items, group)
            items = [item for each in lists for item in each]
        return items

    def _reduce(self, tensor: Tensor, how: str) -> Tensor:
        for group in self._groups:
            sharding.all_reduce(tensor, how, [group], self._comm_device(group, tensor.device))
        return tensor

    def _comm_device(self, group: Any, device: torch.device) -> torch.device:
        """A device that the group's back end works on: `device`, if that is one."""
        kinds = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
        return next((d for d in (device, self._device) if d.type in kinds), torch.device(kinds[0]))


def _groups(model: nn.Module, group: Any) -> list[Any]:
    fsdp1 = any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules())
    if fsdp1 or any(hasattr(param, "ds_id") for param in model.parameters()):
        raise ValueError("the estimators support DDP and FSDP2, but neither FSDP1 nor ZeRO-3")
    sharded: list[Any] = [param for param in model.parameters() if sharding.is_sharded(param)]
    if not sharded:
        replicated = (m for m in model.modules() if isinstance(m, DistributedDataParallel))
        return [group] if group is not None else [m.process_group for m in replicated][:1]
    mesh = sharded[0].device_mesh
    if not sharding.fsdp_modules(model) or any(
        param.device_mesh != mesh or sum(not how.is_replicate() for how in param.placements) > 1
        for param in sharded
    ):
        raise ValueError("the estimators support DDP and FSDP2, but not tensor parallelism")
    if group is not None and dist.get_world_size(group) != mesh.size():
        raise ValueError("an FSDP2 model's ranks are those of its mesh; pass no group")
    return mesh.get_all_groups()


def share_evenly(wanted: list[int], room: int) -> list[int]:
    """How many of its `wanted` samples each rank may take, if all together may take `room`."""
    shares = list(wanted)
    for served, rank in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[rank] = min(wanted[rank], room // (len(wanted) - served))
        room -= shares[rank]
    return shares
