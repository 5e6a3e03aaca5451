"""What a forward pass gives: an output, its targets, and which of its positions count."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .packing import IGNORED

AS_POSITIONS = (
    "pass a forward that returns (logits, targets) as [samples, positions, classes] and [samples, "
    "positions], such as forward=lk.causal_lm"
)


class Prediction(NamedTuple):
    output: Tensor  # samples along dimension 0
    targets: Tensor | None
    counted: Tensor | None  # for each row of the output, if targets or padding mark the rows
    classes_last: bool  # known, as opposed to merely possible

    @classmethod
    def of(cls, returned: Any, given: Any, declared: bool) -> "Prediction":
        """`declared`: whoever made the output has promised that its classes come last."""
        output = logits(returned)
        if not (isinstance(output, Tensor) and output.is_floating_point() and output.dim()):
            tensor = isinstance(output, Tensor)
            kind = f"{output.dtype} {tuple(output.shape)}" if tensor else type(output)
            raise ValueError(
                f"the output must be a floating tensor with samples along dimension 0, not {kind};"
                " pass forward=, which returns output or (output, targets)"
            )
        known = output.dim() == 2 or (declared and output.dim() == 3)
        if (targets := as_targets(given, output.device)) is None:
            return cls(output, None, None, known)
        last, first = _classes_along(-1, output, targets), _classes_along(1, output, targets)
        if last is not None and first is not None and not known:
            if targets.is_floating_point():  # they mask nothing, so only a likelihood need know
                return cls(output, targets, None, False)
            raise ValueError(
                f"in an output of shape {tuple(output.shape)}, the classes could lie along "
                f"dimension 1 or along the last; {AS_POSITIONS}"
            )
        if last is not None:
            targets, known = last, known or declared
        elif first is not None:
            output, targets, known = output.movedim(1, -1), first, True
        else:
            return cls(output, targets, None, known)
        counted = None if targets.is_floating_point() else targets != IGNORED
        return cls(output, targets, counted, known)


def logits(output: Any) -> Any:
    """Hugging Face calls them `logits`, and torchvision's segmentation models `out`."""
    if isinstance(output, Mapping):
        return output.get("logits", output.get("out", output))
    return getattr(output, "logits", output)


def masked(values: Tensor, taken: Tensor | None) -> Tensor:
    """Zeroes, in place, what does not count."""
    if taken is None:
        return values
    return values.masked_fill_(~taken.reshape(*taken.shape, *[1] * (values.dim() - taken.dim())), 0)


def as_targets(given: Any, device: torch.device | None = None) -> Tensor | None:
    try:
        targets = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        return None  # none, or names or the like, which only labels="true" would miss
    return targets.detach().to(device, None if targets.is_floating_point() else torch.int64)


def _classes_along(dim: int, output: Tensor, targets: Tensor) -> Tensor | None:
    """The targets, if their shape is that of a class for each position."""
    if output.dim() < 2 or targets.shape == output.shape:
        return None
    if targets.dim() == output.dim():
        targets = targets.squeeze(dim)
    return targets if targets.shape == output.movedim(dim, -1).shape[:-1] else None
