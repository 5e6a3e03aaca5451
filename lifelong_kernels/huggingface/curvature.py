"""The curvature that suits each part of a model."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from .._compat import peft
from ..distributed import sharding
from ..importance import ewc, kronecker
from ..optim import Penalty
from ..penalty.diagonal import is_trained

FLOOR, DAMPING = 0.05, 0.3


def consolidate(penalty: Penalty, batches: list[Any], **options: Any) -> None:
    """Kronecker factors for plain LoRA layers, and a diagonal Fisher for all else that trains.

    Labels are drawn from the model, as that Fisher is the curvature of the KL. Terms that the
    penalty has already keep their curvature, and are anchored at the current weights.
    """
    model = penalty.model
    sharding.reshard(model)
    layers = dict(peft.adapter_layers(model))
    skip = [name for name, layer in layers.items() if not _is_plain_lora(layer, name)]
    plain = (layers[name] for name in layers.keys() - skip)
    factors = {
        param for layer in plain for param in peft.lora_parameters(layer) if is_trained(param)
    }
    found: dict[str, Any] = {}
    if factors:
        found |= kronecker(model, batches, labels="sampled", damping=DAMPING, skip=skip, **options)
    diagonal = not factors or any(is_trained(p) and p not in factors for p in model.parameters())
    if diagonal:
        with ExitStack() as undo:
            for param in factors:
                undo.callback(param.requires_grad_, True)
                param.requires_grad_(False)
            found |= ewc(model, batches, labels="sampled", **options)
    # Damping is a floor already, so where it suffices a step is spared the work of a second.
    penalty.consolidate(found, floor=FLOOR if diagonal else 0.0, online=bool(penalty.terms))


def _is_plain_lora(layer: nn.Module, name: str) -> bool:
    try:
        peft.check_lora_layer(layer, name)
        peft.active_adapters(layer, name)
    except ValueError:
        return False
    return True
