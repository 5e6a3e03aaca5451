// The CPU's pack: a few vector registers, of the instruction set that this unit is compiled for.
#pragma once

#include <utility>

#include "../span.h"

namespace lk::cpu {
namespace {  // each instruction set has its own

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

template <class T, int kWidth>
using Vector __attribute__((vector_size(sizeof(T) * kWidth))) = T;

using Words = Vector<uint32_t, kRegisterBytes / 4>;
using Halves = Vector<uint16_t, kRegisterBytes / 4>;
using Bytes = Vector<uint8_t, kRegisterBytes / 4>;

// GCC's generic conversions take about three times as many instructions as these. The masked forms
// spare a false warning of GCC 12.
#if defined(__AVX512F__)

LK_INLINE Words to_upper(Halves x) {
  return Words(_mm512_maskz_cvtepu16_epi32(-1, __m256i(x))) << 16;
}
LK_INLINE Words widen(Bytes x) { return Words(_mm512_maskz_cvtepu8_epi32(-1, __m128i(x))); }
LK_INLINE Halves from_upper(Words x) { return __builtin_convertvector(x >> 16, Halves); }
LK_INLINE Bytes narrow(Words x) { return Bytes(_mm512_maskz_cvtepi32_epi8(-1, __m512i(x))); }

#elif defined(__AVX2__)

LK_INLINE __m128i pack(Words x) {
  return _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                          _mm256_extracti128_si256(__m256i(x), 1));
}
LK_INLINE Words to_upper(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))) << 16; }
LK_INLINE Words widen(Bytes x) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(x))));
}
LK_INLINE Halves from_upper(Words x) { return Halves(pack(x >> 16)); }
LK_INLINE Bytes narrow(Words x) {
  return bit_cast<Bytes>(_mm_cvtsi128_si64(_mm_packus_epi16(pack(x), pack(x))));
}

#else

LK_INLINE Words to_upper(Halves x) { return __builtin_convertvector(x, Words) << 16; }
LK_INLINE Words widen(Bytes x) { return __builtin_convertvector(x, Words); }
LK_INLINE Halves from_upper(Words x) { return __builtin_convertvector(x >> 16, Halves); }
LK_INLINE Bytes narrow(Words x) { return __builtin_convertvector(x, Bytes); }

#endif

// Each element trades places with the one whose index differs in `kBit`.
template <int kBit, size_t... kIndex>
LK_INLINE Words exchange(Words x, std::index_sequence<kIndex...>) {
  return __builtin_shufflevector(x, x, (kIndex ^ kBit)...);
}

template <class T, int kCount>
struct Registers {
  static constexpr int kLanes = kCount;
  static constexpr int kWidth = kRegisterBytes / sizeof(T);
  using Real = Vector<T, kWidth>;
  using Word = Words;

  Real reals[kLanes];
  Halves halves[kLanes];
  Bytes bytes[kLanes];

  template <class Number>
  LK_INLINE void read(const Number* from, int count) {
    LK_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (count > i * kWidth)
        memcpy(&held<Number>(*this)[i], from + i * kWidth, in_lane(i, count) * sizeof(Number));
    }
  }
  template <class Number>
  LK_INLINE void write(Number* to, int count) const {
    LK_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (count > i * kWidth)
        memcpy(to + i * kWidth, &held<Number>(*this)[i], in_lane(i, count) * sizeof(Number));
    }
  }

  LK_INLINE Real wide(int lane) const { return reals[lane]; }
  LK_INLINE Word half(int lane) const { return to_upper(halves[lane]); }
  LK_INLINE Word byte(int lane) const { return widen(bytes[lane]); }
  LK_INLINE void set_wide(int lane, Real value) { reals[lane] = value; }
  LK_INLINE void set_half(int lane, Word word) { halves[lane] = from_upper(word); }
  LK_INLINE void set_byte(int lane, Word code) { bytes[lane] = narrow(code); }

  LK_INLINE static Word offset(int lane) {
    constexpr uint32_t kOffsets[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Word offsets;
    memcpy(&offsets, kOffsets + lane * kWidth, sizeof offsets);
    return offsets;
  }

  // A pack of codes is one group.
  template <int kBit = kWidth / 2>
  LK_INLINE static Word largest_in_group(Word x) {
    static_assert(kLanes * kWidth == kGroup);
    x = larger(x, exchange<kBit>(x, std::make_index_sequence<kWidth>()));
    if constexpr (kBit > 1) x = largest_in_group<kBit / 2>(x);
    return x;
  }
  LK_INLINE static bool leads_group() { return true; }
  LK_INLINE static uint32_t first(Word x) { return x[0]; }

 private:
  template <class Number, class Self>
  LK_INLINE static auto& held(Self& self) {
    if constexpr (sizeof(Number) == 1) {
      return self.bytes;
    } else if constexpr (sizeof(Number) == 2) {
      return self.halves;
    } else {
      return self.reals;
    }
  }
  LK_INLINE static int in_lane(int lane, int count) {
    return at_most(count - lane * kWidth, kWidth);
  }
};

}  // namespace
}  // namespace lk::cpu
