"""The two Kronecker factors of a layer that carries a LoRA adapter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import peft
from ..distributed.ranks import Ranks
from .layer_hooks import LayerCall
from .sketch import Sketch
from .spectrum import FACTORS


class LoraFactors:
    """The sketches of one layer's `C` and `G`."""

    def __init__(self, layer: Any, rank: int) -> None:
        like = peft.compute_like(layer)
        self._inputs = Sketch(layer.in_features, rank, like.dtype, like.device)
        self._outputs = Sketch(layer.out_features, rank, like.dtype, like.device)
        self.sketches = self._inputs, self._outputs

    @torch.no_grad()
    def add(
        self, call: LayerCall, real_rows: Callable[..., Tensor] | None, scale: float, grads: Any
    ) -> None:
        """A backward hook on the layer's output. With no `real_rows`, the inputs are not added."""
        if (grad := grads[0]) is None:
            return
        self._outputs.add(grad.reshape(-1, grad.shape[-1]), scale)
        if real_rows is not None:
            inputs = call.inputs()
            self._inputs.add(inputs.reshape(-1, inputs.shape[-1]), keep=real_rows(grad.any(-1)))

    def finish(self, ranks: Ranks, divisor: float, damping: float) -> dict[str, Tensor] | None:
        """The layer's entry in `kronecker`'s result, or None if that is not finite."""
        inputs, outputs = self._inputs.finish(ranks), self._outputs.finish(ranks, divisor)
        if inputs is None or outputs is None:
            return None
        for spectrum in inputs, outputs:
            spectrum.rest.add_(damping * spectrum.diagonal().mean())
        return dict(zip(FACTORS, (*inputs, *outputs), strict=True))
