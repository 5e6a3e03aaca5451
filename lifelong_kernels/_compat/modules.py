"""The dictionaries inside an `nn.Module`, and the modules that torch wraps around one."""

from typing import Any

from torch import nn

MEMBER_KEYS = ("_modules", "_parameters")  # in `vars(module)`
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")  # of torch.compile, and of checkpointing


def module_members(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live dicts that hold a module's children and its parameters."""
    children, params = module._modules, module._parameters
    if isinstance(children, dict):
        return children, params
    return dict(children.items()), dict(params.items())  # TorchScript has proxies, not dicts


def module_buffers(module: nn.Module) -> Any:
    """The module's direct buffers, by name. The public `named_buffers` is far slower."""
    return module._buffers


def persistent_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's direct buffers that are in its `state_dict()`. The others are caches."""
    caches = getattr(module, "_non_persistent_buffers_set", ())
    return {key: buffer for key, buffer in module._buffers.items() if key not in caches}


def module_parameters(module: nn.Module) -> Any:
    """The module's direct parameters, by name. Assigning an item replaces that parameter."""
    return module._parameters


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP, DataParallel and torch.compile."""
    replicators = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    while isinstance(model, replicators) or "_orig_mod" in module_members(model)[0]:
        model = next(model.children())
    return model


def strip_wrappers(name: str, *others: str) -> str:
    """A name without what torch.compile and activation checkpointing put into it."""
    return ".".join(part for part in name.split(".") if part not in (*WRAPPERS, *others))
