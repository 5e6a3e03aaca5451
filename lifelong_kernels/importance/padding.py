"""Which rows of a layer's input are real positions of the samples that count."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ..distributed import sharding
from .batches import Batch
from .passes import Run


class Padding:
    """A layer may see the encoder's positions or the decoder's, with time first, or flattened.
    Shapes can match by chance, so a mask is its own only if no gradient lies under the padding."""

    def __init__(self, batch: Batch, run: Run, model: nn.Module) -> None:
        output = run.prediction.output
        alone = len(output) != batch.size
        self._members = torch.full((len(output),), alone, device=output.device)
        self._members[[] if alone else [*run.members]] = True

        part = batch.part[0] if isinstance(batch.part, tuple | list) else batch.part
        inputs = part if isinstance(part, Mapping) else {}
        given = [inputs.get(key) for key in ("attention_mask", "decoder_attention_mask")]
        masks = [mask for mask in given if isinstance(mask, Tensor) and len(mask) == batch.size]
        masks = [mask[[*run.members]] if alone else mask for mask in masks]
        config = getattr(sharding.unwrap(model), "config", None)
        if getattr(config, "is_encoder_decoder", False) and given[1] is None:
            masks += [] if run.prediction.counted is None else [run.prediction.counted]
        self._masks = masks

    def real_rows(self, reached: Tensor, received: list[Tensor]) -> Tensor:
        """`reached` has the rows' shape, and says which have a gradient. That alone decides for
        rows that fit no mask, such as an expert's. The model was given the `received`."""
        members = self._members[:, None]
        given = [m for m in (*self._masks, *received) if m.dim() == 2 and len(m) == len(members)]
        known = [(mask.to(members.device) != 0) & members for mask in given]
        flat = reached.flatten()
        for masks in (known, self._unpadded(reached, bool(known))):
            orders = (m for mask in masks if mask.numel() == len(flat) for m in (mask, mask.T))
            rows = (mask.flatten().to(flat.device) for mask in orders)
            if fitting := [own for own in rows if not (flat & ~own).any()]:
                return min(fitting, key=lambda own: int(own.sum()))
        return flat

    def _unpadded(self, reached: Tensor, padded: bool) -> Iterator[Tensor]:
        """As many rows for each sample, all real. A flat list of padded tokens is not that."""
        each = reached.numel() // len(self._members)
        if each == 1 or reached.dim() > 1 or not padded:
            yield self._members[:, None].expand(-1, each)
