"""`SGD`, with momentum or Nesterov momentum."""

import torch

from .fused import FusedOptimizer
from .protocols import Group
from .state import Needs

_PLAIN = Needs((), step=False)
_MOMENTUM = Needs(("momentum_buffer",), step=False)
_DAMPED = Needs(("momentum_buffer",), step=True)  # the first step is not damped


class SGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD` with a penalty's gradient added in the same pass, stable at any strength.

    Args:
        params: The parameters, or groups of them.
        *args, **kwargs: Those of `torch.optim.SGD`: `lr`, `momentum`, `nesterov` and so on.
        penalty: An `lk.Penalty`. Its gradient joins each step, after clipping and weight decay.
        max_grad_norm: Clips the loss's gradient as `clip_grad_norm_` would, without writing to it.
            `optimizer.grad_norm` is then the norm before clipping.
        compact: True keeps the state in bfloat16, and "8bit" in 8 bits. Both round stochastically.
        backend: "native" (C++ or CUDA), "triton", or "auto" for whichever can run.

    Raises:
        ValueError: For an invalid setting, or `differentiable=True`.
        TypeError: If `penalty` is no `lk.Penalty`.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> penalty = lk.Penalty(model, strength=10.0)
        >>> penalty.consolidate(1.0)
        >>> optimizer = lk.SGD(model.parameters(), 0.1, 0.9, nesterov=True, penalty=penalty)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
    """

    rule = "Momentum"
    moments = _MOMENTUM.moments
    needs_curvature_bound = True
    required_settings = ("lr", "momentum", "dampening")

    def needs(self, group: Group) -> Needs:
        return _PLAIN if not group["momentum"] else _DAMPED if group["dampening"] else _MOMENTUM
