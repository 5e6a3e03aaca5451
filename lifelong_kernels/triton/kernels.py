"""csrc/cuda/kernels.cuh in Triton: `prepare` once per span, then `update` once per chunk.

`table` holds a Call and then the Spans of csrc/span.h. `prepared` has a row for each span: its size
(zero in a skipped step), its noise key, and its rule's coefficients.
"""

import triton
import triton.language as tl

from .. import _C
from .storage import STREAMS, VALUES, load, mix, store

CALL, STRENGTH, GRAD_SCALE, FOUND_INF = (
    tl.constexpr(_C.words[f"Call{field}"])
    for field in ("", ".strength", ".grad_scale", ".found_inf")
)
SPAN, SIZE, FIRST_CHUNK, STEP, LR, SEED, SETTINGS = (
    tl.constexpr(_C.words[f"Span{field}"])
    for field in ("", ".size", ".first_chunk", ".step", ".lr", ".seed", ".settings")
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
    tl.store(own, tl.where(skipped, 0, tl.load(span + SIZE)))
    tl.store(own + 1, mix(mix(steps.to(tl.int64).to(tl.uint32)) + seed).to(tl.int64))

    arguments = (steps, _double(table + STRENGTH), _live_scalar(table + GRAD_SCALE, zero + 1))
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
    noise_key: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    APPLY: tl.constexpr,
    WRITES: tl.constexpr,
    LAYOUT: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    e = (load(data, at, mask, 0, LAYOUT, T),)
    for stream in tl.static_range(1, VALUES):
        e += (load(data, at, mask, stream, LAYOUT, T),)  # type: ignore[assignment]
    e, terms = APPLY(coefficients, e, LAYOUT)
    noise = mix(at.to(tl.uint32) + noise_key)
    for stream in tl.static_range(VALUES):
        if WRITES >> stream & 1:
            store(data, at, mask, e[stream], noise, stream, LAYOUT)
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
    total, tail_total = tl.zeros((BLOCK,), tl.float64), tl.zeros((TAIL,), tl.float64)
    chunk = tl.program_id(0).to(tl.int64)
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
        key = tl.load(own + 1).to(tl.uint32)

        begin = (chunk - tl.load(span + FIRST_CHUNK)) * CHUNK
        end = tl.minimum(begin + CHUNK, tl.load(own))
        while begin + BLOCK <= end:  # a mask would rule out 128-bit accesses
            at = tl.multiple_of(begin, BLOCK) + tl.arange(0, BLOCK)
            total += _visit(data, c, key, at, None, APPLY, WRITES, LAYOUT, T)
            begin += BLOCK
        while begin < end:  # narrower, or its scalar accesses would set the register count
            at = begin + tl.arange(0, TAIL)
            tail_total += _visit(data, c, key, at, at < end, APPLY, WRITES, LAYOUT, T)
            begin += TAIL
        chunk += tl.num_programs(0)
    if SUMS:
        out = partial_sums.to(tl.pointer_type(tl.float64)) + tl.program_id(0)
        tl.store(out, tl.sum(total) + tl.sum(tail_total))
