// The CPU's pack (see visit.h), on the vector registers of the instruction set being compiled for.
#pragma once

#include <utility>

#include "../pairs.h"
#include "kernel.h"

namespace lk::cpu {
namespace {  // keeps the linker from merging copies for different instruction sets

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

constexpr Isa kIsa = kRegisterBytes == 64   ? Isa::kAvx512
                     : kRegisterBytes == 32 ? Isa::kAvx2
                                            : Isa::kBaseline;

constexpr int kWords = kRegisterBytes / 4;
using Words = Vector<uint32_t, kWords>;
using Floats = Vector<float, kWords>;
using Halves = Vector<uint16_t, 2 * kWords>;
using Bytes = Vector<uint8_t, 2 * kWords>;

// Between one byte and one half for each element. GCC's generic conversions take about three times
// as many instructions as these. The masked intrinsics avoid a false warning from GCC 12.
#if defined(__AVX512F__)
LK_INLINE Words widen(Bytes x) { return Words(_mm512_cvtepu8_epi16(__m256i(x))); }
LK_INLINE Bytes narrow(Words x) { return Bytes(_mm512_maskz_cvtepi16_epi8(-1, __m512i(x))); }
LK_INLINE Words read_words(const uint8_t* from) {
  return Words(_mm512_maskz_cvtepu8_epi32(-1, _mm_loadu_epi8(from)));
}
LK_INLINE void write_bytes(uint8_t* to, Words x) {
  _mm_storeu_epi8(to, _mm512_maskz_cvtepi32_epi8(-1, __m512i(x)));
}
#elif defined(__AVX2__)
LK_INLINE Words widen(Bytes x) { return Words(_mm256_cvtepu8_epi16(__m128i(x))); }
LK_INLINE Bytes narrow(Words x) {
  const __m256i low_bytes = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi64x(0x0E0C0A0806040200));
  return Bytes(_mm256_castsi256_si128(_mm256_permute4x64_epi64(low_bytes, 0b1000)));
}
LK_INLINE Words read_words(const uint8_t* from) {
  return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}
LK_INLINE void write_bytes(uint8_t* to, Words x) {
  _mm_storeu_si64(to, _mm_packus_epi16(__m128i(narrow(x)), __m128i{}));
}
#else
LK_INLINE Words widen(Bytes x) { return Words(__builtin_convertvector(x, Halves)); }
LK_INLINE Bytes narrow(Words x) { return __builtin_convertvector(Halves(x), Bytes); }
LK_INLINE Words read_words(const uint8_t* from) {
  return Words{from[0], from[1], from[2], from[3]};
}
LK_INLINE void write_bytes(uint8_t* to, Words x) {
  for (int i = 0; i < kWords; ++i) to[i] = x[i];
}
#endif

// The words `value(0)`, `value(1)` and so on.
template <class Value>
LK_INLINE Words words_of(Value value) {
  return [&]<int... i>(std::integer_sequence<int, i...>) LK_LAMBDA {
    return Words{static_cast<uint32_t>(value(i))...};
  }(std::make_integer_sequence<int, kWords>());
}

// Lane i of the result is lane `From{}(i)` of the concatenation of `a` and `b`.
template <class V, class From>
LK_INLINE V shuffle(V a, V b, From) {
  return [&]<int... i>(std::integer_sequence<int, i...>) LK_LAMBDA {
    return __builtin_shufflevector(a, b, From{}(i)...);
  }(std::make_integer_sequence<int, kWords>());
}

// Shuffles are cheapest within a *quad*, which is an aligned 128 bits of a register.
constexpr int kQuads = kWords / 4;

// In each quad, the even lanes of `a` followed by those of `b`; and the same for the odd lanes.
LK_INLINE Pair<Floats> deinterleave_quads(Floats a, Floats b) {
  return {shuffle(a, b, [](int i) { return i / 4 * 4 + i % 4 / 2 * kWords + i % 2 * 2; }),
          shuffle(a, b, [](int i) { return i / 4 * 4 + i % 4 / 2 * kWords + i % 2 * 2 + 1; })};
}

// The even and the odd lanes of two consecutive registers. AVX2 has no such instruction, and GCC
// would take six for the generic form.
LK_INLINE Pair<Floats> deinterleave(Floats a, Floats b) {
  if constexpr (kQuads == 2) {
    return deinterleave_quads(shuffle(a, b, [](int i) { return i / 4 * kWords + i % 4; }),
                              shuffle(a, b, [](int i) { return i / 4 * kWords + i % 4 + 4; }));
  }
  return {shuffle(a, b, [](int i) { return 2 * i; }),
          shuffle(a, b, [](int i) { return 2 * i + 1; })};
}

LK_INLINE Pair<Floats> interleave(Floats even, Floats odd) {
  return {shuffle(even, odd, [](int i) { return i % 2 * kWords + i / 2; }),
          shuffle(even, odd, [](int i) { return i % 2 * kWords + (i + kWords) / 2; })};
}

// In bytes. The loops on pairs are too long for the processor to run far enough ahead by itself.
constexpr int kPrefetchDistance = 2048;

// There are too few registers to hold a whole pack, so each step reads and writes memory itself.
// Every pack must be complete; see padded_pack.h for the others.
template <class T, int kStepCount, int kWayCount>
struct RegisterPack {
  using Real = Vector<T, kRegisterBytes / sizeof(T)>;
  using Word = Words;
  static constexpr int kSteps = kStepCount, kWays = kWayCount;
  static constexpr int kStepSize = kWays * kRegisterBytes / sizeof(T), kSize = kSteps * kStepSize;

  void* memory = nullptr;

  LK_INLINE void read(void* from, int) { memory = from; }
  LK_INLINE void write(void*, int) const {}

  LK_INLINE Values<Real, kWays> reals(int step) const {
    if constexpr (kWays == 1) {
      return {at<Real>(step)};
    } else {
      return deinterleave(at<Real>(2 * step), at<Real>(2 * step + 1));
    }
  }
  LK_INLINE Word halves(int step) const { return at<Word>(step); }
  LK_INLINE Word bytes(int step) const { return widen(at<Bytes>(step)); }

  LK_INLINE void set_reals(int step, Values<Real, kWays> x) {
    if constexpr (kWays == 2) x = interleave(x[0], x[1]);
    LK_UNROLL
    for (int i = 0; i < kWays; ++i) set(kWays * step + i, x[i]);
  }
  LK_INLINE void set_halves(int step, Word x) { set(step, x); }
  LK_INLINE void set_bytes(int step, Word x) { set(step, narrow(x)); }

  template <class Body>
  LK_INLINE static void for_each_step(int count, Body body) {
    const int steps = (smaller(count, kSize) + kStepSize - 1) / kStepSize;
    for (int step = 0; step < steps; ++step) body(step);
  }
  LK_INLINE static Word distance(int step, int way) {
    return words_of([](int i) { return 2 * i % kGroupSize; }) +
           (step * kStepSize % kGroupSize + way);
  }

  // The rest is for a pack of 8 steps of pairs. It covers as many groups as a register has words.

  LK_INLINE static Word group_indices() {
    return words_of([](int i) { return i; });
  }
  LK_INLINE static Word for_step(const Word& groups, int step) {
    const int first = step * kStepSize / kGroupSize;
#ifdef __AVX512F__  // a step covers two groups
    return Word(
        _mm512_maskz_permutexvar_epi32(-1, __m512i(group_indices() / 8 + first), __m512i(groups)));
#else
    return Word{} + groups[first];
#endif
  }
  LK_INLINE static Word read_exponents(const uint8_t* from, int) { return read_words(from); }
  LK_INLINE static void write_exponents(uint8_t* to, int, Word x) { write_bytes(to, x); }

  // Each round takes the maximum of neighbouring words of two registers, and so halves the number
  // of registers. Two rounds reduce each quad to a word, and the third joins a group's two quads.
  template <class Get>
  LK_INLINE static Word largest_in_groups(Get get) {
    const auto round = [](Word a, Word b) LK_LAMBDA {
      const Pair<Floats> x = deinterleave_quads(Floats(a), Floats(b));
      return larger_halves(Word(x[0]), Word(x[1]));
    };
    const Word first = round(round(get(0), get(1)), round(get(2), get(3))),
               second = round(round(get(4), get(5)), round(get(6), get(7)));
    return larger_halves(shuffle(first, second, [](int g) { return lane_of_quad(2 * g); }),
                         shuffle(first, second, [](int g) { return lane_of_quad(2 * g + 1); }));
  }

 private:
  // Where two rounds of `largest_in_groups` leave the pack's q-th quad.
  static constexpr int lane_of_quad(int q) {
    return q / kWords * kWords + q % kQuads * 4 + q / kQuads % 4;
  }

  template <class V>
  struct [[gnu::packed, gnu::may_alias]] Unaligned {
    V vector;
  };

  template <class V>
  LK_INLINE V at(int i) const {
    const auto* address = static_cast<const Unaligned<V>*>(memory) + i;
    if constexpr (kWays == 2) {
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(address) + kPrefetchDistance;
      __builtin_prefetch(reinterpret_cast<void*>(ahead), /*write=*/0, /*into L2*/ 2);
    }
    return address->vector;
  }
  template <class V>
  LK_INLINE void set(int i, V x) {
    static_cast<Unaligned<V>*>(memory)[i].vector = x;
  }
};

}  // namespace
}  // namespace lk::cpu
