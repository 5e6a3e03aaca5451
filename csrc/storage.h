// Conversions between float32 and the 16-bit formats. Only integer operations round, so that every
// back end gets the same bits. docs/storage.md describes the formats.
//
// A 16-bit format passes through a *word*: 32 bits whose upper half is the stored number and whose
// lower half continues its mantissa. For bfloat16 the word is the float32 itself. Rounding is an
// addition to the word, and the *correction* is the lower half that the rounding left over.
#pragma once

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "pairs.h"
#include "span.h"

namespace lk {

constexpr uint32_t kSignBit = 0x80000000u;
constexpr float kHalfMin = 0x1p-14f;  // the smallest normal float16

// Rounding would carry a NaN with a full mantissa, such as a GPU makes, into the sign bit. This
// replaces every NaN by one with room for the carry.
template <class Word, class Real>
LK_INLINE Real with_plain_nan(Real x) {
  return x == x ? x : bit_cast<Real>(Word{} + 0x7FC00000u);
}

// float16's five exponent bits go below three set bits, so that its largest exponent, that of
// infinity and NaN, becomes float32's. A multiplication then corrects the bias. A subnormal comes
// out as the mean of its value and kHalfMin. No operation sees a float32 subnormal.
template <class Real, class Word>
LK_INLINE Real from_word(Format format, Word word) {
  if (format == kBFloat16) return bit_cast<Real>(word);
  const Real normal = bit_cast<Real>(word >> 3 | 0x70000000u) * 0x1p-112f;
  const Real abs_value = smaller(exact_multiply_add(normal, 2, -kHalfMin), normal);
  return bit_cast<Real>(bit_cast<Word>(abs_value) | (word & kSignBit));
}

// The two numbers of a word of a 16-bit stream. Hardware converts float16 exactly, and faster.
template <class Real, class Word>
LK_INLINE Pair<Real> from_halves(Format format, Word halves) {
  if (format == kFloat16) {
#if defined(__CUDA_ARCH__)
    return bit_cast<Pair<Real>>(__half22float2(bit_cast<__half2>(halves)));
#elif defined(__AVX512F__)
    return {_mm512_maskz_cvtph_ps(-1, _mm512_maskz_cvtepi32_epi16(-1, __m512i(halves))),
            _mm512_maskz_cvtph_ps(-1, _mm512_maskz_cvtepi32_epi16(-1, __m512i(halves >> 16)))};
#elif defined(__AVX2__)
    const __m256i by_parity = _mm256_permute4x64_epi64(
        _mm256_shuffle_epi8(__m256i(halves),
                            _mm256_setr_epi64x(0x0D0C090805040100, 0x0F0E0B0A07060302,
                                               0x0D0C090805040100, 0x0F0E0B0A07060302)),
        0b11011000);
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(by_parity)),
            _mm256_cvtph_ps(_mm256_extracti128_si256(by_parity, 1))};
#endif
  }
  const Pair<Word> words = split(halves);
  return {from_word<Real>(format, words[0]), from_word<Real>(format, words[1])};
}

// The inverse of `from_word`. A NaN must have passed through `with_plain_nan`.
template <class Word, class Real>
LK_INLINE Word to_word(Format format, Real x) {
  if (format == kBFloat16) return bit_cast<Word>(x);
  const Real normal = larger(exact_multiply_add(magnitude(x), 0.5f, kHalfMin / 2), magnitude(x));
  const Word shifted = bit_cast<Word>(normal * 0x1p112f) << 3;  // its sign bit is always set
  return smaller(shifted, Word{} + 0xFE000000u) & (bit_cast<Word>(x) | ~kSignBit);
}

// Restores a weight's low bits. Both arguments hold their 16 bits in the upper half.
//
// A correction is under half a unit in the last place, so a stale one, left over from weights that
// were since overwritten, is harmless. The exception is a negative correction on a zero weight,
// which would wrap around; that correction is dropped.
template <class Word>
LK_INLINE Word add_correction(Word word, Word correction) {
  const Word sum = word + Word(Signed<Word>(correction) >> 16);
  return Signed<Word>(sum ^ word) < 0 ? word : sum;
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

}  // namespace lk
