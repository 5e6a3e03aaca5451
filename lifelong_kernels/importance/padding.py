"""Which rows of a layer's input are real positions of the samples that count."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..execution.readers import has_encoder
from .batches import Batch
from .passes import ForwardPass

_WORST = torch.iinfo(torch.int64).max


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
        self._known: dict[tuple[object, ...], tuple[Tensor, Tensor] | None] = {}

    def real_rows(self, has_gradient: Tensor, model_masks: list[Tensor]) -> Tensor:
        """A flat mask of a layer's real rows.

        Args:
            has_gradient: For each row, whether its gradient is not zero. That alone decides for
                rows that fit no mask, such as an expert's.
            model_masks: The attention masks that the models around the layer were given.
        """
        flat = has_gradient.flatten()
        # The masks stay alive for as long as this pass, so their ids are unique.
        key = flat.device, len(flat), *map(id, model_masks)
        if key not in self._known:
            self._known[key] = self._candidates(has_gradient, model_masks)
        if (known := self._known[key]) is None:
            return flat
        # The choice is made on the device, so that the host need not wait for it.
        candidates, ranking = known
        misfits = (flat & ~candidates).any(1)
        best = ranking.masked_fill(misfits, _WORST).argmin(0, keepdim=True)
        return flat.where(misfits.all(), candidates.index_select(0, best)[0])

    def _candidates(
        self, has_gradient: Tensor, model_masks: list[Tensor]
    ) -> tuple[Tensor, Tensor] | None:
        """The flat masks that have a layer's size, and for each a rank. The lowest is preferred."""
        counts, rows = self._counts.to(has_gradient.device), has_gradient.numel()
        given = [m for m in (*self._masks, *model_masks) if m.dim() == 2 and len(m) == len(counts)]
        padded = [(mask.to(counts.device) != 0) & counts for mask in given]
        # Failing those, each sample may have as many rows, all real. Beside masks that is not safe
        # to assume: flattened tokens and pairs of positions have padding too.
        each = rows // len(counts)
        unpadded = each == 1 or not padded
        candidates, ranking = [], []
        for tier, masks in enumerate((padded, [counts.expand(-1, each)] if unpadded else [])):
            for mask in (mask for mask in masks if mask.numel() == rows):
                candidates += [mask.flatten(), mask.T.flatten()]
                ranking += [mask.sum() + tier * (rows + 1)] * 2
        return (torch.stack(candidates), torch.stack(ranking)) if candidates else None
