"""Which rows of a layer's input are real positions of the samples that count."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..execution.readers import has_encoder
from .batches import Batch
from .passes import ForwardPass


class Padding:
    """The attention masks of one forward pass.

    A layer may see the encoder's positions or the decoder's, with time first, or flattened. Shapes
    can match by chance, so a mask applies to a layer only if no padded row there has a gradient.
    """

    def __init__(self, batch: Batch, run: ForwardPass) -> None:
        output, size = run.prediction.output, len(batch.positions)
        alone = len(output) != size
        self._counts = torch.full((len(output), 1), alone, device=output.device)  # for each sample
        self._counts[[] if alone else [*run.samples]] = True

        inputs = batch.data[0] if isinstance(batch.data, tuple | list) else batch.data
        inputs = inputs if isinstance(inputs, Mapping) else {}
        given = [inputs.get(key) for key in ("attention_mask", "decoder_attention_mask")]
        masks = [mask for mask in given if isinstance(mask, Tensor) and len(mask) == size]
        self._masks = [mask[[*run.samples]] if alone else mask for mask in masks]
        if has_encoder(batch.runner.sandbox.model) and given[1] is None:
            self._masks += [] if run.prediction.counted is None else [run.prediction.counted]

    def real_rows(self, has_gradient: Tensor, model_masks: list[Tensor]) -> Tensor:
        """A flat mask of a layer's real rows.

        Args:
            has_gradient: For each row, whether its gradient is not zero. That alone decides for
                rows that fit no mask, such as an expert's.
            model_masks: The attention masks that the models around the layer were given.
        """
        counts, flat = self._counts, has_gradient.flatten()
        given = [m for m in (*self._masks, *model_masks) if m.dim() == 2 and len(m) == len(counts)]
        padded = [(mask.to(counts.device) != 0) & counts for mask in given]
        # Failing those, each sample may have as many rows, all real. Flattened tokens do not.
        each = len(flat) // len(counts)
        unpadded = each == 1 or has_gradient.dim() > 1 or not padded
        for masks in (padded, [counts.expand(-1, each)] if unpadded else []):
            orders = (m for mask in masks if mask.numel() == len(flat) for m in (mask, mask.T))
            candidates = (mask.flatten().to(flat.device) for mask in orders)
            if fitting := [real for real in candidates if not (flat & ~real).any()]:
                return min(fitting, key=lambda real: int(real.sum()))
        return flat
