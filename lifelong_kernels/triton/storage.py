"""csrc/storage.h and codecs.h in Triton: loads and stores of each format, and their arithmetic."""

import triton
import triton.language as tl

from .. import _C

WEIGHT, GRAD, MOMENTUM, VARIANCE, IMPORTANCE, ANCHOR, CORRECTION = (
    tl.constexpr(_C.streams.index(name))
    for name in ("weight", "grad", "momentum", "variance", "importance", "anchor", "correction")
)
STREAMS, VALUES = tl.constexpr(len(_C.streams)), CORRECTION
SCALES = tl.constexpr(
    _C.streams.index("momentumScale") - MOMENTUM.value
)  # from a stream to its own
GROUP = tl.constexpr(_C.group)
ABSENT, FLOAT32, FLOAT64, BFLOAT16, FLOAT16, INT16, CODE = map(tl.constexpr, range(7))
STOCHASTIC, MISALIGNED = map(tl.constexpr, _C.layout_flags)

SIGN_BIT = tl.constexpr(0x80000000)
HALF_MIN = tl.constexpr(2.0**-14)
HALF_REBIAS = tl.constexpr(112 << 23)
HALF_INFINITY = tl.constexpr(31 << 23)
EXPONENT_ONE = tl.constexpr(1 << 23)
GOLDEN_TURN = tl.constexpr(0x9E3779B9)
LARGEST_CODED, LOWEST_FLOOR = tl.constexpr(254 << 23), tl.constexpr(4 << 23)
IMPORTANCE_STEP = tl.constexpr((1 << 23) // 7 + 1)


@triton.constexpr_function
def format_of(layout: int, stream: int) -> int:
    return layout >> 4 * stream & 15


@triton.constexpr_function
def is_coded(layout: int) -> bool:
    return any(layout >> 4 * stream & 15 == CODE for stream in range(VALUES.value))


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@triton.jit
def _real(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _from_word(FORMAT: tl.constexpr, word: tl.tensor) -> tl.tensor:
    if FORMAT == FLOAT16:
        size = (word & 0x7FFFFFFF) >> 3
        normal = tl.where(size < HALF_INFINITY, size + HALF_REBIAS, size | 0x7F800000)
        small = _bits(_real(normal + EXPONENT_ONE) - HALF_MIN)
        word = tl.where(size < EXPONENT_ONE, small, normal) | (word & SIGN_BIT)
    return _real(word)


@triton.jit
def _to_word(FORMAT: tl.constexpr, x: tl.tensor) -> tl.tensor:
    if FORMAT == FLOAT16:
        size = tl.abs(x)
        small = _bits(size + HALF_MIN) - EXPONENT_ONE
        finite = tl.where(size < HALF_MIN, small, _bits(size)) - HALF_REBIAS
        word = tl.where(size < 65536.0, finite, HALF_INFINITY) << 3 | (_bits(x) & SIGN_BIT)
        return tl.where(x == x, word, 0x7E000000)
    else:
        return tl.where(x == x, _bits(x), 0x7FC00000)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def noise_of(seed: tl.tensor, steps: tl.tensor) -> tl.tuple:
    key = mix(seed)
    return key, (steps * GOLDEN_TURN & 0xFF000000) | mix(key + steps) >> 8


@triton.jit
def noise_at(noise: tl.tuple, group: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return mix(noise[0] + group.to(tl.uint32)) + noise[1] + slot.to(tl.uint32) * GOLDEN_TURN


@triton.jit
def _dither(noise: tl.tensor, STREAM: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    SHIFT: tl.constexpr = 32 - BITS if STREAM == WEIGHT else 0 if STREAM == MOMENTUM else 24 - BITS
    return noise >> SHIFT & (1 << BITS) - 1


@triton.jit
def _decode(code: tl.tensor, floor: tl.tensor, STREAM: tl.constexpr) -> tl.tensor:
    if STREAM == MOMENTUM:
        size = _real(((code & 0x7F) << 20) + floor) - _real(floor)
        return _real(_bits(size) | (code << 24 & SIGN_BIT))
    elif STREAM == VARIANCE:
        return _real((code << 20) + floor)
    else:
        return _real(tl.where(code == 0, 0, code * IMPORTANCE_STEP + floor))


@triton.jit
def _encode(x: tl.tensor, nudge: tl.tensor, STREAM: tl.constexpr) -> tl.tuple:
    """The codes of a row for each group, and a column of their floors."""
    BELOW: tl.constexpr = (14 if STREAM == MOMENTUM else 30 if STREAM == VARIANCE else 35) << 23
    size = tl.minimum(_bits(x) & 0x7FFFFFFF, LARGEST_CODED)
    largest = tl.max(size, 1, keep_dims=True).to(tl.uint32)
    floor = tl.maximum(largest & 0x7F800000, LOWEST_FLOOR + BELOW) - BELOW
    if STREAM == MOMENTUM:
        code = (_bits(_real(size) + _real(floor)) - floor + nudge) >> 20
        code = tl.where(x < 0, code | 0x80, code)
    elif STREAM == VARIANCE:
        code = (tl.maximum(size, floor) - floor + nudge) >> 20
    else:
        height = tl.maximum(size, floor + IMPORTANCE_STEP) - floor
        code = tl.where(size == 0, 0, (height + nudge * 8 // 7) // IMPORTANCE_STEP)
    return code, floor


@triton.jit
def _scales(data: tl.tuple, STREAM: tl.constexpr) -> tl.tensor:
    return data[STREAM + SCALES].to(tl.pointer_type(tl.uint8))


@triton.jit
def _pointer(address: tl.tensor, DTYPE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    pointer = address.to(tl.pointer_type(DTYPE))
    if not MISALIGNED & LAYOUT:
        pointer = tl.multiple_of(pointer, 16)  # without this, no 128-bit accesses
    return pointer


@triton.jit
def load(
    data: tl.tuple,
    at: tl.tensor,
    mask: tl.tensor,
    group: tl.tensor,
    group_mask: tl.tensor,
    STREAM: tl.constexpr,
    LAYOUT: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """One stream's elements as T. An absent stream, and anything masked, reads as zero."""
    FORMAT: tl.constexpr = format_of(LAYOUT, STREAM)
    OTHER: tl.constexpr = None if mask is None else 0
    if FORMAT == ABSENT:
        return tl.zeros(at.shape, T)
    elif FORMAT < BFLOAT16:
        return tl.load(_pointer(data[STREAM], T, LAYOUT) + at, mask, OTHER)
    elif FORMAT == CODE:
        code = tl.load(_pointer(data[STREAM], tl.uint8, LAYOUT) + at, mask, OTHER)
        scale = tl.load(_scales(data, STREAM) + group, group_mask, OTHER)
        return _decode(code.to(tl.uint32), scale.to(tl.uint32) << 23, STREAM)
    else:
        half = tl.load(_pointer(data[STREAM], tl.uint16, LAYOUT) + at, mask, OTHER)
        word = half.to(tl.uint32) << 16
        if STREAM == WEIGHT and format_of(LAYOUT, CORRECTION) != ABSENT:
            low = tl.load(_pointer(data[CORRECTION], tl.int16, LAYOUT) + at, mask, OTHER)
            total = word + _bits(low.to(tl.int32))
            word = tl.where((total ^ word) < SIGN_BIT, total, word)
        return _from_word(FORMAT, word)


@triton.jit
def store(
    data: tl.tuple,
    at: tl.tensor,
    mask: tl.tensor,
    group: tl.tensor,
    group_mask: tl.tensor,
    value: tl.tensor,
    noise: tl.tensor,
    STREAM: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    FORMAT: tl.constexpr = format_of(LAYOUT, STREAM)
    if FORMAT == CODE:
        nudge = (
            _dither(noise, STREAM, 20) if STOCHASTIC & LAYOUT else tl.full((), 1 << 19, tl.uint32)
        )
        code, floor = _encode(value, nudge, STREAM)
        tl.store(_pointer(data[STREAM], tl.uint8, LAYOUT) + at, code.to(tl.uint8), mask)
        tl.store(_scales(data, STREAM) + group, (floor >> 23).to(tl.uint8), group_mask)
    elif FORMAT >= BFLOAT16:
        word = _to_word(FORMAT, value)
        if STREAM == WEIGHT and format_of(LAYOUT, CORRECTION) != ABSENT:
            tl.store(_pointer(data[CORRECTION], tl.uint16, LAYOUT) + at, word.to(tl.uint16), mask)
            word += 0x8000
        elif STOCHASTIC & LAYOUT:
            word += _dither(noise, STREAM, 16)
        else:
            word += 0x7FFF + (word >> 16 & 1)
        tl.store(_pointer(data[STREAM], tl.uint16, LAYOUT) + at, (word >> 16).to(tl.uint16), mask)
    elif FORMAT != ABSENT:
        tl.store(_pointer(data[STREAM], value.dtype, LAYOUT) + at, value, mask)
