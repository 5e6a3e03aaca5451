import torch

from .fused import FusedOptimizer, Group
from .state import STEP, Needs

_NEEDS = Needs(("exp_avg", "exp_avg_sq"), step=True)


class Adam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` with a penalty in the same pass.

    It takes torch's arguments but `amsgrad`, and `penalty`, `max_grad_norm`, `compact`, `backend`.
    """

    rule = "Adam"
    moments = _NEEDS.moments
    unsupported = ("differentiable", "amsgrad")
    required = ("lr", "betas", "eps")
    required_state = (*_NEEDS.moments, STEP)

    def needs(self, group: Group) -> Needs:
        return _NEEDS

    def settings(self, group: Group) -> Group:
        beta1, beta2 = group["betas"]
        return dict(group, beta1=beta1, beta2=beta2, decoupled=group["decoupled_weight_decay"])


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW` with a penalty in the same pass. The penalty is not decoupled."""
