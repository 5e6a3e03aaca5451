"""The internals of `torch.optim.Optimizer`."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .compiler import uncompiled
from .dtensor import local_tensor


def lean_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Runs torch's hooks and profiler label only if there is a hook or a profiler.

    They take a third of a small model's step. The step also stays out of torch.compile: it is one
    kernel already, and so no schedule can cause a recompilation.
    """
    source = import_module("torch.optim.optimizer")
    try:
        before, after = source._global_optimizer_pre_hooks, source._global_optimizer_post_hooks
        profiling, observed = torch.autograd._profiler_enabled, Optimizer.profile_hook_step(step)
    except AttributeError:
        return uncompiled(step)  # which torch wraps as it does any other

    @uncompiled
    @wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        own = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        return (observed if own or before or after or profiling() else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it again
    return wrapper


def is_priming_step(optimizer: Optimizer) -> bool:
    """Whether a step only makes the state exist, as torch.distributed.checkpoint's first does.

    It has a rate of zero and zero gradients. The penalty must not enter the moments then.
    """
    if optimizer.state:
        return False
    for group in optimizer.param_groups:
        lr = group.get("lr", 1)
        if (isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0:
            return False
    grads = (param.grad for group in optimizer.param_groups for param in group["params"])
    return not any(grad is not None and local_tensor(grad).any() for grad in grads)
