"""The flat, aligned buffers that hold all state of ours: momentum, moments, importance, anchor."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributed import sharding
from . import quantization
from .extension import _C
from .quantization import Compact, MaybeQuantized

ALIGNMENT = 64  # bytes: a cache line, and an AVX-512 register
# Bytes. Smaller tensors share buffers of up to this size, so that dropping one that is larger, or a
# run of smaller ones, frees its memory.
_BUFFER = 16 << 20


class TensorSpec(NamedTuple):
    """A tensor to be: shaped, laid out, placed and sharded as `like` is."""

    like: Tensor
    dtype: torch.dtype  # uint8 for codes
    value: MaybeQuantized = None  # its content; zeros if None, and wherever `like` has grown
    stream: str = ""  # which decides what codes mean

    def parts(self) -> list["TensorSpec"]:
        """For codes and for their scales. Each has a value only if that can be copied as it is."""
        same = (
            quantization.is_quantized(self.value) and self.value["codes"].shape == self.like.shape
        )
        values = quantization.tensors_of(self.value) if same else (None, None)
        likes = self.like, quantization.scales_like(self.like)
        return [
            TensorSpec(like, self.dtype, value) for like, value in zip(likes, values, strict=True)
        ]

    def is_reusable(self) -> bool:
        """Whether its value can serve as it is."""
        return all(part._is_met() for part in _expanded(self))

    def _is_met(self) -> bool:
        tensor = self.value
        if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape) != (
            self.dtype,
            self.like.shape,
        ):
            return False
        own, like = sharding.local(tensor), sharding.local(self.like)
        return (
            own.device == like.device
            and not (own.is_sparse or own.is_conj() or own.is_neg())
            and own.stride() == dense_strides(like)
            and sharding.same_sharding(tensor, self.like)
        )


def _expanded(slot: TensorSpec) -> list[TensorSpec]:
    return slot.parts() if slot.dtype == torch.uint8 else [slot]


def state_dtype(param: Tensor, compact: Compact) -> torch.dtype:
    if param.dtype == torch.float64 or param.is_complex():
        return param.dtype
    if compact == "8bit" and quantization.can_quantize(param):
        return torch.uint8
    return torch.bfloat16 if compact else torch.float32


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The tensor's own strides, with any gaps closed."""
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def fits_in(shape: torch.Size, larger: torch.Size) -> bool:
    return len(shape) == len(larger) and all(a <= b for a, b in zip(shape, larger, strict=True))


def aligned_offsets(byte_counts: Sequence[int]) -> list[int]:
    """Where each slot starts, in bytes, and then where the last one ends."""
    return [0, *accumulate(-(-count // ALIGNMENT) * ALIGNMENT for count in byte_counts)]


def allocate_bytes(count: int, device: torch.device) -> Tensor:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "state would be made, and so reset by every replay, inside a CUDA graph; "
            "run one step before capturing"
        )
    buffer = torch.empty(count, dtype=torch.uint8, device=device)
    if buffer.is_cpu:
        _C.advise_huge_pages(buffer.data_ptr(), count)
    return buffer


def _storages(sizes: Sequence[int], device: torch.device) -> Iterator[torch.UntypedStorage]:
    """Slices of shared storages, not views, so that saving one tensor saves only its bytes."""
    starts, first = aligned_offsets(sizes), 0
    while first < len(sizes):
        last = max(bisect_right(starts, starts[first] + _BUFFER) - 1, first + 1)
        buffer = allocate_bytes(starts[last] - starts[first], device).untyped_storage()
        for start, size in zip(starts[first:last], sizes[first:last], strict=True):
            start -= starts[first]
            yield buffer[start : start + size] if size else torch.UntypedStorage(device=device)
        first = last


@torch.inference_mode(False)
@torch.no_grad()
def allocate(slots: Sequence[TensorSpec]) -> list[MaybeQuantized]:
    """New tensors for the slots, end to end on each device. Values are converted one at a time."""
    expanded = [*map(_expanded, slots)]
    tensors, made = (
        iter(_tensors([part for parts in expanded for part in parts])),
        list[MaybeQuantized](),
    )
    for slot, parts in zip(slots, expanded, strict=True):
        made.append(
            next(tensors) if len(parts) == 1 else {k: next(tensors) for k in quantization.KEYS}
        )
        if parts[0].value is None and slot.value is not None:
            values = torch.empty_like(sharding.local(slot.like), dtype=torch.float32)
            quantization.quantize(_filled(values, slot), made[-1], slot.stream)
    return made


def _tensors(slots: Sequence[TensorSpec]) -> list[Tensor]:
    likes = [sharding.local(slot.like) for slot in slots]
    by_device: dict[torch.device, list[int]] = {}
    for i, like in enumerate(likes):
        by_device.setdefault(like.device, []).append(i)
    made: dict[int, Tensor] = {}
    for device, positions in by_device.items():
        sizes = [likes[i].numel() * slots[i].dtype.itemsize for i in positions]
        for i, storage in zip(positions, _storages(sizes, device), strict=True):
            part = torch.empty(0, dtype=slots[i].dtype, device=device)
            part.set_(storage, 0, likes[i].shape, dense_strides(likes[i]))
            made[i] = sharding.sharded_like(_filled(part, slots[i]), slots[i].like)
    return [made[i] for i in range(len(slots))]


def _filled(part: Tensor, slot: TensorSpec) -> Tensor:
    if slot.value is None:
        return part.zero_()
    value = quantization.dequantize(slot.value, slot.stream)
    value = value.to_dense() if value.is_sparse else value
    if value.shape != slot.like.shape:
        old = sharding.full_tensor(value)
        value = old.new_zeros(slot.like.shape)
        value[tuple(map(slice, old.shape))] = old
    return part.copy_(sharding.matching_shard(value, slot.like))


def _same(a: MaybeQuantized, b: MaybeQuantized) -> bool:
    return [*map(id, quantization.tensors_of(a))] == [*map(id, quantization.tensors_of(b))]


def reuse_or_allocate(
    wanted: Sequence[Mapping[str, TensorSpec]], owned: Sequence[Mapping[str, Any]] | None = None
) -> list[dict[str, MaybeQuantized]]:
    """A tensor for each slot: its value where that suits the slot, and otherwise a new one.

    With `owned`, a value is kept only if it is the very tensor that `owned` has in its place, so
    that what is loaded is never shared with its source. Each key's new tensors lie end to end.
    """
    entries: list[dict[str, Any]] = [dict.fromkeys(slots) for slots in wanted]
    missing: dict[str, list[int]] = {}
    for i, slots in enumerate(wanted):
        for key, slot in slots.items():
            if (owned is None or _same(owned[i].get(key), slot.value)) and slot.is_reusable():
                entries[i][key] = slot.value
            else:
                missing.setdefault(key, []).append(i)
    for key, positions in missing.items():
        for i, tensor in zip(positions, allocate([wanted[i][key] for i in positions]), strict=True):
            entries[i][key] = tensor
    return entries
