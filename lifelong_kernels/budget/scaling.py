"""Scales the change of some tensors from their reference values, and can undo that."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK = 1 << 22  # elements that are moved to the device, and converted to float32, at a time


class Change(NamedTuple):
    """A tensor of the model, or this rank's shard of one, that has left its reference."""

    name: str
    live: Tensor
    reference: Tensor  # on any device
    trained: Tensor  # a copy of `live`, in host memory

    def is_invalid(self) -> bool:
        """Whether training has left a NaN or an infinity."""
        if self.trained.isfinite().all():
            return False
        return bool((~self.trained.isfinite() & self.reference.isfinite().cpu()).any())


def host_copy(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return tensor.detach().to("cpu", copy=True)


@contextmanager
def changes_of(pairs: Iterable[tuple[str, Tensor, Tensor]]) -> Iterator[list[Change]]:
    """Gives a `Change` for each name, live tensor and reference in `pairs`, unless equal.

    If the block raises, each tensor gets its trained values back.
    """
    changes = []
    for name, live, reference in pairs:
        trained = host_copy(live)
        if reference.device != trained.device or not trained.equal(reference.to(trained.dtype)):
            changes.append(Change(name, live.detach(), reference, trained))
    try:
        yield changes
    except BaseException:
        for change in changes:
            change.live.copy_(change.trained)
        raise


def scale(changes: Iterable[Change], factor: float, seed: int) -> None:
    """Sets each tensor to `reference + factor * (trained - reference)`."""
    generators: dict[torch.device, torch.Generator] = {}
    for change in changes:
        device, dtype = change.live.device, torch.promote_types(change.live.dtype, torch.float32)
        if device not in generators:
            generators[device] = torch.Generator(device).manual_seed(seed)
        tensors = change.live, change.reference, change.trained
        for live, *others in zip(*map(_chunks, tensors), strict=True):
            reference, trained = (part.to(device).to(dtype) for part in others)
            values = torch.add(reference, trained - reference, alpha=factor)
            # An observer's range starts at infinity, from where nothing can be scaled.
            values = values.where(reference.isfinite(), trained)
            if live.itemsize == 2:
                values = _rounded_stochastically(values, live.dtype, generators[device])
            live.copy_(values)


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    rows = torch.atleast_1d(tensor)
    return rows.split(max(_CHUNK * len(rows) // max(rows.numel(), 1), 1))


def _rounded_stochastically(x: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Most 16-bit weights have moved by a few units in the last place. Rounding to nearest would
    undo a mild shrinking of those, and erase them all at a factor below one half."""
    nearest = x.to(dtype)
    error = x - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    draws = torch.rand(x.shape, generator=generator, device=x.device)
    return other.where(draws * (other.float() - nearest).abs() < error.abs(), nearest)
