// Keep library code out of this file: the linker may pick its AVX-512 copy for everyone.
#include "kernel.h"

#include "../visit.h"

namespace lk::cpu {
namespace {

#if defined(__AVX512F__)
constexpr Isa kIsa = Isa::kAvx512;
constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr Isa kIsa = Isa::kAvx2;
constexpr int kRegisterBytes = 32;
#else
constexpr Isa kIsa = Isa::kBaseline;
constexpr int kRegisterBytes = 16;
#endif

template <class T, int kWidth>
using Vector __attribute__((vector_size(sizeof(T) * kWidth))) = T;

using Words = Vector<uint32_t, kRegisterBytes / 4>;
using Halves = Vector<uint16_t, kRegisterBytes / 4>;

// GCC splits the generic conversion into halves, which costs three instructions for one.
LK_INLINE Words widen(Halves halves) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(halves)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

template <class T>
struct Register {
  static constexpr int kLanes = 1;
  static constexpr int kWidth = kRegisterBytes / sizeof(T);
  using Real = Vector<T, kWidth>;
  using Word = Words;

  Real reals;
  Halves halves;

  LK_INLINE void read(const T* from) { memcpy(&reals, from, sizeof reals); }
  LK_INLINE void read(const uint16_t* from) { memcpy(&halves, from, sizeof halves); }
  LK_INLINE void write(T* to) const { memcpy(to, &reals, sizeof reals); }
  LK_INLINE void write(uint16_t* to) const { memcpy(to, &halves, sizeof halves); }
  LK_INLINE Real wide(int) const { return reals; }
  LK_INLINE Word narrow(int) const { return widen(halves); }
  LK_INLINE void set_wide(int, Real value) { reals = value; }
  LK_INLINE void set_narrow(int, Word value) { halves = __builtin_convertvector(value, Halves); }

  LK_INLINE static Word offset(int) {
    constexpr uint32_t kOffsets[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Word offsets;
    memcpy(&offsets, kOffsets, sizeof offsets);
    return offsets;
  }
};

// A double for each lane of a register. One oversized vector would live in memory.
template <class T>
struct RegisterSum {
  static constexpr int kDoubles = kRegisterBytes / 8;
  Vector<double, kDoubles> sums[Register<T>::kWidth / kDoubles];

  LK_INLINE void operator+=(typename Register<T>::Real terms) {
    if constexpr (std::is_same_v<T, double>) {
      sums[0] += terms;
    } else {
#if defined(__AVX512F__)
      sums[0] += _mm512_maskz_cvtps_pd(0xFF, _mm512_maskz_extractf32x8_ps(0xFF, terms, 0));
      sums[1] += _mm512_maskz_cvtps_pd(0xFF, _mm512_maskz_extractf32x8_ps(0xFF, terms, 1));
#elif defined(__AVX2__)
      sums[0] += _mm256_cvtps_pd(_mm256_castps256_ps128(terms));
      sums[1] += _mm256_cvtps_pd(_mm256_extractf128_ps(terms, 1));
#else
      sums[0] += Vector<double, 2>{terms[0], terms[1]};
      sums[1] += Vector<double, 2>{terms[2], terms[3]};
#endif
    }
  }
};

// A sum runs in 16 interleaved parts whatever the register's width, so all widths round alike.
constexpr int kSumParts = 16;

// `span` is a copy so that its fields can stay in registers across the stores.
template <class Rule, class L>
LK_INLINE double run(const Prepared<Rule> span, L layout, int64_t at, int64_t end) {
  using T = typename L::T;
  constexpr int kWidth = Register<T>::kWidth;
  constexpr int kRegisters = kSums<Rule> ? kSumParts / kWidth : 1;

  RegisterSum<T> parts[kRegisters] = {};
  for (; at + kRegisters * kWidth <= end; at += kRegisters * kWidth) {
    LK_UNROLL
    for (int r = 0; r < kRegisters; ++r)
      visit<Register<T>>(span, layout, at + r * kWidth, parts[r]);
  }
  double sum = 0;
  for (; at < end; ++at) visit<Single<T>>(span, layout, at, sum);
  if constexpr (kSums<Rule>) {
    double lanes[kSumParts];
    memcpy(lanes, parts, sizeof lanes);
    for (double lane : lanes) sum += lane;
  }
  return sum;
}

// The usual layouts get a loop of their own, which does not ask at run time which streams exist.
template <class Rule, class L>
double specialize(const Prepared<Rule>& span, L layout, int64_t begin, int64_t end) {
  if constexpr (!std::is_same_v<L, AnyLayout> && (Rule::kWrites >> kWeight & 1)) {
    constexpr uint64_t kPenalized = L::usual(Rule::kReads);
    constexpr uint64_t kPlain = L::usual(Rule::kReads & ~stream_set(kImportance, kAnchor));
    constexpr uint64_t kBare = L::usual(stream_set(kWeight, kGrad, kCorrection));  // no momentum
    const uint64_t bits = layout.bits & ~Layout::kMisaligned;
    if (bits == kPenalized) return run(span, L{kPenalized}, begin, end);
    if (bits == kPlain) return run(span, L{kPlain}, begin, end);
    if (bits == kBare) return run(span, L{kBare}, begin, end);
  }
  return run(span, layout, begin, end);
}

}  // namespace

template <Isa isa, template <class> class Rule>
double kernel(const Span& span, const Call& call, int64_t begin, int64_t end) {
  return with_layout(span.layout, [&]<class L>(L layout) {
    return specialize(Prepared<Rule<typename L::T>>(span, call), layout, begin, end);
  });
}

#define LK_INSTANTIATE(Rule) \
  template double kernel<kIsa, Rule>(const Span&, const Call&, int64_t, int64_t);
LK_FOR_EACH_RULE(LK_INSTANTIATE)

}  // namespace lk::cpu
