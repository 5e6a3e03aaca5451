"""csrc/cuda/kernels.cuh in Triton: `prepare` once per span, then `update` once per chunk.

Both kernels read two int64 arrays. `records` holds a CallScalars struct and then the Span structs
of csrc/span.h. `prepared` has PREPARED_SIZE entries for each span: its number of slots (0 in a
skipped step), the state of its rounding noise, and its rule's coefficients.
"""

import triton
import triton.language as tl

from .._native.extension import _C
from .storage import GROUP_SIZE, NUM_VALUES, has_quantized, load, noise_at, noise_of, store

# The sizes of the two structs and the offsets of their fields, in units of int64.
CALL_SIZE, STRENGTH, DEVICE_STRENGTH, GRAD_SCALE, FOUND_INF = (
    tl.constexpr(_C.struct_layout[f"CallScalars{field}"])
    for field in ("", ".fixed_strength", ".device_strength", ".grad_scale", ".found_inf")
)
SPAN_SIZE, SIZE, ROW_LENGTH, FIRST_CHUNK, STEP, LR, SEED, SETTINGS = (
    tl.constexpr(_C.struct_layout[f"Span{field}"])
    for field in ("", ".size", ".row_length", ".first_chunk", ".step", ".lr", ".seed", ".settings")
)
PREPARED_SIZE, NUM_STREAMS = tl.constexpr(16), tl.constexpr(len(_C.streams))


@triton.jit
def _load_double(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float64, bitcast=True)


@triton.jit
def _device_scalar(field: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Reads a DeviceScalar struct. Returns `value` if neither of its pointers is set."""
    as_float, as_double = tl.load(field), tl.load(field + 1)
    if as_float != 0:
        value = tl.load(as_float.to(tl.pointer_type(tl.float32))).to(tl.float64)
    if as_double != 0:
        value = tl.load(as_double.to(tl.pointer_type(tl.float64)))
    return value


@triton.jit
def _load_tuple(pointer: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = (tl.load(pointer),)
    for i in tl.static_range(1, COUNT):
        values += (tl.load(pointer + i),)  # type: ignore[assignment]
    return values


@triton.jit
def _padded(row_length: tl.tensor) -> tl.tensor:
    return tl.cdiv(row_length, GROUP_SIZE) * GROUP_SIZE


@triton.jit
def _slots(begin: tl.tensor, COUNT: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
    """COUNT slots from `begin` on, and their quantization groups.

    For a quantized layout the slots are 2-D, [group, position in the group].
    """
    begin = tl.multiple_of(begin, COUNT)
    if has_quantized(LAYOUT):
        group = begin // GROUP_SIZE + tl.arange(0, COUNT // GROUP_SIZE)[:, None]
        return group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :], group
    else:
        slot = begin + tl.arange(0, COUNT)
        return slot, slot.to(tl.uint64) // GROUP_SIZE


@triton.jit(do_not_specialize=["first"])
def prepare(
    records: tl.tensor,
    prepared: tl.tensor,
    first: tl.int32,
    COEFFICIENTS: tl.constexpr,
    NUM_SETTINGS: tl.constexpr,
    SETTING_NAMES: tl.constexpr,  # unused, but makes their order part of Triton's cache key
    T: tl.constexpr,
) -> None:
    """One program per span increments the step count and computes the rule's coefficients."""
    span_index = (first + tl.program_id(0)).to(tl.int64)
    span = records + CALL_SIZE + span_index * SPAN_SIZE
    span_prepared = prepared + span_index * PREPARED_SIZE
    zero = tl.zeros((), tl.float64)
    skipped = _device_scalar(records + FOUND_INF, zero) != 0

    steps, counter = zero, tl.load(span + STEP)
    if counter != 0:
        step = counter.to(tl.pointer_type(tl.float64))
        steps = tl.load(step) + tl.where(skipped, zero, zero + 1)
        tl.debug_barrier()  # every thread reads the count before one writes it
        tl.store(step, steps)
    seed = tl.load(span + SEED).to(tl.uint32)
    size, row_length = tl.load(span + SIZE), tl.load(span + ROW_LENGTH)
    slots = tl.where(row_length == 0, size, size // tl.maximum(row_length, 1) * _padded(row_length))
    tl.store(span_prepared, tl.where(skipped, 0, slots))
    noise = noise_of(seed, steps.to(tl.int64).to(tl.uint32))
    for i in tl.static_range(len(noise)):
        tl.store((span_prepared + 1).to(tl.pointer_type(tl.uint32)) + i, noise[i])

    strength = _device_scalar(records + DEVICE_STRENGTH, _load_double(records + STRENGTH))
    inputs = (steps, strength, _device_scalar(records + GRAD_SCALE, zero + 1))
    for i in tl.static_range(NUM_SETTINGS):
        value = _load_double(span + SETTINGS + i)
        if i == 0:  # Span::lr overrides the first setting
            value = _device_scalar(span + LR, value)
        inputs += (value,)  # type: ignore[assignment]
    coefficients = COEFFICIENTS(inputs)
    for i in tl.static_range(len(coefficients)):
        tl.store((span_prepared + 3).to(tl.pointer_type(T)) + i, coefficients[i].to(T))


@triton.jit
def _visit(
    cursor: tl.tuple,
    coefficients: tl.tuple,
    noise: tl.tuple,
    APPLY: tl.constexpr,
    WRITES: tl.constexpr,
    LAYOUT: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Loads, applies the rule and stores, as in csrc/visit.h. Returns a reduction's terms."""
    e = (load(cursor, 0, LAYOUT, T),)
    for stream in tl.static_range(1, NUM_VALUES):
        e += (load(cursor, stream, LAYOUT, T),)  # type: ignore[assignment]
    e, terms = APPLY(coefficients, e, LAYOUT)
    for stream in tl.static_range(NUM_VALUES):
        if WRITES >> stream & 1:
            store(cursor, e[stream], noise, stream, LAYOUT)
    return terms


@triton.jit(do_not_specialize=["first", "spans", "chunks", "partial_sums"])
def update(
    records: tl.tensor,
    prepared: tl.tensor,
    first: tl.int32,
    spans: tl.int32,
    chunks: tl.int64,
    partial_sums: tl.int64,
    APPLY: tl.constexpr,
    NUM_COEFFICIENTS: tl.constexpr,
    WRITES: tl.constexpr,
    IS_REDUCTION: tl.constexpr,
    LAYOUT: tl.constexpr,
    T: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """Applies the rule to one chunk per program. A reduction strides over the chunks."""
    chunk = tl.program_id(0).to(tl.int64)
    total = tl.zeros(_slots(chunk * CHUNK, BLOCK, LAYOUT)[0].shape, tl.float64)
    tail_total = tl.zeros(_slots(chunk * CHUNK, TAIL, LAYOUT)[0].shape, tl.float64)
    while chunk < chunks:
        # The last span that starts at or before this chunk.
        span_index, remaining = first.to(tl.int64), spans
        while remaining > 1:
            half = remaining // 2
            middle = records + CALL_SIZE + (span_index + half) * SPAN_SIZE
            later = tl.load(middle + FIRST_CHUNK) <= chunk
            span_index = tl.where(later, span_index + half, span_index)
            remaining = remaining - half
        span = records + CALL_SIZE + span_index * SPAN_SIZE
        span_prepared = prepared + span_index * PREPARED_SIZE
        data = _load_tuple(span, NUM_STREAMS)
        coefficients = _load_tuple((span_prepared + 3).to(tl.pointer_type(T)), NUM_COEFFICIENTS)
        noise = _load_tuple((span_prepared + 1).to(tl.pointer_type(tl.uint32)), 3)
        row_length = tl.load(span + ROW_LENGTH) if has_quantized(LAYOUT) else 0

        begin = (chunk - tl.load(span + FIRST_CHUNK)) * CHUNK
        end = tl.minimum(begin + CHUNK, tl.load(span_prepared))
        while (begin + BLOCK <= end) & (row_length == 0):  # a mask would rule out 128-bit accesses
            slot, group = _slots(begin, BLOCK, LAYOUT)
            cursor, slot_noise = (
                (data, slot, None, group, None),
                noise_at(noise, group, slot & (GROUP_SIZE - 1)),
            )
            total += _visit(cursor, coefficients, slot_noise, APPLY, WRITES, LAYOUT, T)
            begin += BLOCK
        while begin < end:  # a smaller block, because masked scalar accesses need more registers
            slot, group = _slots(begin, TAIL, LAYOUT)
            slot_noise, index, mask = (
                noise_at(noise, group, slot & (GROUP_SIZE - 1)),
                slot,
                slot < end,
            )
            if has_quantized(LAYOUT):
                length = tl.where(row_length == 0, end, row_length)
                row = group * GROUP_SIZE // _padded(length)
                column = slot - row * _padded(length)
                index, mask = row * length + column, mask & (column < length)
            tail = data, index, mask, group, group * GROUP_SIZE < end
            tail_total += _visit(tail, coefficients, slot_noise, APPLY, WRITES, LAYOUT, T)
            begin += TAIL
        chunk += tl.num_programs(0)
    if IS_REDUCTION:
        out = partial_sums.to(tl.pointer_type(tl.float64)) + tl.program_id(0)
        tl.store(out, tl.sum(total) + tl.sum(tail_total))
