"""Hugging Face's activation checkpointing, which its layers apply in training mode only."""

from functools import partial
from typing import Any

import torch


def checkpoint_in_any_mode(module: Any) -> bool:
    """Makes a layer that checkpoints do so in evaluation mode too. False for any other module.

    The caller must restore the module's attributes afterwards.
    """
    is_layer = any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)
    if not (is_layer and module.gradient_checkpointing):
        return False
    forward, checkpoint = module.forward, module._gradient_checkpointing_func
    if getattr(checkpoint, "keywords", {}).get("use_reentrant"):
        checkpoint = partial(checkpoint, use_reentrant=False)  # reentrant mode hides the graph

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("use_cache") or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(partial(forward, **kwargs), *args)

    module.gradient_checkpointing, module.forward = False, checkpointed
    return True
