"""The wrapper around `step`, without the cost of torch's where nothing needs it."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def lean_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Runs torch's hooks and profiler label only if there is a hook or a profiler.

    They take a third of a small model's step. The step also stays out of torch.compile: it is one
    kernel already, and so no schedule can cause a recompilation.
    """
    observed = Optimizer.profile_hook_step(step)

    @torch._disable_dynamo
    @wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()
        )
        return (observed if watched else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it again
    return wrapper
