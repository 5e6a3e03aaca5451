"""csrc/cuda/kernels.cuh in Triton: `prepare` once per span, then `update` once per chunk.

`table` holds a Call and then the Spans of csrc/span.h. `prepared` has a row for each span: its
slots (none in a skipped step), its noise, and its rule's coefficients.
"""

import triton
import triton.language as tl

from .. import _C
from .storage import GROUP, STREAMS, VALUES, is_coded, load, noise_at, noise_of, store

CALL, STRENGTH, LIVE_STRENGTH, GRAD_SCALE, FOUND_INF = (
    tl.constexpr(_C.words[f"Call{field}"])
    for field in ("", ".fixed_strength", ".live_strength", ".grad_scale", ".found_inf")
)
SPAN, SIZE, ROW, FIRST_CHUNK, STEP, LR, SEED, SETTINGS = (
    tl.constexpr(_C.words[f"Span{field}"])
    for field in ("", ".size", ".row", ".first_chunk", ".step", ".lr", ".seed", ".settings")
)
PREPARED = tl.constexpr(16)


@triton.jit
def _double(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float64, bitcast=True)


@triton.jit
def _live_scalar(words: tl.tensor, fallback: tl.tensor) -> tl.tensor:
    as_float, as_double = tl.load(words), tl.load(words + 1)
    value = fallback
    if as_float != 0:
        value = tl.load(as_float.to(tl.pointer_type(tl.float32))).to(tl.float64)
    if as_double != 0:
        value = tl.load(as_double.to(tl.pointer_type(tl.float64)))
    return value


@triton.jit
def _row(pointer: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    row = (tl.load(pointer),)
    for i in tl.static_range(1, COUNT):
        row += (tl.load(pointer + i),)  # type: ignore[assignment]
    return row


@triton.jit
def _padded(row: tl.tensor) -> tl.tensor:
    return tl.cdiv(row, GROUP) * GROUP


@triton.jit
def _slots(begin: tl.tensor, COUNT: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
    """Slots from `begin` on, and their groups. With codes, each group is a row."""
    begin = tl.multiple_of(begin, COUNT)
    if is_coded(LAYOUT):
        group = begin // GROUP + tl.arange(0, COUNT // GROUP)[:, None]
        return group * GROUP + tl.arange(0, GROUP)[None, :], group
    else:
        slot = begin + tl.arange(0, COUNT)
        return slot, slot.to(tl.uint64) // GROUP


@triton.jit(do_not_specialize=["first"])
def prepare(
    table: tl.tensor,
    prepared: tl.tensor,
    first: tl.int32,
    COEFFICIENTS: tl.constexpr,
    ORDER: tl.constexpr,
    TAKEN: tl.constexpr,
    COUNT: tl.constexpr,
    T: tl.constexpr,
) -> None:
    index = (first + tl.program_id(0)).to(tl.int64)
    span, own = table + CALL + index * SPAN, prepared + index * PREPARED
    zero = tl.zeros((), tl.float64)
    skipped = _live_scalar(table + FOUND_INF, zero) != 0

    steps, counter = zero, tl.load(span + STEP)
    if counter != 0:
        step = counter.to(tl.pointer_type(tl.float64))
        steps = tl.load(step) + tl.where(skipped, zero, zero + 1)
        tl.debug_barrier()  # every thread reads the count before one writes it
        tl.store(step, steps)
    seed = tl.load(span + SEED).to(tl.uint32)
    size, row = tl.load(span + SIZE), tl.load(span + ROW)
    slots = tl.where(row == 0, size, size // tl.maximum(row, 1) * _padded(row))
    tl.store(own, tl.where(skipped, 0, slots))
    noise = noise_of(seed, steps.to(tl.int64).to(tl.uint32))
    for i in tl.static_range(2):
        tl.store((own + 1).to(tl.pointer_type(tl.uint32)) + i, noise[i])

    strength = _live_scalar(table + LIVE_STRENGTH, _double(table + STRENGTH))
    arguments = (steps, strength, _live_scalar(table + GRAD_SCALE, zero + 1))
    for i in tl.static_range(TAKEN):  # ORDER has a hex digit for each setting that the rule takes
        value = _double(span + SETTINGS + (ORDER >> 4 * i & 15))
        if ORDER >> 4 * i & 15 == 0:
            value = _live_scalar(span + LR, value)
        arguments += (value,)  # type: ignore[assignment]
    coefficients = COEFFICIENTS(*arguments)
    for i in tl.static_range(COUNT):
        tl.store((own + 2).to(tl.pointer_type(T)) + i, coefficients[i].to(T))


@triton.jit
def _visit(
    data: tl.tuple,
    coefficients: tl.tuple,
    noise: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    group: tl.tensor,
    group_mask: tl.tensor,
    APPLY: tl.constexpr,
    WRITES: tl.constexpr,
    LAYOUT: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    e = (load(data, at, mask, group, group_mask, 0, LAYOUT, T),)
    for stream in tl.static_range(1, VALUES):
        e += (load(data, at, mask, group, group_mask, stream, LAYOUT, T),)  # type: ignore[assignment]
    e, terms = APPLY(coefficients, e, LAYOUT)
    for stream in tl.static_range(VALUES):
        if WRITES >> stream & 1:
            store(data, at, mask, group, group_mask, e[stream], noise, stream, LAYOUT)
    return terms


@triton.jit(do_not_specialize=["first", "spans", "chunks", "partial_sums"])
def update(
    table: tl.tensor,
    prepared: tl.tensor,
    first: tl.int32,
    spans: tl.int32,
    chunks: tl.int64,
    partial_sums: tl.int64,
    APPLY: tl.constexpr,
    COUNT: tl.constexpr,
    WRITES: tl.constexpr,
    SUMS: tl.constexpr,
    LAYOUT: tl.constexpr,
    T: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    total = tl.zeros(_slots(chunk * CHUNK, BLOCK, LAYOUT)[0].shape, tl.float64)
    tail_total = tl.zeros(_slots(chunk * CHUNK, TAIL, LAYOUT)[0].shape, tl.float64)
    while chunk < chunks:
        # The last span that starts at or before this chunk.
        index, left = first.to(tl.int64), spans
        while left > 1:
            half = left // 2
            later = tl.load(table + CALL + (index + half) * SPAN + FIRST_CHUNK) <= chunk
            index = tl.where(later, index + half, index)
            left = left - half
        span, own = table + CALL + index * SPAN, prepared + index * PREPARED
        data = _row(span, STREAMS)
        c = _row((own + 2).to(tl.pointer_type(T)), COUNT)
        noise = _row((own + 1).to(tl.pointer_type(tl.uint32)), 2)
        row = tl.load(span + ROW) if is_coded(LAYOUT) else 0

        begin = (chunk - tl.load(span + FIRST_CHUNK)) * CHUNK
        end = tl.minimum(begin + CHUNK, tl.load(own))
        while (begin + BLOCK <= end) & (row == 0):  # a mask would rule out 128-bit accesses
            slot, group = _slots(begin, BLOCK, LAYOUT)
            own_noise = noise_at(noise, group, slot)
            total += _visit(data, c, own_noise, slot, None, group, None, APPLY, WRITES, LAYOUT, T)
            begin += BLOCK
        while begin < end:  # narrower, or its scalar accesses would set the register count
            slot, group = _slots(begin, TAIL, LAYOUT)
            own_noise, at, mask = noise_at(noise, group, slot), slot, slot < end
            if is_coded(LAYOUT):
                length = tl.where(row == 0, end, row)
                rows = group * GROUP // _padded(length)
                column = slot - rows * _padded(length)
                at, mask = rows * length + column, mask & (column < length)
            live = group * GROUP < end
            tail_total += _visit(
                data, c, own_noise, at, mask, group, live, APPLY, WRITES, LAYOUT, T
            )
            begin += TAIL
        chunk += tl.num_programs(0)
    if SUMS:
        out = partial_sums.to(tl.pointer_type(tl.float64)) + tl.program_id(0)
        tl.store(out, tl.sum(total) + tl.sum(tail_total))
