"""Chooses the estimator for each part of a model."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from .._checks import is_trainable
from .._compat import peft
from ..distributed import sharding
from ..execution import config_value
from ..importance import ewc, kronecker
from ..penalty import Penalty

FLOOR, DAMPING = 0.05, 0.3


def default_likelihood(model: nn.Module) -> str | None:
    """Gaussian for a model that Hugging Face trains as a regression, as a reward model is."""
    classifies = type(peft.base_model(model)).__name__.endswith("Classification")
    problem = config_value(model, "problem_type")
    one_score = classifies and not problem and config_value(model, "num_labels") == 1
    return "gaussian" if problem == "regression" or one_score else None


def consolidate(penalty: Penalty, batches: list[Any], **options: Any) -> None:
    """Adds Kronecker factors for plain LoRA layers, and a diagonal Fisher for all else that trains.

    Labels are sampled from the model, as that Fisher is the curvature of the KL. Terms that the
    penalty has already keep their curvature, and are anchored at the current weights.
    """
    model = penalty.model
    sharding.reshard(model)
    layers = dict(peft.adapter_layers(model))
    skip = [name for name, layer in layers.items() if not _is_plain_lora(layer, name)]
    plain = (layers[name] for name in layers.keys() - skip)
    lora = {p for layer in plain for p in peft.lora_parameters(layer) if is_trainable(p)}
    found: dict[str, Any] = {}
    if lora:
        found |= kronecker(model, batches, labels="sampled", damping=DAMPING, skip=skip, **options)
    diagonal = not lora or any(is_trainable(p) and p not in lora for p in model.parameters())
    if diagonal:
        with ExitStack() as undo:
            for param in lora:
                undo.callback(param.requires_grad_, True)
                param.requires_grad_(False)
            found |= ewc(model, batches, labels="sampled", **options)
    # Damping acts as a floor for Kronecker terms, and an explicit one doubles their cost in a step.
    penalty.consolidate(found, floor=FLOOR if diagonal else 0.0, online=bool(penalty.terms))


def _is_plain_lora(layer: nn.Module, name: str) -> bool:
    try:
        peft.check_lora_layer(layer, name)
        peft.active_adapters(layer, name)
    except ValueError:
        return False
    return True
