"""Reads PEFT's adapter layers, without importing PEFT."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .dtensor import compute_device
from .modules import strip_wrappers, unwrap

_PREFIX = "base_model.model."  # what a PeftModel puts before each name
# The values of `init_lora_weights` that subtract the new adapter from the base weight.
_REWRITING = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Adapter(NamedTuple):
    """One LoRA adapter, which adds `scale * up @ down` to a weight. `up` is B, and `down` is A."""

    up: Tensor
    down: Tensor
    scale: float


def base_name(name: str) -> str:
    """A module's name as the base model has it."""
    before, found, after = name.partition(_PREFIX)
    return before + after if found and (not before or before.endswith(".")) else name


def class_names(item: Any, package: str = "peft") -> set[str]:
    """The names of the item's class and base classes that `package` defines."""
    return {c.__name__ for c in type(item).__mro__ if c.__module__.startswith(f"{package}.")}


def is_adapter_layer(module: nn.Module) -> bool:
    """Whether the module is PEFT's wrapper around a layer, for an adapter of any kind."""
    return "BaseTunerLayer" in class_names(module)


def base_model(model: Any) -> Any:
    """The model inside a PeftModel, or any other model itself."""
    return model.get_base_model() if hasattr(model, "peft_type") else model


def adapter_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The model's adapter layers, with their names in the base model."""
    for name, module in unwrap(model).named_modules():
        if is_adapter_layer(module):
            yield base_name(strip_wrappers(name)), module


def lora_parameters(layer: Any) -> list[Tensor]:
    """The parameters of A and B, for each adapter of a LoRA layer."""
    return [*layer.lora_A.parameters(), *layer.lora_B.parameters()]


def adapter_parameters(layer: Any) -> set[Tensor]:
    """The parameters that an adapter layer of any kind has added to its base layer's."""
    return {*layer.parameters()} - {*layer.get_base_layer().parameters()}


def check_lora_layer(layer: Any, name: str) -> None:
    """Raises unless the layer is LoRA on a linear layer."""
    if not is_adapter_layer(layer):
        raise ValueError(
            f"the layer {name!r} carries no adapter; add one, or leave it out of the curvature"
        )
    base = layer.get_base_layer()
    linear = isinstance(base, nn.Linear) or type(base).__name__ == "Conv1D"
    if not (linear and "LoraLayer" in class_names(layer)) or "ParamWrapper" in class_names(layer):
        raise ValueError(
            f"{name!r} is a {type(layer).__module__}.{type(layer).__name__} on a "
            f"{type(base).__name__}, and a Kronecker term describes only LoRA on a linear layer"
        )


def active_adapters(layer: Any, name: str) -> list[Adapter]:
    """The adapters that a layer's forward pass adds. It raises unless they are plain LoRA."""
    if layer.merged_adapters:
        raise ValueError(f"the adapter of {name!r} is merged; call unmerge_adapter() first")
    found: list[Adapter] = []
    for key in filter(layer.lora_A.__contains__, layer.active_adapters):
        up, down = layer.lora_B[key], layer.lora_A[key]
        variant = layer.lora_variant.get(key)
        if variant is not None or not isinstance(up, nn.Linear) or up.bias is not None:
            kind = "lora_bias=True" if variant is None else type(variant).__name__
            raise ValueError(
                f"the adapter {key!r} of {name!r} has {kind}, so its change of weight is not "
                "scaling * B @ A and no Kronecker term describes it; use plain LoRA, or lk.ewc"
            )
        found.append(Adapter(up.weight, down.weight, float(layer.scaling[key])))
    return found


def compute_like(layer: Any) -> Tensor:
    """An empty tensor with the dtype and device in which a layer's Kronecker term is computed."""
    param = next(layer.lora_A.parameters(), None)
    if param is None:  # its adapters were deleted
        return torch.empty(0, device=next(layer.parameters()).device)
    dtype = torch.promote_types(param.dtype, torch.float32)
    return torch.empty(0, dtype=dtype, device=compute_device(param))


def base_rewriting_adapters(model: nn.Module) -> set[str]:
    """The names of the adapters whose initialization changed the base weights, as PiSSA's does."""
    found = filter(None, (getattr(module, "peft_config", None) for module in model.modules()))
    configs: Any = next(found, {})
    inits = {name: str(getattr(configs[name], "init_lora_weights", "")) for name in configs}
    return {name for name, init in inits.items() if init.lower().startswith(_REWRITING)}
