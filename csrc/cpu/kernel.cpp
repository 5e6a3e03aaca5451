// Use no inline library code here. This file is compiled for each instruction set, and the linker
// could keep the AVX-512 copy of a shared function for every caller.
#include "kernel.h"

#include "../visit.h"
#include "registers.h"

namespace lk::cpu {
namespace {

constexpr Isa kIsa = kRegisterBytes == 64   ? Isa::kAvx512
                     : kRegisterBytes == 32 ? Isa::kAvx2
                                            : Isa::kBaseline;

// A float64 accumulator for each lane of a register. It is split into register-sized vectors,
// because the compiler would keep one oversized vector in memory.
template <class T>
struct RegisterSum {
  static constexpr int kDoubles = kRegisterBytes / 8;
  Vector<double, kDoubles> sums[RegisterPack<T, 1>::kWidth / kDoubles];

  LK_INLINE void operator+=(typename RegisterPack<T, 1>::Real terms) {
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

// Elements per pack for compact state. Interleaving four registers is faster only with AVX-512,
// which has 32 registers to hold the intermediate values.
constexpr int kInterleavedPack = kIsa == Isa::kAvx512 ? 4 * kGroupSize : kGroupSize;

// `span` is a copy so that its fields can stay in registers across the stores.
template <class Rule, class L>
LK_INLINE double run(const PreparedSpan<Rule> span, L layout, int64_t slot, int64_t end) {
  using T = typename L::T;
  // A reduction always takes 16 elements at a time into 16 accumulators, so that its rounding is
  // the same at any register width. Compact formats have long dependency chains, which a wider pack
  // overlaps.
  constexpr int kWidth = RegisterPack<T, 1>::kWidth;
  constexpr int kPack = L::kCompact && !kIsReduction<Rule>       ? kInterleavedPack
                        : kIsReduction<Rule> || L::kHasQuantized ? kGroupSize
                                                                 : kWidth;
  using Pack = RegisterPack<T, kPack / kWidth>;

  RegisterSum<T> parts[Pack::kLanes] = {};
  const auto add_to_part = [&](int lane, auto terms) LK_LAMBDA { parts[lane] += terms; };
  double sum = 0;
  if constexpr (L::kHasQuantized) {
    while (slot < end) {
      Cursor cursor = span.cursor_in_row(slot, at_most<int64_t>(end - slot, 1 << 30));
      const int64_t last = cursor.slot + cursor.count;
      for (cursor.count = kPack; cursor.slot + kPack <= last;
           cursor.slot += kPack, cursor.index += kPack) {
        visit<Pack>(span, layout, cursor, add_to_part);
      }
      for (; cursor.slot < last; cursor.slot += kGroupSize, cursor.index += kGroupSize) {
        cursor.count = smaller<int64_t>(last - cursor.slot, kGroupSize);
        visit<RegisterPack<T, kGroupSize / kWidth>>(span, layout, cursor, add_to_part);
      }
      slot = round_up(last, kGroupSize);
    }
  } else {
    for (; slot + kPack <= end; slot += kPack)
      visit<Pack>(span, layout, span.cursor_at(slot, kPack), add_to_part);
    for (; slot < end; ++slot) {
      visit<ScalarPack<T>>(span, layout, span.cursor_at(slot, 1),
                           [&](int, T term) LK_LAMBDA { sum += term; });
    }
  }
  if constexpr (kIsReduction<Rule>) {
    double lanes[kGroupSize];
    memcpy(lanes, parts, sizeof lanes);
    for (double lane : lanes) sum += lane;
  }
  return sum;
}

// Gives each common layout a separate loop, in which the set of streams is a compile-time constant.
template <class Rule, class L>
double run_specialized(const PreparedSpan<Rule>& span, L layout, int64_t begin, int64_t end) {
  if constexpr (L::kFixed && (Rule::kWrites >> kWeight & 1)) {
    constexpr uint64_t kPenalized = L::default_bits(Rule::kReads);
    constexpr uint64_t kNoPenalty =
        L::default_bits(Rule::kReads & ~stream_set(kImportance, kAnchor));
    constexpr uint64_t kNoMomentum = L::default_bits(stream_set(kWeight, kGrad, kCorrection));
    const uint64_t bits = layout.bits & ~Layout::kMisaligned;
    if (bits == kPenalized) return run(span, L{kPenalized}, begin, end);
    if (bits == kNoPenalty) return run(span, L{kNoPenalty}, begin, end);
    if (!L::kHasQuantized && bits == kNoMomentum) return run(span, L{kNoMomentum}, begin, end);
  }
  return run(span, layout, begin, end);
}

}  // namespace

template <Isa isa, template <class> class Rule>
double kernel(const Span& span, const CallScalars& call, int64_t begin, int64_t end) {
  return with_layout<Rule>(span.layout, [&]<class L>(L layout) {
    return run_specialized(PreparedSpan<Rule<typename L::T>>(span, call), layout, begin, end);
  });
}

#define LK_INSTANTIATE(Rule) \
  template double kernel<kIsa, Rule>(const Span&, const CallScalars&, int64_t, int64_t);
LK_FOR_EACH_RULE(LK_INSTANTIATE)

}  // namespace lk::cpu
