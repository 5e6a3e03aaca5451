"""The dictionaries inside an `nn.Module`."""

from typing import Any

from torch import nn

MEMBER_KEYS = ("_modules", "_parameters")  # in `vars(module)`


def module_members(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The very dicts that hold a module's children and its parameters."""
    children, params = module._modules, module._parameters
    if isinstance(children, dict):
        return children, params
    return dict(children.items()), dict(params.items())  # TorchScript has views


def module_buffers(module: nn.Module) -> Any:
    """Its own, by name. `named_buffers` is public, but far slower."""
    return module._buffers


def module_parameters(module: nn.Module) -> Any:
    """The module's direct parameters, by name. Assigning an item replaces that parameter."""
    return module._parameters
