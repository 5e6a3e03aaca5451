"""Data-parallel models. Each rank works alone on a whole model, and the sums meet at the end.

No collective runs in between, so the ranks may have any amount of data each.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import shards


class Replicas:
    """The ranks that hold different data: `group`, or those of a DDP or FSDP2 model."""

    def __init__(self, model: nn.Module, group: Any) -> None:
        self.groups = [] if group is None else [group]
        self.device = next(model.parameters()).device
        sharded: Any = next((p for p in model.parameters() if shards.is_sharded(p)), None)
        if sharded is not None:
            if not shards.fsdp_modules(model) or len(shards.Home.of(sharded).groups) > 1:
                raise ValueError("the estimators support DDP and FSDP2, but not tensor parallelism")
            self.groups = self.groups or sharded.device_mesh.get_all_groups()
            self.device = torch.device(sharded.device_mesh.device_type)  # shards may be offloaded
        for module in model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                self.groups = self.groups or [module.process_group]
        self.rank, self.size = 0, 1
        for each in self.groups:
            self.rank = self.rank * dist.get_world_size(each) + dist.get_rank(each)
            self.size *= dist.get_world_size(each)

    def reduce(self, tensor: Tensor, how: str = "SUM") -> Tensor:
        return shards.Home(tensor.device, tuple(self.groups)).reduce(tensor, how)

    def count(self, own: int, how: str = "SUM") -> int:
        return int(self.reduce(torch.tensor(own, device=self.device), how)) if self.groups else own

    def share(self, total: int) -> int:
        return total // self.size + (self.rank < total % self.size)


def _is_fsdp_hook(hook: Callable[..., Any]) -> bool:
    return str(getattr(hook, "func", hook).__module__).startswith("torch.distributed.fsdp")


def gather(model: nn.Module, undo: ExitStack) -> dict[Tensor, Tensor]:
    """Until `undo` closes, an FSDP2 model is a plain one. Returns each parameter's stand-in."""
    stand_ins: dict[Tensor, Tensor] = {}
    for module in model.modules() if shards.fsdp_modules(model) else ():
        for name, param in module._parameters.items():
            if param is not None and shards.is_sharded(param):
                if param not in stand_ins:
                    full = shards.whole(param.detach().to(param.device_mesh.device_type))  # type: ignore[attr-defined]
                    stand_ins[param] = nn.Parameter(full, param.requires_grad)
                module._parameters[name] = stand_ins[param]  # type: ignore[assignment]
                undo.callback(module._parameters.__setitem__, name, param)
        for attribute in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = getattr(module, attribute)
            others = type(hooks)(
                (key, hook) for key, hook in hooks.items() if not _is_fsdp_hook(hook)
            )
            setattr(module, attribute, others)
            undo.callback(setattr, module, attribute, hooks)
    return stand_ins
