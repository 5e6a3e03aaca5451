"""transformers' RWKV divides some weights by powers of two while it runs in evaluation mode."""

from typing import Any

from torch import nn


def restore_training_scale(model: nn.Module) -> None:
    """Undoes that division now, as the next forward pass in training mode would."""
    module: Any
    for module in model.modules():
        # Quantized weights cannot be scaled back, and no term protects them.
        if vars(module).get("layers_are_rescaled") and all(
            param.is_floating_point() for param in module.parameters()
        ):
            training, module.training = module.training, True
            module._rescale_layers()
            module.training = training
