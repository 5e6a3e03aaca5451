"""All that the optimizers and the penalty take from torch beyond its public interface.

Each use has a test in tests/test_private.py, and none can break `import`.
"""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Function = TypeVar("Function", bound=Callable[..., Any])


def local_tensor(tensor: Any) -> Tensor:
    """A DTensor's part, or any other tensor itself. `to_local` is public, but far slower."""
    return getattr(tensor, "_local_tensor", tensor)


MEMBERS = ("_modules", "_parameters")  # in `vars(module)`


def members(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The very dicts that hold a module's children and its parameters."""
    children, params = module._modules, module._parameters
    if isinstance(children, dict):
        return children, params
    return dict(children.items()), dict(params.items())  # TorchScript has views


def buffers(module: nn.Module) -> Any:
    """Its own, by name. `named_buffers` is public, but far slower."""
    return module._buffers


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, which costs no import and no time outside a compiled function."""
    disabled = getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (disabled if torch.compiler.is_compiling() else function)(*args, **kwargs)

    # The compiler keeps what it learns with the code, which must therefore not be shared.
    own = cast(Any, wrapper)
    own.__code__ = own.__code__.replace(co_name=function.__name__)
    return own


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
