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

_SOURCE = import_module("torch.optim.optimizer")  # which torch.optim deletes from its attributes


class UnscalesGradients:
    """Mixed into an optimizer, this has GradScaler leave the unscaling to the step. The scaler then
    sets the attributes `grad_scale` and `found_inf` around each call of `step`."""

    _step_supports_amp_scaling = True


def is_step_observed(optimizer: Optimizer, own_hooks: int = 0) -> bool:
    """Whether torch's wrapper around `step` has work: a profiler, or more hooks than `own_hooks`.

    That wrapper takes a third of a small model's step, even with nothing to do.
    """
    try:
        hooks = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
        global_hooks = _SOURCE._global_optimizer_pre_hooks or _SOURCE._global_optimizer_post_hooks
        return hooks != own_hooks or bool(global_hooks) or torch.autograd._profiler_enabled()
    except AttributeError:
        return True


def without_hooks(step: Any) -> Callable[..., Any] | None:
    """The function inside torch's wrapper, or None if `step` is anything but that wrapper."""
    is_wrapper = getattr(step, "__code__", None) is Optimizer.profile_hook_step(step).__code__
    return step.__wrapped__ if is_wrapper else None


def low_overhead_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates `step` so that torch's hooks and profiler label run only if either is in use.

    The step also stays out of torch.compile: it is one kernel already, and so no learning-rate
    schedule can cause a recompilation.
    """
    observed = Optimizer.profile_hook_step(step)

    @uncompiled
    @wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return (observed if is_step_observed(self) else step)(self, *args, **kwargs)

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
