// Two 16-bit numbers side by side in a 32-bit word, which is how 16-bit streams lie in memory.
//
// `Word` is uint32_t or a vector of them. Each word holds two neighbouring elements: the even one
// in its lower half, and the odd one in its upper half. Splitting a register into even and odd
// elements needs no shuffle, and an elementwise rule does not care about their order. One integer
// operation on the word serves both halves, as long as nothing carries between them.
#pragma once

#include "lanes.h"

namespace lk {

// The values that one step of a loop holds: one register's worth, or an even and an odd one's.
template <class V, int kCount>
struct Values {
  V values[kCount];

  LK_INLINE V& operator[](int i) { return values[i]; }
  LK_INLINE const V& operator[](int i) const { return values[i]; }
};

template <class V>
using Pair = Values<V, 2>;

// A word with the 16-bit number `x` in both halves.
template <class Word>
LK_INLINE constexpr Word twice(Word x) {
  return x << 16 | x;
}

// Moves each half to the upper half of a word of its own. For bfloat16, the words are the floats.
template <class Word>
LK_INLINE Pair<Word> split(Word halves) {
  return {halves << 16, halves & 0xFFFF0000u};
}

// The inverse of `split`. It drops the lower halves of `even` and `odd`.
template <class Word>
LK_INLINE Word join(Word even, Word odd) {
#if defined(__CUDA_ARCH__)
  return __byte_perm(even, odd, 0x7632);
#else
#if defined(__AVX512F__)
  if constexpr (sizeof(Word) == 64) {
    const __m512i upper_bytes = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
    return Word(
        _mm512_mask_shuffle_epi8(__m512i(odd), 0x3333333333333333, __m512i(even), upper_bytes));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(Word) == 32)
    return Word(_mm256_blend_epi16(__m256i(even >> 16), __m256i(odd), 0xAA));
#endif
  return even >> 16 | (odd & 0xFFFF0000u);
#endif
}

// Applies `operation` to the even halves of `a` and `b`, and to their odd halves.
template <class Word, class Operation>
LK_INLINE Word on_halves(Word a, Word b, Operation operation) {
#ifndef __CUDACC__
  if constexpr (sizeof(Word) > 4) {
    using Halves = Vector<uint16_t, sizeof(Word) / 2>;
    return Word(operation(Halves(a), Halves(b)));
  }
#endif
  return operation(a >> 16, b >> 16) << 16 | operation(a & 0xFFFFu, b & 0xFFFFu);
}

template <class Word>
LK_INLINE Word larger_halves(Word a, Word b) {
#ifdef __CUDA_ARCH__
  return __vmaxu2(a, b);
#else
  return on_halves(a, b, [](auto x, auto y) LK_LAMBDA { return larger(x, y); });
#endif
}

template <class Word>
LK_INLINE Word smaller_halves(Word a, Word b) {
#ifdef __CUDA_ARCH__
  return __vminu2(a, b);
#else
  return on_halves(a, b, [](auto x, auto y) LK_LAMBDA { return smaller(x, y); });
#endif
}

}  // namespace lk
