"""Each parameter's optimizer state: what it needs, and making it so."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import buffers, shards

STEP, CORRECTION = "step", "correction"


class Needs(NamedTuple):
    """What a group's settings call for."""

    moments: tuple[str, ...]
    step: bool


def slots_for(
    param: Tensor, needs: Needs, compact: bool, entry: Mapping[str, Any]
) -> dict[str, buffers.Slot]:
    """The state that `param` needs, holding what `entry` has of it."""
    if not (param.is_floating_point() or param.is_complex()):
        raise ValueError(
            f"a parameter of shape {tuple(param.shape)} is {param.dtype}, not floating"
        )
    dtype = buffers.state_dtype(param, compact)
    slots = {key: buffers.Slot(param, dtype, entry.get(key)) for key in needs.moments}
    if param.itemsize == 2 and not compact:
        old = entry.get(CORRECTION)
        # One that torch.optim has cast to a floating type on its way is of no use.
        usable = old is not None and old.dtype == torch.int16
        slots[CORRECTION] = buffers.Slot(param, torch.int16, old if usable else None)
    for key, slot in slots.items():
        if slot.value is not None and not buffers.fits_in(slot.value.shape, param.shape):
            raise ValueError(
                f"{key} has shape {tuple(slot.value.shape)}, but its parameter has "
                f"{tuple(param.shape)}; make a new optimizer"
            )
    if needs.step or compact:
        count = entry.get(STEP)
        if count is None and any(entry.get(key) is not None for key in needs.moments):
            count = 1  # torch.optim.SGD keeps no count, but its buffer shows a first step
        device = shards.local(param).device
        if isinstance(count, Tensor) and count.dim() == 0 and count.device == device:
            slots[STEP] = buffers.Slot(count, torch.float64, count)
        else:
            value = None if count is None else torch.as_tensor(count).reshape(())
            slots[STEP] = buffers.Slot(torch.empty((), device=device), torch.float64, value)
    return slots


def build(wanted: Sequence[dict[str, buffers.Slot]], *, copy: bool) -> list[dict[str, Tensor]]:
    """Tensors for the slots, one flat buffer for each key. With `copy`, all of them are new."""
    entries: list[dict[str, Tensor]] = [{} for _ in wanted]
    for key in dict.fromkeys(key for slots in wanted for key in slots):
        owners = [i for i, slots in enumerate(wanted) if key in slots]
        tensors = (buffers.allocate if copy else buffers.conform)([wanted[i][key] for i in owners])
        for i, tensor in zip(owners, tensors, strict=True):
            entries[i][key] = tensor
    return entries
