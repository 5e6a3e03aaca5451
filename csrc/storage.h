// How the 16-bit formats turn into float32 and back. Only integer operations round, so that every
// back end gets the same bits.
//
// Both formats pass through a *word*: 32 bits whose upper half is the stored number and whose lower
// half continues its mantissa. For bfloat16 the word is the float32 itself. Rounding is an addition
// to the word, and the correction term is the lower half that the rounding left over.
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

// A correction is under half a unit in the last place, so one left over from other weights is
// harmless, except that it could borrow from a zero. There it is dropped.
template <class Word>
LK_INLINE Word add_correction(Word word, Word correction) {
  const Word sum = word + ((correction ^ 0x8000u) - 0x8000u);
  return (sum ^ word) < kSignBit ? sum : word;
}

template <class Word>
LK_INLINE Word round_to_even(Word word) {
  return (word + 0x7FFFu + (word >> 16 & 1u)) >> 16;
}

// Ties go away from zero, so that the lower half, read as signed, is exactly what is missing.
template <class Word>
LK_INLINE Word round_for_correction(Word word) {
  return (word + 0x8000u) >> 16;
}

// A 32-bit integer hash (Chris Wellons's lowbias32 constants): the counter-based generator.
template <class Word>
LK_INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}

// Rounds up with a probability equal to the lower half. Each stream takes its own 16 bits of noise.
template <class Word>
LK_INLINE Word round_at_random(Word word, Word noise, int stream) {
  const Word low = stream == kMomentum ? noise : noise >> 8;
  return (word + (stream == kWeight ? noise >> 16 : low & 0xFFFFu)) >> 16;
}

}  // namespace lk
