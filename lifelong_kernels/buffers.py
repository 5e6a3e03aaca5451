"""The flat, aligned buffers that hold all state of ours: momentum, moments, importance, anchor."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from . import shards
from .registry import _C

ALIGNMENT = 64  # bytes: a cache line, and an AVX-512 register


class Slot(NamedTuple):
    """A tensor to be: shaped, laid out, placed and sharded as `like` is."""

    like: Tensor
    dtype: torch.dtype
    value: Tensor | None = None  # its content; zeros if None, and wherever `like` has grown

    def is_met_by(self, tensor: Tensor | None) -> bool:
        if tensor is None or tensor.dtype != self.dtype or tensor.shape != self.like.shape:
            return False
        own, like = shards.local(tensor), shards.local(self.like)
        return (
            own.device == like.device
            and not own.is_sparse
            and own.stride() == dense_strides(like)
            and shards.same_sharding(tensor, self.like)
        )


def state_dtype(param: Tensor, compact: bool) -> torch.dtype:
    if param.dtype == torch.float64 or param.is_complex():
        return param.dtype
    return torch.bfloat16 if compact else torch.float32


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The tensor's own strides, with any gaps closed."""
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def fits_in(shape: torch.Size, larger: torch.Size) -> bool:
    return len(shape) == len(larger) and all(a <= b for a, b in zip(shape, larger, strict=True))


def slot_offsets(byte_counts: Sequence[int]) -> list[int]:
    """Where each slot starts, in bytes, and then where the last one ends."""
    return [0, *accumulate(-(-count // ALIGNMENT) * ALIGNMENT for count in byte_counts)]


def zero_bytes(count: int, device: torch.device) -> Tensor:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "state would be made, and so reset by every replay, inside a CUDA graph; "
            "run one step before capturing"
        )
    buffer = torch.empty(count, dtype=torch.uint8, device=device)
    if buffer.is_cpu:
        _C.advise_huge_pages(buffer.data_ptr(), count)
    return buffer.zero_()


@torch.inference_mode(False)
@torch.no_grad()
def allocate(slots: Sequence[Slot]) -> list[Tensor]:
    """New tensors for the slots, end to end in one buffer for each device."""
    made: dict[int, Tensor] = {}
    for home, positions in shards.by_home(slot.like for slot in slots).items():
        likes = [shards.local(slots[i].like) for i in positions]
        sizes = [t.numel() * slots[i].dtype.itemsize for i, t in zip(positions, likes, strict=True)]
        *starts, end = slot_offsets(sizes)
        storage = zero_bytes(end, home.device).untyped_storage()
        for i, like, start, size in zip(positions, likes, starts, sizes, strict=True):
            # A slice of the storage, not a view, so that saving one tensor saves only its bytes.
            own = (
                storage[start : start + size] if size else torch.UntypedStorage(device=home.device)
            )
            part = like.new_empty(0, dtype=slots[i].dtype)
            part.set_(own, 0, like.shape, dense_strides(like))
            _fill(part, slots[i])
            made[i] = shards.sharded_like(part, slots[i].like)
    return [made[i] for i in range(len(slots))]


def _fill(part: Tensor, slot: Slot) -> None:
    if slot.value is None:
        return
    value = slot.value.to_dense() if slot.value.is_sparse else slot.value
    if value.shape != slot.like.shape:
        old = shards.whole(value)
        value = old.new_zeros(slot.like.shape)
        value[tuple(map(slice, old.shape))] = old
    part.copy_(shards.part_for(value, slot.like))


def conform(slots: Sequence[Slot]) -> list[Tensor]:
    """Each slot's value where it already suits the slot, and otherwise a new tensor."""
    kept = [slot.value if slot.is_met_by(slot.value) else None for slot in slots]
    missing = [slot for slot, tensor in zip(slots, kept, strict=True) if tensor is None]
    made = iter(allocate(missing) if missing else ())
    return [next(made) if tensor is None else tensor for tensor in kept]
