// How the narrow formats turn into float32 and back. Only integer operations round, so that every
// back end gets the same bits. docs/storage.md describes the formats.
//
// A 16-bit format passes through a *word*: 32 bits whose upper half is the stored number and whose
// lower half continues its mantissa. For bfloat16 the word is the float32 itself. Rounding is an
// addition to the word, and the correction term is the lower half that the rounding left over.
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
  const Word size = (word & ~kSignBit) >> 3;
  const Word normal = size < kHalfInfinity ? size + kHalfRebias : size | kInfinityBits;
  const Word small = bit_cast<Word>(bit_cast<Real>(normal + kExponentOne) - kHalfMin);
  return bit_cast<Real>((size < kExponentOne ? small : normal) | (word & kSignBit));
}

// NaN becomes one quiet NaN with an empty lower half, which rounding cannot carry into the sign.
template <class Word, class Real>
LK_INLINE Word to_word(Format format, Real x) {
  const Word bits = bit_cast<Word>(x);
  if (format == kBFloat16) return x == x ? bits : Word{} + 0x7FC00000u;
  const Real size = bit_cast<Real>(bits & ~kSignBit);
  const Word small = bit_cast<Word>(size + kHalfMin) - kExponentOne;
  const Word finite = (size < kHalfMin ? small : bit_cast<Word>(size)) - kHalfRebias;
  const Word word = (size < 65536.f ? finite : Word{} + kHalfInfinity) << 3 | (bits & kSignBit);
  return x == x ? word : Word{} + 0x7E000000u;
}

// Both numbers are in their upper halves. A correction is under half a unit in the last place, so
// one left over from other weights is harmless, except that it could borrow from a zero. There it
// is dropped.
template <class Word>
LK_INLINE Word add_correction(Word word, Word correction) {
  const Word sum = word + (((correction ^ kSignBit) >> 16) - 0x8000u);
  return (sum ^ word) < kSignBit ? sum : word;
}

template <class Word>
LK_INLINE Word round_to_even(Word word) {
  return word + 0x7FFFu + (word >> 16 & 1u);
}

// Ties go away from zero, so that the lower half, read as signed, is exactly what is missing.
template <class Word>
LK_INLINE Word round_for_correction(Word word) {
  return word + 0x8000u;
}

// A 32-bit integer hash, with Chris Wellons's lowbias32 constants.
LK_INLINE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}

constexpr uint32_t kGoldenTurn = 0x9E3779B9u;  // of a circle of 2^32

// A span's rounding noise in one step: a phase for each slot, which the step turns.
//
// The slots of a group share one hash, so that a lane pays a single addition. Each step turns the
// top byte, which decides how a weight rounds, by the golden angle, and the other bits at random. A
// weight's successive errors then cancel in part, where independent ones would add up.
struct Noise {
  uint32_t key, turn;

  LK_INLINE Noise(uint32_t seed, uint32_t steps)
      : key(mix(seed)), turn((steps * kGoldenTurn & 0xFF000000u) | mix(key + steps) >> 8) {}

  // For the slots `first + offset`, which lie in one group.
  template <class Word>
  LK_INLINE Word at(uint64_t first, Word offset) const {
    const uint32_t phase = mix(key + static_cast<uint32_t>(first / kGroup));
    return offset * kGoldenTurn + (phase + static_cast<uint32_t>(first) * kGoldenTurn + turn);
  }
};

// A uniform number of `bits` bits. Each stream takes its leading bits from another place.
template <class Word>
LK_INLINE Word dither(Word noise, int stream, int bits) {
  if (stream == kWeight) return noise >> (32 - bits);
  return (stream == kMomentum ? noise : noise >> (24 - bits)) & ((1u << bits) - 1);
}

// The 8-bit codes count equal steps in the bits of a float32, which makes them nearly logarithmic.
// They start at `floor`, a power of two that a group shares. `nudge` decides the rounding: it is a
// fraction of a step, with kNudgeBits bits.
constexpr int kNudgeBits = 20;
constexpr uint32_t kLargestCoded = 254u << 23;  // 2^127; infinity and NaN are stored as this
constexpr uint32_t kLowestFloor = 4u << 23;     // no code then stands for a subnormal

template <class Word, class Real>
LK_INLINE Word size_of(Real x) {
  return smaller(bit_cast<Word>(x) & ~kSignBit, Word{} + kLargestCoded);
}

// The floor from which `octaves` doublings pass the largest size of a group.
template <class Word>
LK_INLINE Word floor_under(Word largest, uint32_t octaves) {
  const uint32_t below = (octaves - 1) << 23;
  return larger(largest & kInfinityBits, Word{} + (kLowestFloor + below)) - below;
}

// A sign, and 8 steps to an octave of |x| + floor, so that the steps are even near zero.
struct MomentumCode {
  static constexpr uint32_t kOctaves = 15;

  template <class Real, class Word>
  LK_INLINE static Real decode(Word code, Word floor) {
    const Real size = bit_cast<Real>(((code & 0x7Fu) << 20) + floor) - bit_cast<Real>(floor);
    return bit_cast<Real>(bit_cast<Word>(size) | (code << 24 & kSignBit));
  }
  template <class Real, class Word>
  LK_INLINE static Word encode(Real x, Word floor, Word nudge) {
    const Real raised = bit_cast<Real>(size_of<Word>(x)) + bit_cast<Real>(floor);
    const Word code = (bit_cast<Word>(raised) - floor + nudge) >> 20;
    return x < 0 ? code | 0x80u : code;
  }
};

// 8 steps to an octave. It has no zero: a variance that is too small for its group rounds up, and
// so can only shorten a step.
struct VarianceCode {
  static constexpr uint32_t kOctaves = 31;

  template <class Real, class Word>
  LK_INLINE static Real decode(Word code, Word floor) {
    return bit_cast<Real>((code << 20) + floor);
  }
  template <class Real, class Word>
  LK_INLINE static Word encode(Real x, Word floor, Word nudge) {
    return (larger(size_of<Word>(x), floor) - floor + nudge) >> 20;
  }
};

// 7 steps to an octave, to span ten decades. Zero alone has the code 0.
struct ImportanceCode {
  static constexpr uint32_t kOctaves = 36, kStep = kExponentOne / 7 + 1;

  template <class Real, class Word>
  LK_INLINE static Real decode(Word code, Word floor) {
    return bit_cast<Real>(code == 0 ? Word{} : code * kStep + floor);
  }
  template <class Real, class Word>
  LK_INLINE static Word encode(Real x, Word floor, Word nudge) {
    const Word size = size_of<Word>(x), height = larger(size, floor + kStep) - floor;
    return size == 0 ? Word{} : (height + nudge * 8u / 7u) / kStep;
  }
};

template <int kStream>
using CodeFor =
    std::conditional_t<kStream == kMomentum, MomentumCode,
                       std::conditional_t<kStream == kVariance, VarianceCode, ImportanceCode>>;

}  // namespace lk
