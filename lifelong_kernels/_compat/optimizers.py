"""The internals of torch.optim, and of what wraps an optimizer."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .compiler import uncompiled
from .dtensor import local_tensor


class UnscalesGradients:
    """Mixed into an optimizer, this has GradScaler leave the unscaling to the step. The scaler then
    sets the attributes `grad_scale` and `found_inf` around each call of `step`."""

    _step_supports_amp_scaling = True


def low_overhead_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates `step` so that torch's hooks and profiler label run only if either is in use.

    torch's wrapper takes a third of a small model's step. The step also stays out of torch.compile:
    it is one kernel already, and so no learning-rate schedule can cause a recompilation.
    """
    source = import_module("torch.optim.optimizer")
    try:
        before, after = source._global_optimizer_pre_hooks, source._global_optimizer_post_hooks
        profiling, observed = torch.autograd._profiler_enabled, Optimizer.profile_hook_step(step)
    except AttributeError:
        return uncompiled(step)  # torch then adds its usual wrapper

    @uncompiled
    @wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks or before or after
        return (observed if hooks or profiling() else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it again
    return wrapper


def is_state_init_step(optimizer: Optimizer) -> bool:
    """Whether this is the dummy step by which torch.distributed.checkpoint creates the state.

    Its learning rate and gradients are zero. The penalty must not enter the moments then.
    """
    if optimizer.state:
        return False
    for group in optimizer.param_groups:
        lr = group.get("lr", 1)
        if (isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0:
            return False
    grads = (param.grad for group in optimizer.param_groups for param in group["params"])
    return not any(grad is not None and local_tensor(grad).any() for grad in grads)


def steps_in_ddp_hook(optimizer: Optimizer) -> bool:
    """Whether this is a ZeroRedundancyOptimizer with `overlap_with_ddp=True`."""
    return getattr(optimizer, "_overlap_with_ddp", False)


def unwrap_optimizer(optimizer: Any) -> Any:
    """The optimizer inside accelerate's and Lightning's wrappers."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer
