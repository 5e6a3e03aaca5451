"""The ranks that hold different data, and how they stay in step whatever each is doing.

Ranks differ in how much data they have and in the path that it takes, and any may raise. So no
collective is entered unannounced. A rank that needs one asks for it, in a poll that all take part
in, and all serve the winner. A rank with nothing to do keeps polling, and one that raises says so.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import sharding

_FAILED, _IDLE = -1, 1 << 62


class OtherRankError(RuntimeError):
    pass


class Ranks:
    """Those of `group`, or of a DDP or FSDP2 model, or else this process alone."""

    def __init__(self, model: nn.Module, group: Any = None) -> None:
        self._groups = _groups(model, group)
        self._device = next(model.parameters()).device
        self._services: list[Callable[[], None]] = []
        self._stopped = False
        self.rank, self.size = 0, 1
        for each in self._groups:
            self.rank = self.rank * dist.get_world_size(each) + dist.get_rank(each)
            self.size *= dist.get_world_size(each)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If one rank raises in here, all do."""
        try:
            yield
            self.meet()
        except Exception:
            if not self._stopped:
                self._reduce(torch.tensor(_FAILED), "MIN")
            raise
        finally:
            self._services.clear()

    def offer(self, service: Callable[[], None]) -> int:
        """A ticket for `ask`. All ranks offer the same, and the earliest offer wins a poll."""
        self._services.append(service)
        return len(self._services) - 1

    def ask(self, ticket: int) -> None:
        """Serves the other ranks until this service has run."""
        while self._groups and not self._stopped:
            self._stopped = True  # for good, if a collective raises
            winner = int(self._reduce(torch.tensor(ticket), "MIN"))
            if winner not in (_FAILED, _IDLE):
                self._services[winner]()
            self._stopped = winner == _FAILED
            if winner == ticket:
                return
        if self._stopped:
            raise OtherRankError("another rank raised an error, which names the cause")

    def meet(self) -> None:
        self.ask(_IDLE)

    def reduce(self, *tensors: Tensor, how: str = "SUM") -> None:
        """Combines each over the ranks, in place."""
        self.meet()
        for tensor in tensors:
            self._reduce(tensor, how)

    def each(self, own: int) -> list[int]:
        """Every rank's number."""
        if not self._groups:
            return [own]
        numbers = torch.tensor([own * (rank == self.rank) for rank in range(self.size)])
        self.reduce(numbers)
        return numbers.tolist()

    def gather(self, own: list[Any]) -> list[Any]:
        """Every rank's items, in the order of the ranks. They travel pickled."""
        self.meet()
        for group in reversed(self._groups):
            lists: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(lists, own, group)
            own = [item for items in lists for item in items]
        return own

    def _reduce(self, tensor: Tensor, how: str) -> Tensor:
        for group in self._groups:
            sharding.all_reduce(tensor, how, [group], self._carrier(group, tensor.device))
        return tensor

    def _carrier(self, group: Any, device: torch.device) -> torch.device:
        """A device that the group's back end works on: `device` if it can be."""
        kinds = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
        return next((d for d in (device, self._device) if d.type in kinds), torch.device(kinds[0]))


def _groups(model: nn.Module, group: Any) -> list[Any]:
    fsdp1 = any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules())
    if fsdp1 or any(hasattr(param, "ds_id") for param in model.parameters()):
        raise ValueError("the estimators support DDP and FSDP2, but neither FSDP1 nor ZeRO-3")
    sharded: list[Any] = [param for param in model.parameters() if sharding.is_sharded(param)]
    if not sharded:
        replicated = (
            m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)
        )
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


def deal(wanted: list[int], room: int) -> list[int]:
    """As much of what each rank wants as `room` allows, and as evenly as it can be."""
    shares = list(wanted)
    for served, rank in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[rank] = min(wanted[rank], room // (len(wanted) - served))
        room -= shares[rank]
    return shares
