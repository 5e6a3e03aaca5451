import torch

from .fused import FusedOptimizer, Group
from .state import Needs

_PLAIN = Needs((), step=False)
_MOMENTUM = Needs(("momentum_buffer",), step=False)
_DAMPED = Needs(("momentum_buffer",), step=True)  # the first gradient enters undamped


class SGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD` with a penalty in the same pass, stable at any strength.

    It takes all of torch's arguments, and `penalty`, `max_grad_norm`, `compact` and `backend`.
    """

    rule = "Momentum"
    moments = _MOMENTUM.moments
    stiff = True
    required = ("lr", "momentum", "dampening")

    def needs(self, group: Group) -> Needs:
        return _PLAIN if not group["momentum"] else _DAMPED if group["dampening"] else _MOMENTUM
