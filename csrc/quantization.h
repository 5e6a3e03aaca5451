// 8-bit codes. docs/storage.md describes their range and precision.
//
// A code counts equal steps in the bit pattern of a float, which makes the levels nearly
// logarithmic. Code 0 lies at the *scale*, a power of two that a group shares, and the codes cover
// kOctaves doublings from there. A moment's levels are all bfloat16 numbers, so its codes are
// converted two to a word (see pairs.h). `codes` has a code in the low byte of each half, and
// `scale` is the scale's exponent times the code's kScaleUnit.
//
// A group's scale depends on all of its values, so encoding has two phases:
// - `prepare` does the work that needs no scale, and returns the values' magnitudes as bfloat16
//   with whatever else the second phase needs;
// - `encode` returns the codes. Their halves' high bytes are arbitrary.
//
// `rounding` is a fraction of a step, with kRoundingBits bits, that is added before truncating: one
// half to round to nearest, or a random fraction to round stochastically.
#pragma once

#include "pairs.h"
#include "storage.h"

namespace lk {

constexpr int kRoundingBits = 20;
constexpr uint32_t kMaxExponent = 254;  // of 2^127, as which infinity and NaN are stored
constexpr uint32_t kMinExponent = 4;    // of a scale, so that no code decodes to a subnormal
constexpr uint32_t kExponentUnits = twice(1u << 7);  // an exponent of 1 in each bfloat16 of a word

// The exponent of the smallest scale whose `octaves` doublings cover both halves of `largest`.
template <class Word>
LK_INLINE Word exponent_for(Word largest, uint32_t octaves) {
  const Word top = smaller(larger(largest, largest << 16) >> 23, Word{} + kMaxExponent);
  return larger(top, Word{} + (kMinExponent + octaves - 1)) - (octaves - 1);
}

// The number of steps of an eighth of an octave from `scale` up to `magnitudes`, rounded down.
template <class Word>
LK_INLINE Word eighths_above(Word scale, Word magnitudes) {
  return (smaller_halves(magnitudes, Word{} + kMaxExponent * kExponentUnits) - scale) >> 4;
}

// A sign bit, and 8 steps per octave of |x| + scale, so that the steps are uniform near zero.
template <class Real, class Word>
struct MomentumCode {
  static constexpr uint32_t kOctaves = 15, kScaleUnit = kExponentUnits;
  struct Prepared {
    Word magnitudes, halves;
    Pair<Real> values;
    Pair<Word> rounding;
  };

  LK_INLINE static Pair<Real> decode(Word codes, Word scale) {
    const Word signed_scale = (codes << 8 & twice(0x8000u)) | scale;
    const auto shifted = split((codes << 4 & twice(0x7F0u)) + signed_scale);
    const auto shift = split(signed_scale);
    return {bit_cast<Real>(shifted[0]) - bit_cast<Real>(shift[0]),
            bit_cast<Real>(shifted[1]) - bit_cast<Real>(shift[1])};
  }
  LK_INLINE static Prepared prepare(Pair<Real> x, Pair<Word> rounding) {
    const Word halves = join(bit_cast<Word>(x[0]), bit_cast<Word>(x[1]));
    return {halves & twice(0x7FFFu), halves, x, rounding};
  }
  LK_INLINE static Word encode(const Prepared& p, Word scale) {
    const auto rounded = [&](int i) LK_LAMBDA {
      return bit_cast<Word>(magnitude(p.values[i]) + bit_cast<Real>(scale << 16)) + p.rounding[i];
    };
    return eighths_above(scale, join(rounded(0), rounded(1))) | (p.halves >> 8 & twice(0x80u));
  }
};

// 8 steps per octave, with no sign and no code for zero. A variance that is too small for its group
// rounds up, which can only shorten Adam's update.
template <class Real, class Word>
struct VarianceCode {
  static constexpr uint32_t kOctaves = 31, kScaleUnit = kExponentUnits;
  struct Prepared {
    Word magnitudes;  // already rounded, as the levels do not depend on the scale
  };

  LK_INLINE static Pair<Real> decode(Word codes, Word scale) {
    return bit_cast<Pair<Real>>(split((codes << 4) + scale));
  }
  LK_INLINE static Prepared prepare(Pair<Real> x, Pair<Word> rounding) {
    return {join(bit_cast<Word>(x[0]) + rounding[0], bit_cast<Word>(x[1]) + rounding[1])};
  }
  LK_INLINE static Word encode(const Prepared& p, Word scale) {
    return eighths_above(scale, larger_halves(p.magnitudes, scale));
  }
};

// 7 steps per octave, to cover ten decades. Only an exact zero gets the code 0. These levels have
// more bits than bfloat16, so each element takes a word of its own, and so does the scale.
template <class Real, class Word>
struct ImportanceCode {
  static constexpr uint32_t kOctaves = 36, kScaleUnit = 1u << 23, kStep = kScaleUnit / 7 + 1;
  struct Prepared {
    Word magnitudes;
    Pair<Word> bits, rounding;
  };

  LK_INLINE static Pair<Real> decode(Word codes, Word scale) {
    const auto level = [&](Word code) LK_LAMBDA {
      return bit_cast<Real>(code == 0 ? Word{} : code * kStep + scale);
    };
    return {level(codes & 0xFFFFu), level(codes >> 16)};
  }
  LK_INLINE static Prepared prepare(Pair<Real> x, Pair<Word> rounding) {
    const auto bits = [&](int i) LK_LAMBDA {
      return smaller(bit_cast<Word>(magnitude(x[i])), Word{} + (kMaxExponent << 23));
    };
    return {join(bits(0), bits(1)), {bits(0), bits(1)}, rounding};
  }
  LK_INLINE static Word encode(const Prepared& p, Word scale) {
    const auto code = [&](int i) LK_LAMBDA {
      const Word above_scale = larger(p.bits[i], scale + kStep) - scale;
      return p.bits[i] == 0 ? Word{} : (above_scale + p.rounding[i] * 8u / 7u) / kStep;
    };
    return code(0) | code(1) << 16;
  }
};

}  // namespace lk
