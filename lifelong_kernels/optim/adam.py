"""`Adam` and `AdamW`."""

import torch

from .fused import FusedOptimizer
from .protocols import Group
from .state import STEP, Needs

_NEEDS = Needs(("exp_avg", "exp_avg_sq"), step=True)


class Adam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` with a penalty's gradient added in the same pass over memory.

    Args:
        params: The parameters, or groups of them.
        *args, **kwargs: Those of `torch.optim.Adam`: `lr`, `betas`, `weight_decay` and so on.
        penalty: An `lk.Penalty`. Its gradient joins each step, after clipping and weight decay.
        max_grad_norm: Clips the loss's gradient as `clip_grad_norm_` would, without writing to it.
            `optimizer.grad_norm` is then the norm before clipping.
        compact: True keeps the state in bfloat16, and "8bit" in 8 bits. Both round stochastically.
        backend: "native" (C++ or CUDA), "triton", or "auto" for whichever can run.

    Raises:
        ValueError: For an invalid setting, `amsgrad=True` or `differentiable=True`.
        TypeError: If `penalty` is no `lk.Penalty`.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> penalty = lk.Penalty(model, strength=10.0)
        >>> penalty.consolidate(1.0)
        >>> optimizer = lk.Adam(model.parameters(), lr=1e-3, penalty=penalty)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
    """

    rule = "Adam"
    moments = _NEEDS.moments
    unsupported = ("differentiable", "amsgrad")
    required_settings = ("lr", "betas", "eps")
    required_state = (*_NEEDS.moments, STEP)

    def needs(self, group: Group) -> Needs:
        return _NEEDS

    def settings(self, group: Group) -> Group:
        beta1, beta2 = group["betas"]
        return dict(group, beta1=beta1, beta2=beta2, decoupled=group["decoupled_weight_decay"])


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW` with a penalty's gradient added in the same pass over memory.

    Weight decay is decoupled. The penalty is not: it enters the moments, like a term of the loss.

    Args:
        params: The parameters, or groups of them.
        *args, **kwargs: Those of `torch.optim.AdamW`: `lr`, `betas`, `weight_decay` and so on.
        penalty: An `lk.Penalty`. Its gradient joins each step, after clipping.
        max_grad_norm: Clips the loss's gradient as `clip_grad_norm_` would, without writing to it.
            `optimizer.grad_norm` is then the norm before clipping.
        compact: True keeps the state in bfloat16, and "8bit" in 8 bits. Both round stochastically.
        backend: "native" (C++ or CUDA), "triton", or "auto" for whichever can run.

    Raises:
        ValueError: For an invalid setting, `amsgrad=True` or `differentiable=True`.
        TypeError: If `penalty` is no `lk.Penalty`.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> penalty = lk.Penalty(model, strength=10.0)
        >>> penalty.consolidate(1.0)
        >>> optimizer = lk.AdamW(model.parameters(), lr=1e-3, penalty=penalty, max_grad_norm=1.0)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
    """
