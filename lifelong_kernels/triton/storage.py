"""csrc/storage.h and codecs.h in Triton: loads and stores of each format, through a 32-bit word."""

import triton
import triton.language as tl

from .. import _C

WEIGHT, GRAD, MOMENTUM, VARIANCE, IMPORTANCE, ANCHOR, CORRECTION = (
    tl.constexpr(_C.streams.index(name))
    for name in ("weight", "grad", "momentum", "variance", "importance", "anchor", "correction")
)
STREAMS, VALUES = tl.constexpr(len(_C.streams)), CORRECTION
ABSENT, FLOAT32, FLOAT64, BFLOAT16, FLOAT16 = map(tl.constexpr, range(5))
STOCHASTIC, MISALIGNED = map(tl.constexpr, _C.layout_flags)

SIGN_BIT = tl.constexpr(0x80000000)
HALF_MIN = tl.constexpr(2.0**-14)
HALF_REBIAS = tl.constexpr(112 << 23)
HALF_INFINITY = tl.constexpr(31 << 23)
EXPONENT_ONE = tl.constexpr(1 << 23)


@triton.constexpr_function
def format_of(layout: int, stream: int) -> int:
    return layout >> 4 * stream & 15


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
    value: tl.tensor,
    noise: tl.tensor,
    STREAM: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    FORMAT: tl.constexpr = format_of(LAYOUT, STREAM)
    if FORMAT >= BFLOAT16:
        word = _to_word(FORMAT, value)
        if STREAM == WEIGHT and format_of(LAYOUT, CORRECTION) != ABSENT:
            tl.store(_pointer(data[CORRECTION], tl.uint16, LAYOUT) + at, word.to(tl.uint16), mask)
            word += 0x8000
        elif STOCHASTIC & LAYOUT:
            word += noise >> (16 if STREAM == WEIGHT else 0 if STREAM == MOMENTUM else 8) & 0xFFFF
        else:
            word += 0x7FFF + (word >> 16 & 1)
        tl.store(_pointer(data[STREAM], tl.uint16, LAYOUT) + at, (word >> 16).to(tl.uint16), mask)
    elif FORMAT != ABSENT:
        tl.store(_pointer(data[STREAM], value.dtype, LAYOUT) + at, value, mask)
