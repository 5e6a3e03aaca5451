// The CPU's pack (see visit.h): a few vector registers of the instruction set being compiled for.
#pragma once

#include <utility>

#include "../span.h"

namespace lk::cpu {
namespace {  // keeps the linker from merging copies for different instruction sets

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

// GCC's generic conversions take about three times as many instructions as these. The masked
// intrinsics avoid a false warning from GCC 12.
#if defined(__AVX512F__)

constexpr Words kIndex{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
LK_INLINE Words to_upper_half(Halves x) {
  return Words(_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, __m512i(kIndex << 16),
                                              _mm512_castsi256_si512(__m256i(x))));
}
LK_INLINE Words widen(Bytes x) { return Words(_mm512_maskz_cvtepu8_epi32(-1, __m128i(x))); }
LK_INLINE Halves from_upper_half(Words x) {
  using Both = Vector<uint16_t, 32>;
  return __builtin_shufflevector(Both(x), Both(x), 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25,
                                 27, 29, 31);
}
LK_INLINE Bytes narrow(Words x) { return Bytes(_mm512_maskz_cvtepi32_epi8(-1, __m512i(x))); }

#elif defined(__AVX2__)

LK_INLINE __m128i pack(Words x) {
  return _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                          _mm256_extracti128_si256(__m256i(x), 1));
}
LK_INLINE Words to_upper_half(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))) << 16; }
LK_INLINE Words widen(Bytes x) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(x))));
}
LK_INLINE Halves from_upper_half(Words x) { return Halves(pack(x >> 16)); }
LK_INLINE Bytes narrow(Words x) {
  return bit_cast<Bytes>(_mm_cvtsi128_si64(_mm_packus_epi16(pack(x), pack(x))));
}

#else

LK_INLINE Words to_upper_half(Halves x) { return __builtin_convertvector(x, Words) << 16; }
LK_INLINE Words widen(Bytes x) { return __builtin_convertvector(x, Words); }
LK_INLINE Halves from_upper_half(Words x) { return __builtin_convertvector(x >> 16, Halves); }
LK_INLINE Bytes narrow(Words x) { return __builtin_convertvector(x, Bytes); }

#endif

// Element i of the result is element `From{}(i)` of the concatenation of `a` and `b`.
template <class From>
LK_INLINE Words shuffle(Words a, Words b, From) {
  return [&]<int... i>(std::integer_sequence<int, i...>) LK_LAMBDA {
    return __builtin_shufflevector(a, b, From{}(i)...);
  }(std::make_integer_sequence<int, kRegisterBytes / 4>());
}

// The maximum of each of `kCount` registers. Register r's maximum fills the r-th of `kCount` equal
// parts of the result. Each round merges two registers into one, so later rounds reduce all of them
// at once.
template <int kCount, int kBlock = kRegisterBytes / 4, int kDistance = kBlock / 2>
LK_INLINE Words largest_of_each(Words* x) {
  if constexpr (kCount > 1) {
    LK_UNROLL
    for (int r = 0; r < kCount / 2; ++r) {
      const Words a = x[2 * r], b = x[2 * r + 1];
      x[r] = larger(
          shuffle(a, b, [](int i) { return i / kDistance * kBlock + i % kDistance; }),
          shuffle(a, b, [](int i) { return i / kDistance * kBlock + i % kDistance + kDistance; }));
    }
    return largest_of_each<kCount / 2, kBlock / 2>(x);
  } else if constexpr (kDistance > 0) {
    x[0] = larger(x[0], shuffle(x[0], x[0], [](int i) { return i ^ kDistance; }));
    return largest_of_each<1, kBlock, kDistance / 2>(x);
  } else {
    return x[0];
  }
}

template <class T, int kCount>
struct RegisterPack {
  static constexpr int kLanes = kCount;
  static constexpr int kWidth = kRegisterBytes / sizeof(T);
  static constexpr int kGroups = (kLanes * kWidth + kGroupSize - 1) / kGroupSize;
  using Real = Vector<T, kWidth>;
  using Word = Words;

  Real reals[kLanes];
  Halves halves[kLanes];
  Bytes bytes[kLanes];

  template <class Number>
  LK_INLINE void read(const Number* from, int count) {
    Number padded[kLanes * kWidth] = {};
    if (count < kLanes * kWidth)
      from = static_cast<Number*>(memcpy(padded, from, count * sizeof *from));
    LK_UNROLL
    for (int i = 0; i < kLanes; ++i)
      registers_for<Number>(*this)[i] = reinterpret_cast<const Unaligned<Number>*>(from)[i].vector;
  }
  template <class Number>
  LK_INLINE void write(Number* to, int count) const {
    Number padded[kLanes * kWidth];
    auto* whole = reinterpret_cast<Unaligned<Number>*>(count < kLanes * kWidth ? padded : to);
    LK_UNROLL
    for (int i = 0; i < kLanes; ++i) whole[i].vector = registers_for<Number>(*this)[i];
    if (count < kLanes * kWidth) memcpy(to, padded, count * sizeof *to);
  }

  LK_INLINE Real wide(int lane) const { return reals[lane]; }
  LK_INLINE Word half(int lane) const { return to_upper_half(halves[lane]); }
  LK_INLINE Word byte(int lane) const { return widen(bytes[lane]); }
  LK_INLINE void set_wide(int lane, Real value) { reals[lane] = value; }
  LK_INLINE void set_half(int lane, Word word) { halves[lane] = from_upper_half(word); }
  LK_INLINE void set_byte(int lane, Word code) { bytes[lane] = narrow(code); }

  LK_INLINE static Word offset(int lane) {
    constexpr uint32_t kOffsets[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Word offsets;
    memcpy(&offsets, kOffsets + lane * kWidth % kGroupSize, sizeof offsets);
    return offsets;
  }

  LK_INLINE static Word largest_in_groups(const Word (&lanes)[kLanes]) {
    constexpr int kRegistersPerGroup = kGroupSize / kWidth;
    Word groups[kGroups];
    LK_UNROLL
    for (int i = 0; i < kLanes; ++i)
      groups[i / kRegistersPerGroup] =
          i % kRegistersPerGroup ? larger(groups[i / kRegistersPerGroup], lanes[i]) : lanes[i];
    return largest_of_each<kGroups>(groups);
  }
  // `of_group` and `write_scales` take one number per group, laid out as `largest_in_groups`
  // returns.
  template <int g = 0>
  LK_INLINE static Word of_group(Word x, int lane) {
    if constexpr (g + 1 < kGroups) {
      if (lane * kWidth / kGroupSize > g) return of_group<g + 1>(x, lane);
    }
    return kGroups == 1 ? x : shuffle(x, x, [](int) { return g * kWidth / kGroups; });
  }
  LK_INLINE static void write_scales(uint8_t* to, Word x) {
    if constexpr (kGroups == 1) {
      *to = x[0];
    } else {
      const Bytes scales =
          narrow(shuffle(x, x, [](int i) { return i % kGroups * kWidth / kGroups; }));
      memcpy(to, &scales, kGroups);
    }
  }

 private:
  template <class Number>
  struct [[gnu::packed, gnu::may_alias]] Unaligned {
    Vector<Number, kWidth> vector;
  };

  template <class Number, class Self>
  LK_INLINE static auto& registers_for(Self& self) {
    if constexpr (sizeof(Number) == 1) {
      return self.bytes;
    } else if constexpr (sizeof(Number) == 2) {
      return self.halves;
    } else {
      return self.reals;
    }
  }
};

}  // namespace
}  // namespace lk::cpu
