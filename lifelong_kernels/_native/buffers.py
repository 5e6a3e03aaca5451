"""Allocates optimizer and penalty state (momentum, moments, importance, anchor) in flat buffers.

Callers describe each tensor with a `TensorSpec`, and get the tensors from `reuse_or_allocate`.
"""

from bisect import bisect_right
from collections import defaultdict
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
# Small tensors share a buffer of up to this size, and a larger tensor gets its own. A buffer is
# freed with its last tensor, so one huge buffer would keep released state in memory.
_MAX_SHARED_BYTES = 16 << 20


class TensorSpec(NamedTuple):
    """Describes a state tensor with the shape, memory order, device and sharding of `like`."""

    like: Tensor
    dtype: torch.dtype  # uint8 means quantized
    value: MaybeQuantized = None  # the content; None means zeros, and a smaller one is zero-padded
    stream: str = ""  # selects the 8-bit code: "momentum", "variance" or "importance"

    def parts(self) -> list["TensorSpec"]:
        """A spec for each plain tensor: this spec itself, or one each for codes and scales.

        Codes and scales have a `value` only if it can be copied without requantizing.
        """
        if self.dtype != torch.uint8:
            return [self]
        likes, value = (self.like, quantization.scales_like(self.like)), self.value
        copyable = quantization.is_quantized(value) and value["codes"].shape == self.like.shape
        values = quantization.tensors_of(value) if copyable else (None, None)
        return [TensorSpec(like, self.dtype, v) for like, v in zip(likes, values, strict=True)]

    def is_reusable(self) -> bool:
        """Whether `value` already matches the spec, so that nothing needs to be allocated."""
        return all(map(_is_reusable, self.parts()))


def _is_reusable(spec: TensorSpec) -> bool:
    value = spec.value
    if not isinstance(value, Tensor) or value.dtype != spec.dtype or value.shape != spec.like.shape:
        return False
    shard, like = sharding.local(value), sharding.local(spec.like)
    return (
        shard.device == like.device
        and not (shard.is_sparse or shard.is_conj() or shard.is_neg())
        and shard.stride() == dense_strides(like)
        and sharding.same_sharding(value, spec.like)
    )


def state_dtype(param: Tensor, compact: Compact) -> torch.dtype:
    """The dtype of a parameter's moments and importance. uint8 means quantized."""
    if param.dtype == torch.float64 or param.is_complex():
        return param.dtype
    if compact == "8bit" and quantization.can_quantize(param):
        return torch.uint8
    return torch.bfloat16 if compact else torch.float32


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Strides with the tensor's order of dimensions, but with no gaps between elements."""
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def fits_in(shape: torch.Size, larger: torch.Size) -> bool:
    """Whether zero-padding can turn `shape` into `larger`, as when a vocabulary grows."""
    return len(shape) == len(larger) and all(a <= b for a, b in zip(shape, larger, strict=True))


def aligned_offsets(byte_counts: Sequence[int]) -> list[int]:
    """The byte offset of each tensor in a shared buffer, followed by the buffer's size."""
    return [0, *accumulate(-(-count // ALIGNMENT) * ALIGNMENT for count in byte_counts)]


def allocate_bytes(count: int, device: torch.device) -> Tensor:
    """An uninitialized uint8 buffer, in huge pages where the system grants them."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "state cannot be created during CUDA graph capture, because every replay would reset "
            "it; run one step before capturing"
        )
    buffer = torch.empty(count, dtype=torch.uint8, device=device)
    if buffer.is_cpu:
        _C.advise_huge_pages(buffer.data_ptr(), count)
    return buffer


def _storages(sizes: Sequence[int], device: torch.device) -> Iterator[torch.UntypedStorage]:
    """Storage slices and not tensor views, because torch.save writes a view's whole storage."""
    starts, first = aligned_offsets(sizes), 0
    while first < len(sizes):
        last = max(bisect_right(starts, starts[first] + _MAX_SHARED_BYTES) - 1, first + 1)
        buffer = allocate_bytes(starts[last] - starts[first], device).untyped_storage()
        for start, size in zip(starts[first:last], sizes[first:last], strict=True):
            start -= starts[first]
            yield buffer[start : start + size] if size else torch.UntypedStorage(device=device)
        first = last


@torch.inference_mode(False)
@torch.no_grad()
def _allocate(specs: Sequence[TensorSpec]) -> list[MaybeQuantized]:
    """New state for the specs. Values are converted one at a time, to limit temporary memory."""
    parts_by_spec = [spec.parts() for spec in specs]
    tensors = iter(_allocate_plain([part for parts in parts_by_spec for part in parts]))
    made: list[MaybeQuantized] = []
    for spec, parts in zip(specs, parts_by_spec, strict=True):
        quantized = len(parts) > 1
        made.append({k: next(tensors) for k in quantization.KEYS} if quantized else next(tensors))
        if parts[0].value is None and spec.value is not None:  # the value needs quantizing
            values = torch.empty_like(sharding.local(spec.like), dtype=torch.float32)
            quantization.quantize(_fill(values, spec), made[-1], spec.stream)
    return made


def _allocate_plain(specs: Sequence[TensorSpec]) -> list[Tensor]:
    """One filled tensor for each spec, adjacent in memory on each device."""
    likes = [sharding.local(spec.like) for spec in specs]
    sizes = defaultdict(list)
    for spec, like in zip(specs, likes, strict=True):
        sizes[like.device].append(like.numel() * spec.dtype.itemsize)
    storages = {device: _storages(sizes[device], device) for device in sizes}
    made = []
    for spec, like in zip(specs, likes, strict=True):
        shard = torch.empty(0, dtype=spec.dtype, device=like.device)
        shard.set_(next(storages[like.device]), 0, like.shape, dense_strides(like))
        made.append(sharding.sharded_like(_fill(shard, spec), spec.like))
    return made


def _fill(shard: Tensor, spec: TensorSpec) -> Tensor:
    """Copies this rank's shard of `spec.value`, dequantized and zero-padded, into `shard`."""
    if spec.value is None:
        return shard.zero_()
    value = quantization.dequantize(spec.value, spec.stream)
    value = value.to_dense() if value.is_sparse else value
    if value.shape != spec.like.shape:
        old = sharding.full_tensor(value)
        value = old.new_zeros(spec.like.shape)
        value[tuple(map(slice, old.shape))] = old
    return shard.copy_(sharding.matching_shard(value, spec.like))


def zeros_without_memory(spec: TensorSpec) -> MaybeQuantized:
    """Read-only zeros in the spec's form, which all share one element."""
    made = []
    for like, dtype, _, _ in spec.parts():
        shard = sharding.local(like)
        made.append(
            sharding.sharded_like(shard.new_zeros((), dtype=dtype).expand(shard.shape), like)
        )
    return dict(zip(quantization.KEYS, made, strict=True)) if len(made) > 1 else made[0]


def _identical(a: MaybeQuantized, b: MaybeQuantized) -> bool:
    return [*map(id, quantization.tensors_of(a))] == [*map(id, quantization.tensors_of(b))]


def reuse_or_allocate(
    wanted: Sequence[Mapping[str, TensorSpec]], owned: Sequence[Mapping[str, Any]] | None = None
) -> list[dict[str, MaybeQuantized]]:
    """Replaces each spec by its value if that already matches, and otherwise by a converted copy.

    Args:
        wanted: For each parameter, its specs by key. New tensors of one key are adjacent in memory.
        owned: For each parameter, its current state. If given, a value is reused only if it is that
            very tensor, so that loaded state never shares memory with the checkpoint.
    """
    entries: list[dict[str, Any]] = [dict.fromkeys(specs) for specs in wanted]
    missing = defaultdict(list)
    for i, specs in enumerate(wanted):
        for key, spec in specs.items():
            if (owned is None or _identical(owned[i].get(key), spec.value)) and spec.is_reusable():
                entries[i][key] = spec.value
            else:
                missing[key].append(i)
    for key, indices in missing.items():
        for i, tensor in zip(indices, _allocate([wanted[i][key] for i in indices]), strict=True):
            entries[i][key] = tensor
    return entries
