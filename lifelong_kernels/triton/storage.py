"""The codecs of csrc in Triton: loads and stores of each format, and their arithmetic.

storage.h, quantization.h and noise.h explain them. A *cursor* locates a block of elements in a
span. It is a tuple of the streams' addresses, the elements' indices and mask, and their
quantization groups' indices and mask. Both masks are None for a full block.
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

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
SIGN_BIT, QUIET_NAN = tl.constexpr(0x80000000), tl.constexpr(0x7FC00000)
HALF_MIN = tl.constexpr(2.0**-14)
GOLDEN_RATIO = tl.constexpr(0x9E3779B9)
MAX_EXPONENT, MIN_EXPONENT = tl.constexpr(254), tl.constexpr(4)
IMPORTANCE_STEP = tl.constexpr((1 << 23) // 7 + 1)


@triton.constexpr_function
def format_of(layout: int, stream: int) -> int:
    return layout >> 4 * stream & 15


@triton.constexpr_function
def has_quantized(layout: int) -> bool:
    return any(layout >> 4 * stream & 15 == QUANTIZED8 for stream in range(NUM_VALUES.value))


@triton.constexpr_function
def is_compact(layout: int) -> bool:
    """Whether the momentum is rounded stochastically to 16 bits or fewer."""
    return bool(layout & STOCHASTIC.value) and layout >> 4 * MOMENTUM.value & 15 >= BFLOAT16.value


@triton.jit
def _as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _to_upper_half(half: tl.tensor) -> tl.tensor:
    """`split` of csrc/pairs.h. Triton's own code takes two instructions for each odd element."""
    if INTERPRETED:
        return half.to(tl.uint32) << 16
    else:
        ASM: tl.constexpr = (
            "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, 0xFFFF0000; }"
        )
        return tl.inline_asm_elementwise(ASM, "=r,=r,r", [half], tl.uint32, True, 2)


@triton.jit
def _upper_half(word: tl.tensor) -> tl.tensor:
    """`join` of csrc/pairs.h."""
    if INTERPRETED:
        return (word >> 16).to(tl.uint16)
    else:
        ASM: tl.constexpr = "prmt.b32 $0, $1, $2, 0x7632;"
        return tl.inline_asm_elementwise(ASM, "=r,r,r", [word], tl.uint16, True, 2)


@triton.jit
def _from_word(FORMAT: tl.constexpr, word: tl.tensor) -> tl.tensor:
    if FORMAT == FLOAT16:
        normal = _as_float(word >> 3 | 0x70000000) * 2.0**-112
        abs_value = tl.where(normal < HALF_MIN, normal * 2 - HALF_MIN, normal)
        word = _as_bits(abs_value) | (word & SIGN_BIT)
    return _as_float(word)


@triton.jit
def _with_plain_nan(x: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if is_compact(LAYOUT) and not INTERPRETED:
        # A step's results all come from arithmetic, where a GPU's only NaN is 0x7FFFFFFF.
        return _as_float(tl.minimum(x.to(tl.int32, bitcast=True), QUIET_NAN))
    else:
        return _as_float(tl.where(x == x, _as_bits(x), QUIET_NAN))


@triton.jit
def _to_word(FORMAT: tl.constexpr, x: tl.tensor) -> tl.tensor:
    if FORMAT == FLOAT16:
        normal = tl.where(tl.abs(x) < HALF_MIN, (tl.abs(x) + HALF_MIN) * 0.5, tl.abs(x))
        shifted = _as_bits(normal * 2.0**112) << 3
        return tl.minimum(shifted, 0xFE000000) & (_as_bits(x) | 0x7FFFFFFF)
    else:
        return _as_bits(x)


@triton.jit
def hash32(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def noise_of(seed: tl.tensor, steps: tl.tensor) -> tl.tuple:
    """The key, the weights' offset and the state's offset, for one span in one step."""
    key = hash32(seed)
    weight_offset = (steps * GOLDEN_RATIO & 0xFF000000) | hash32(key + steps) >> 8
    return key, weight_offset, hash32((key ^ 0xFFFFFFFF) + steps)


@triton.jit
def noise_at(noise: tl.tuple, group: tl.tensor, position: tl.tensor) -> tl.tuple:
    """The noise for the weights and the noise for the state, at a position in a group."""
    key, weight_offset, state_offset = noise
    phase, distance = hash32(key + group.to(tl.uint32)), position.to(tl.uint32) * GOLDEN_RATIO
    return phase + weight_offset + distance, phase + state_offset + distance


@triton.jit
def _decode(byte: tl.tensor, scale: tl.tensor, STREAM: tl.constexpr) -> tl.tensor:
    code = byte.to(tl.uint32)
    if STREAM == MOMENTUM:
        signed_code = _as_bits(byte.to(tl.int8, bitcast=True).to(tl.int32))
        signed_scale = (signed_code & SIGN_BIT) | scale
        return _as_float((code & 0x7F) * (1 << 20) + signed_scale) - _as_float(signed_scale)
    elif STREAM == VARIANCE:
        return _as_float((code << 20) + scale)
    else:
        return _as_float(tl.where(code == 0, 0, code * IMPORTANCE_STEP + scale))


@triton.jit
def _encode(x: tl.tensor, rounding: tl.tensor, STREAM: tl.constexpr) -> tl.tuple:
    """Quantizes `x`, of shape [groups, GROUP_SIZE]. Returns the codes and the scales' exponents."""
    BELOW: tl.constexpr = 14 if STREAM == MOMENTUM else 30 if STREAM == VARIANCE else 35
    MAX_BITS: tl.constexpr = MAX_EXPONENT << 23
    if STREAM == VARIANCE:  # rounded first, as its levels do not depend on the scale
        abs_value = tl.minimum(x.to(tl.int32, bitcast=True), MAX_BITS).to(tl.uint32) + rounding
    else:
        abs_value = _as_bits(x) & 0x7FFFFFFF
    top = tl.minimum(tl.max(abs_value, 1, keep_dims=True).to(tl.uint32) >> 23, MAX_EXPONENT)
    exponent = tl.maximum(top, MIN_EXPONENT + BELOW) - BELOW
    scale = exponent << 23
    if STREAM == MOMENTUM:
        rounded = tl.minimum(_as_bits(tl.abs(x) + _as_float(scale)) + rounding, MAX_BITS)
        code = ((rounded >> 20) - exponent * 8) | (_as_bits(x) >> 24 & 0x80)
    elif STREAM == VARIANCE:
        code = (tl.maximum(abs_value, scale) >> 20) - exponent * 8
    else:
        above_scale = tl.maximum(tl.minimum(abs_value, MAX_BITS), scale + IMPORTANCE_STEP) - scale
        code = tl.where(abs_value == 0, 0, (above_scale + rounding * 8 // 7) // IMPORTANCE_STEP)
    return code, exponent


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
        return _decode(code, exponent.to(tl.uint32) << 23, STREAM)
    elif FORMAT == FLOAT16 and (STREAM != WEIGHT or format_of(LAYOUT, CORRECTION) == ABSENT):
        return tl.load(_pointer(data[STREAM], tl.float16, LAYOUT) + index, mask, OTHER).to(T)
    else:
        half = tl.load(_pointer(data[STREAM], tl.uint16, LAYOUT) + index, mask, OTHER)
        word = _to_upper_half(half)
        if STREAM == WEIGHT and format_of(LAYOUT, CORRECTION) != ABSENT:
            correction = tl.load(_pointer(data[CORRECTION], tl.int16, LAYOUT) + index, mask, OTHER)
            total = word + _as_bits(correction.to(tl.int32))
            word = tl.where((total ^ word) < SIGN_BIT, total, word)
        return _from_word(FORMAT, word)


@triton.jit
def store(
    cursor: tl.tuple, value: tl.tensor, noises: tl.tuple, STREAM: tl.constexpr, LAYOUT: tl.constexpr
) -> None:
    """Rounds `value` to the stream's format and writes it. An absent stream is not written."""
    data, index, mask, group, group_mask = cursor
    FORMAT: tl.constexpr = format_of(LAYOUT, STREAM)
    noise = noises[1] if STREAM != WEIGHT and STREAM != ANCHOR else noises[0]
    if FORMAT == QUANTIZED8:
        half_step = tl.full((), 1 << 19, tl.uint32)
        rounding = noise >> 12 if STOCHASTIC & LAYOUT else half_step
        code, exponent = _encode(_with_plain_nan(value, LAYOUT), rounding, STREAM)
        tl.store(_pointer(data[STREAM], tl.uint8, LAYOUT) + index, code.to(tl.uint8), mask)
        tl.store(_scales(data, STREAM) + group, exponent.to(tl.uint8), group_mask)
    elif FORMAT >= BFLOAT16:
        word = _to_word(FORMAT, _with_plain_nan(value, LAYOUT))
        if STREAM == WEIGHT and format_of(LAYOUT, CORRECTION) != ABSENT:
            tl.store(
                _pointer(data[CORRECTION], tl.uint16, LAYOUT) + index, word.to(tl.uint16), mask
            )
            word += 0x8000
        elif STOCHASTIC & LAYOUT:
            word += noise >> 16
        else:
            word += 0x7FFF + (word >> 16 & 1)
        tl.store(_pointer(data[STREAM], tl.uint16, LAYOUT) + index, _upper_half(word), mask)
    elif FORMAT != ABSENT:
        tl.store(_pointer(data[STREAM], value.dtype, LAYOUT) + index, value, mask)
