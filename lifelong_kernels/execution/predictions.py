"""The result of a forward pass: an output, its targets, and which of its positions count."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .packing import IGNORED

PUT_CLASSES_LAST = (
    "pass a forward that returns (logits, targets) as [samples, positions, classes] and [samples, "
    "positions], such as forward=lk.causal_lm"
)


class Prediction(NamedTuple):
    """A model's output in a standard form. A *position* is a token, a pixel or a whole sample."""

    output: Tensor  # samples along dimension 0
    targets: Tensor | None
    counted: Tensor | None  # False at padding and ignored positions; None if nothing marks any
    classes_last: bool  # whether the last dimension is known to hold the classes

    @classmethod
    def of(cls, returned: Any, given: Any, classes_last: bool) -> "Prediction":
        """From what a forward `returned` and the `given` targets, with the classes moved last.

        `classes_last` says that the forward has promised to put them there.
        """
        output = logits(returned)
        if not (isinstance(output, Tensor) and output.is_floating_point() and output.dim()):
            kind = (output.dtype, output.shape) if isinstance(output, Tensor) else type(output)
            raise ValueError(
                f"the output must be a floating tensor with samples along dimension 0, not {kind};"
                " pass forward=, which returns output or (output, targets)"
            )
        known = output.dim() == 2 or (classes_last and output.dim() == 3)
        if (targets := as_targets(given, output.device)) is None:
            return cls(output, None, None, known)
        last, first = _as_classes(targets, output, -1), _as_classes(targets, output, 1)
        if last is not None and first is not None and not known:
            if targets.is_floating_point():  # these mask nothing, and MAS and SCP need no classes
                return cls(output, targets, None, False)
            raise ValueError(
                f"in an output of shape {tuple(output.shape)}, the classes could lie along "
                f"dimension 1 or along the last; {PUT_CLASSES_LAST}"
            )
        if last is not None:
            targets, known = last, known or classes_last
        elif first is not None:
            output, targets, known = output.movedim(1, -1), first, True
        else:
            return cls(output, targets, None, known)
        counted = None if targets.is_floating_point() else targets != IGNORED
        return cls(output, targets, counted, known)

    def rows(self) -> Tensor:
        """The output as a matrix with a row for each position, whether that counts or not."""
        return self.output.flatten(0, -2) if self.output.dim() > 1 else self.output[:, None]


def logits(output: Any) -> Any:
    """The main tensor of a model's output: Hugging Face's `logits`, or torchvision's `out`."""
    if isinstance(output, Mapping):
        return output.get("logits", output.get("out", output))
    return getattr(output, "logits", output)


def masked(values: Tensor, keep: Tensor | None) -> Tensor:
    """Zeroes `values` in place where `keep`, which spans its leading dimensions, is False."""
    if keep is None:
        return values
    return values.masked_fill_(~keep.reshape(*keep.shape, *[1] * (values.dim() - keep.dim())), 0)


def as_targets(given: Any, device: torch.device | None = None) -> Tensor | None:
    try:
        targets = given if isinstance(given, Tensor) else torch.as_tensor(given, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        return None  # no targets, or strings or the like; only labels="true" needs them
    return targets.detach().to(device, None if targets.is_floating_point() else torch.int64)


def _as_classes(targets: Tensor, output: Tensor, dim: int) -> Tensor | None:
    """The targets, if they have the shape of class indices for an output with classes on `dim`."""
    if output.dim() < 2 or targets.shape == output.shape:
        return None
    if targets.dim() == output.dim():
        targets = targets.squeeze(dim)
    return targets if targets.shape == output.movedim(dim, -1).shape[:-1] else None
