"""csrc/storage.h and codecs.h in Triton: loads and stores of each format, and their arithmetic.

Those two files explain the formats. A *cursor* locates a block of elements in a span. It is a tuple
of the streams' addresses, the elements' indices and mask, and their quantization groups' indices
and mask. Both masks are None for a full block.
"""

import triton
import triton.language as tl

from .._native.extension import _C

WEIGHT, GRAD, MOMENTUM, VARIANCE, IMPORTANCE, ANCHOR, CORRECTION = (
    tl.constexpr(_C.streams.index(name))
    for name in ("weight", "grad", "momentum", "variance", "importance", "anchor", "correction")
)
NUM_VALUES = CORRECTION  # rules see the streams before this one
# Added to a quantizable stream's index, this gives the stream of its scales.
SCALE_STREAM_OFFSET = tl.constexpr(_C.streams.index("momentumScale") - MOMENTUM.value)
GROUP_SIZE = tl.constexpr(_C.group_size)
ABSENT, FLOAT32, FLOAT64, BFLOAT16, FLOAT16, INT16, QUANTIZED8 = map(tl.constexpr, range(7))
STOCHASTIC, MISALIGNED = map(tl.constexpr, _C.layout_flags)

SIGN_BIT = tl.constexpr(0x80000000)
HALF_MIN = tl.constexpr(2.0**-14)
HALF_REBIAS = tl.constexpr(112 << 23)
HALF_INFINITY = tl.constexpr(31 << 23)
EXPONENT_ONE = tl.constexpr(1 << 23)
GOLDEN_RATIO = tl.constexpr(0x9E3779B9)
MAX_QUANTIZED, MIN_SCALE = tl.constexpr(254 << 23), tl.constexpr(4 << 23)
IMPORTANCE_STEP = tl.constexpr((1 << 23) // 7 + 1)


@triton.constexpr_function
def format_of(layout: int, stream: int) -> int:
    return layout >> 4 * stream & 15


@triton.constexpr_function
def has_quantized(layout: int) -> bool:
    return any(layout >> 4 * stream & 15 == QUANTIZED8 for stream in range(NUM_VALUES.value))


@triton.jit
def _as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _from_word(FORMAT: tl.constexpr, word: tl.tensor) -> tl.tensor:
    if FORMAT == FLOAT16:
        abs_value = (word & 0x7FFFFFFF) >> 3
        normal = tl.where(
            abs_value < HALF_INFINITY, abs_value + HALF_REBIAS, abs_value | 0x7F800000
        )
        subnormal = _as_bits(_as_float(normal + EXPONENT_ONE) - HALF_MIN)
        word = tl.where(abs_value < EXPONENT_ONE, subnormal, normal) | (word & SIGN_BIT)
    return _as_float(word)


@triton.jit
def _to_word(FORMAT: tl.constexpr, x: tl.tensor) -> tl.tensor:
    if FORMAT == FLOAT16:
        abs_value = tl.abs(x)
        subnormal = _as_bits(abs_value + HALF_MIN) - EXPONENT_ONE
        finite = tl.where(abs_value < HALF_MIN, subnormal, _as_bits(abs_value)) - HALF_REBIAS
        word = tl.where(abs_value < 65536.0, finite, HALF_INFINITY) << 3 | (_as_bits(x) & SIGN_BIT)
        return tl.where(x == x, word, 0x7E000000)
    else:
        return tl.where(x == x, _as_bits(x), 0x7FC00000)


@triton.jit
def hash32(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def noise_of(seed: tl.tensor, steps: tl.tensor) -> tl.tuple:
    key = hash32(seed)
    return key, (steps * GOLDEN_RATIO & 0xFF000000) | hash32(key + steps) >> 8


@triton.jit
def noise_at(noise: tl.tuple, group: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return hash32(noise[0] + group.to(tl.uint32)) + noise[1] + slot.to(tl.uint32) * GOLDEN_RATIO


@triton.jit
def _dither(noise: tl.tensor, STREAM: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    SHIFT: tl.constexpr = 32 - BITS if STREAM == WEIGHT else 0 if STREAM == MOMENTUM else 24 - BITS
    return noise >> SHIFT & (1 << BITS) - 1


@triton.jit
def _decode(code: tl.tensor, scale: tl.tensor, STREAM: tl.constexpr) -> tl.tensor:
    if STREAM == MOMENTUM:
        abs_value = _as_float(((code & 0x7F) << 20) + scale) - _as_float(scale)
        return _as_float(_as_bits(abs_value) | (code << 24 & SIGN_BIT))
    elif STREAM == VARIANCE:
        return _as_float((code << 20) + scale)
    else:
        return _as_float(tl.where(code == 0, 0, code * IMPORTANCE_STEP + scale))


@triton.jit
def _encode(x: tl.tensor, rounding: tl.tensor, STREAM: tl.constexpr) -> tl.tuple:
    """Quantizes `x`, of shape [groups, GROUP_SIZE]. Returns the codes and each group's scale."""
    BELOW: tl.constexpr = (14 if STREAM == MOMENTUM else 30 if STREAM == VARIANCE else 35) << 23
    abs_value = tl.minimum(_as_bits(x) & 0x7FFFFFFF, MAX_QUANTIZED)
    largest = tl.max(abs_value, 1, keep_dims=True).to(tl.uint32)
    scale = tl.maximum(largest & 0x7F800000, MIN_SCALE + BELOW) - BELOW
    if STREAM == MOMENTUM:
        code = (_as_bits(_as_float(abs_value) + _as_float(scale)) - scale + rounding) >> 20
        code = tl.where(x < 0, code | 0x80, code)
    elif STREAM == VARIANCE:
        code = (tl.maximum(abs_value, scale) - scale + rounding) >> 20
    else:
        above_scale = tl.maximum(abs_value, scale + IMPORTANCE_STEP) - scale
        code = tl.where(abs_value == 0, 0, (above_scale + rounding * 8 // 7) // IMPORTANCE_STEP)
    return code, scale


@triton.jit
def _scales(data: tl.tuple, STREAM: tl.constexpr) -> tl.tensor:
    return data[STREAM + SCALE_STREAM_OFFSET].to(tl.pointer_type(tl.uint8))


@triton.jit
def _pointer(address: tl.tensor, DTYPE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    pointer = address.to(tl.pointer_type(DTYPE))
    if not MISALIGNED & LAYOUT:
        pointer = tl.multiple_of(pointer, 16)  # without this, no 128-bit accesses
    return pointer


@triton.jit
def load(
    cursor: tl.tuple, STREAM: tl.constexpr, LAYOUT: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """One stream's elements as T. An absent stream, and anything masked, reads as zero."""
    data, index, mask, group, group_mask = cursor
    FORMAT: tl.constexpr = format_of(LAYOUT, STREAM)
    OTHER: tl.constexpr = None if mask is None else 0
    if FORMAT == ABSENT:
        return tl.zeros(index.shape, T)
    elif FORMAT < BFLOAT16:
        return tl.load(_pointer(data[STREAM], T, LAYOUT) + index, mask, OTHER)
    elif FORMAT == QUANTIZED8:
        code = tl.load(_pointer(data[STREAM], tl.uint8, LAYOUT) + index, mask, OTHER)
        exponent = tl.load(_scales(data, STREAM) + group, group_mask, OTHER)
        return _decode(code.to(tl.uint32), exponent.to(tl.uint32) << 23, STREAM)
    else:
        half = tl.load(_pointer(data[STREAM], tl.uint16, LAYOUT) + index, mask, OTHER)
        word = half.to(tl.uint32) << 16
        if STREAM == WEIGHT and format_of(LAYOUT, CORRECTION) != ABSENT:
            correction = tl.load(_pointer(data[CORRECTION], tl.int16, LAYOUT) + index, mask, OTHER)
            total = word + _as_bits(correction.to(tl.int32))
            word = tl.where((total ^ word) < SIGN_BIT, total, word)
        return _from_word(FORMAT, word)


@triton.jit
def store(
    cursor: tl.tuple, value: tl.tensor, noise: tl.tensor, STREAM: tl.constexpr, LAYOUT: tl.constexpr
) -> None:
    """Rounds `value` to the stream's format and writes it. An absent stream is not written."""
    data, index, mask, group, group_mask = cursor
    FORMAT: tl.constexpr = format_of(LAYOUT, STREAM)
    if FORMAT == QUANTIZED8:
        half_step = tl.full((), 1 << 19, tl.uint32)
        rounding = _dither(noise, STREAM, 20) if STOCHASTIC & LAYOUT else half_step
        code, scale = _encode(value, rounding, STREAM)
        tl.store(_pointer(data[STREAM], tl.uint8, LAYOUT) + index, code.to(tl.uint8), mask)
        tl.store(_scales(data, STREAM) + group, (scale >> 23).to(tl.uint8), group_mask)
    elif FORMAT >= BFLOAT16:
        word = _to_word(FORMAT, value)
        if STREAM == WEIGHT and format_of(LAYOUT, CORRECTION) != ABSENT:
            tl.store(
                _pointer(data[CORRECTION], tl.uint16, LAYOUT) + index, word.to(tl.uint16), mask
            )
            word += 0x8000
        elif STOCHASTIC & LAYOUT:
            word += _dither(noise, STREAM, 16)
        else:
            word += 0x7FFF + (word >> 16 & 1)
        tl.store(
            _pointer(data[STREAM], tl.uint16, LAYOUT) + index, (word >> 16).to(tl.uint16), mask
        )
    elif FORMAT != ABSENT:
        tl.store(_pointer(data[STREAM], value.dtype, LAYOUT) + index, value, mask)
