// Conversions between float32 and the 16-bit and 8-bit formats. Only integer operations round, so
// that every back end gets the same bits. docs/storage.md describes the formats.
//
// A 16-bit format passes through a *word*: 32 bits whose upper half is the stored number and whose
// lower half continues its mantissa. For bfloat16 the word is the float32 itself. Rounding is an
// addition to the word, and the *correction* is the lower half that the rounding left over.
#pragma once

#include "span.h"

namespace lk {

constexpr uint32_t kSignBit = 0x80000000u;
constexpr uint32_t kInfinityBits = 0xFFu << 23;
constexpr float kHalfMin = 0x1p-14f;          // the smallest normal float16
constexpr uint32_t kHalfRebias = 112u << 23;  // the difference between the exponent biases
constexpr uint32_t kHalfInfinity = 31u << 23;
constexpr uint32_t kExponentOne = 1u << 23;

template <class Real, class Word>
LK_INLINE Real from_word(Format format, Word word) {
  if (format == kBFloat16) return bit_cast<Real>(word);
  const Word abs_value = (word & ~kSignBit) >> 3;
  const Word normal =
      abs_value < kHalfInfinity ? abs_value + kHalfRebias : abs_value | kInfinityBits;
  const Word subnormal = bit_cast<Word>(bit_cast<Real>(normal + kExponentOne) - kHalfMin);
  return bit_cast<Real>((abs_value < kExponentOne ? subnormal : normal) | (word & kSignBit));
}

// NaN becomes one quiet NaN with an empty lower half, which rounding cannot carry into the sign.
template <class Word, class Real>
LK_INLINE Word to_word(Format format, Real x) {
  const Word bits = bit_cast<Word>(x);
  if (format == kBFloat16) return x == x ? bits : Word{} + 0x7FC00000u;
  const Real abs_value = bit_cast<Real>(bits & ~kSignBit);
  const Word subnormal = bit_cast<Word>(abs_value + kHalfMin) - kExponentOne;
  const Word finite = (abs_value < kHalfMin ? subnormal : bit_cast<Word>(abs_value)) - kHalfRebias;
  const Word word =
      (abs_value < 65536.f ? finite : Word{} + kHalfInfinity) << 3 | (bits & kSignBit);
  return x == x ? word : Word{} + 0x7E000000u;
}

// Restores a weight's low bits. Both arguments hold their 16 bits in the upper half.
//
// A correction is under half a unit in the last place, so a stale one, left over from weights that
// were since overwritten, is harmless. The exception is a negative correction on a zero weight,
// which would wrap around; that correction is dropped.
template <class Word>
LK_INLINE Word add_correction(Word word, Word correction) {
  const Word sum = word + (((correction ^ kSignBit) >> 16) - 0x8000u);
  return (sum ^ word) < kSignBit ? sum : word;
}

template <class Word>
LK_INLINE Word round_to_even(Word word) {
  return word + 0x7FFFu + (word >> 16 & 1u);
}

// Rounds ties away from zero, so that the lower half, read as signed, is exactly the rounding
// error.
template <class Word>
LK_INLINE Word round_for_correction(Word word) {
  return word + 0x8000u;
}

// A 32-bit integer hash, with Chris Wellons's lowbias32 constants.
LK_INLINE uint32_t hash32(uint32_t x) {
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}

constexpr uint32_t kGoldenRatio = 0x9E3779B9u;  // 2^32 / the golden ratio

// The noise for stochastic rounding of one span in one step: 32 bits for each slot.
//
// The slots of a group share one hash, so that each lane costs only an addition. From step to step
// the top byte, which decides how a weight rounds, follows the golden-ratio low-discrepancy
// sequence, and the other bits change at random. A weight's successive rounding errors then partly
// cancel, whereas independent errors would add up to a random walk.
struct RoundingNoise {
  uint32_t key, step_offset;

  LK_INLINE RoundingNoise(uint32_t seed, uint32_t steps)
      : key(hash32(seed)),
        step_offset((steps * kGoldenRatio & 0xFF000000u) | hash32(key + steps) >> 8) {}

  // The noise for the slots `first + offset`, which must lie in one group.
  template <class Word>
  LK_INLINE Word at(uint64_t first, Word offset) const {
    const uint32_t phase = hash32(key + static_cast<uint32_t>(first / kGroupSize));
    return offset * kGoldenRatio +
           (phase + static_cast<uint32_t>(first) * kGoldenRatio + step_offset);
  }
};

// A uniform random integer of `bits` bits. Different streams take different bits of the noise.
template <class Word>
LK_INLINE Word dither(Word noise, int stream, int bits) {
  if (stream == kWeight) return noise >> (32 - bits);
  return (stream == kMomentum ? noise : noise >> (24 - bits)) & ((1u << bits) - 1);
}

// 8-bit quantization. A code counts equal steps in the bit pattern of a float32, which makes the
// levels nearly logarithmic. Code 0 lies at `scale`, a power of two that a group shares, and the
// codes cover kOctaves doublings from there. Magnitudes and scales are passed as float32 bits.
//
// `rounding` is a fraction of a step, with kRoundingBits bits, that is added before truncating: one
// half to round to nearest, or a random fraction to round stochastically.
constexpr int kRoundingBits = 20;
constexpr uint32_t kMaxQuantized = 254u << 23;  // 2^127; infinity and NaN are stored as this
constexpr uint32_t kMinScale = 4u << 23;        // so that no code decodes to a subnormal

template <class Word, class Real>
LK_INLINE Word magnitude_bits(Real x) {
  return smaller(bit_cast<Word>(x) & ~kSignBit, Word{} + kMaxQuantized);
}

// The smallest scale whose range of `octaves` doublings covers the group's largest magnitude.
template <class Word>
LK_INLINE Word scale_for(Word largest, uint32_t octaves) {
  const uint32_t below = (octaves - 1) << 23;
  return larger(largest & kInfinityBits, Word{} + (kMinScale + below)) - below;
}

// A sign bit, and 8 steps per octave of |x| + scale, so that the steps are uniform near zero.
struct MomentumCode {
  static constexpr uint32_t kOctaves = 15;

  template <class Real, class Word>
  LK_INLINE static Real decode(Word code, Word scale) {
    const Real abs_value = bit_cast<Real>(((code & 0x7Fu) << 20) + scale) - bit_cast<Real>(scale);
    return bit_cast<Real>(bit_cast<Word>(abs_value) | (code << 24 & kSignBit));
  }
  template <class Real, class Word>
  LK_INLINE static Word encode(Real x, Word scale, Word rounding) {
    const Real shifted = bit_cast<Real>(magnitude_bits<Word>(x)) + bit_cast<Real>(scale);
    const Word code = (bit_cast<Word>(shifted) - scale + rounding) >> 20;
    return x < 0 ? code | 0x80u : code;
  }
};

// 8 steps per octave, with no code for zero. A variance that is too small for its group rounds up,
// which can only shorten Adam's update.
struct VarianceCode {
  static constexpr uint32_t kOctaves = 31;

  template <class Real, class Word>
  LK_INLINE static Real decode(Word code, Word scale) {
    return bit_cast<Real>((code << 20) + scale);
  }
  template <class Real, class Word>
  LK_INLINE static Word encode(Real x, Word scale, Word rounding) {
    return (larger(magnitude_bits<Word>(x), scale) - scale + rounding) >> 20;
  }
};

// 7 steps per octave, to cover ten decades. Only an exact zero gets the code 0.
struct ImportanceCode {
  static constexpr uint32_t kOctaves = 36, kStep = kExponentOne / 7 + 1;

  template <class Real, class Word>
  LK_INLINE static Real decode(Word code, Word scale) {
    return bit_cast<Real>(code == 0 ? Word{} : code * kStep + scale);
  }
  template <class Real, class Word>
  LK_INLINE static Word encode(Real x, Word scale, Word rounding) {
    const Word abs_value = magnitude_bits<Word>(x),
               above_scale = larger(abs_value, scale + kStep) - scale;
    return abs_value == 0 ? Word{} : (above_scale + rounding * 8u / 7u) / kStep;
  }
};

template <int kStream>
using CodeFor =
    std::conditional_t<kStream == kMomentum, MomentumCode,
                       std::conditional_t<kStream == kVariance, VarianceCode, ImportanceCode>>;

}  // namespace lk
