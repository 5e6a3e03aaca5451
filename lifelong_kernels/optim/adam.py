from typing import Any

import torch

from .. import ops
from .base import FusedOptimizer, Group
from .state import STEP, Needs

_NEEDS = Needs(("exp_avg", "exp_avg_sq"), step=True)


class Adam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` with a penalty in the same pass.

    It takes torch's arguments but `amsgrad`, and `penalty`, `max_grad_norm`, `compact`, `backend`.
    """

    op = ops.registry.apply_adam_
    moments = _NEEDS.moments
    unsupported = ("differentiable", "amsgrad")
    required = ("lr", "betas", "eps")
    required_state = (*moments, STEP)

    def needs(self, group: Group) -> Needs:
        return _NEEDS

    def settings(self, group: Group) -> tuple[Any, ...]:
        return (
            *(group["lr"], *group["betas"], group["eps"], group["weight_decay"]),
            *(float(group["decoupled_weight_decay"]), float(group["maximize"])),
        )


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW` with a penalty in the same pass. The penalty is not decoupled."""
