// Keep library code out of this file: the linker may pick its AVX-512 copy for everyone.
#include "kernel.h"

#include "../visit.h"
#include "registers.h"

namespace lk::cpu {
namespace {

constexpr Isa kIsa = kRegisterBytes == 64   ? Isa::kAvx512
                     : kRegisterBytes == 32 ? Isa::kAvx2
                                            : Isa::kBaseline;

// A double for each lane of a register. One oversized vector would live in memory.
template <class T>
struct RegisterSum {
  static constexpr int kDoubles = kRegisterBytes / 8;
  Vector<double, kDoubles> sums[Registers<T, 1>::kWidth / kDoubles];

  LK_INLINE void operator+=(typename Registers<T, 1>::Real terms) {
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

// Elements. Four registers are faster only where there are 32 to hold their values.
constexpr int kOverlapped = kIsa == Isa::kAvx512 ? 4 * kGroup : kGroup;

// `span` is a copy so that its fields can stay in registers across the stores.
template <class Rule, class L>
LK_INLINE double run(const Prepared<Rule> span, L layout, int64_t slot, int64_t end) {
  using T = typename L::T;
  // A sum takes one group at a time: its 16 interleaved parts round alike at any register width.
  // The narrow formats have long chains of operations, which several registers overlap.
  constexpr int kWidth = Registers<T, 1>::kWidth;
  constexpr int kPack = L::kCompact && !kSums<Rule> ? kOverlapped
                        : kSums<Rule> || L::kCoded  ? kGroup
                                                    : kWidth;
  using Pack = Registers<T, kPack / kWidth>;

  RegisterSum<T> parts[Pack::kLanes] = {};
  const auto add_to_part = [&](int lane, auto terms) LK_LAMBDA { parts[lane] += terms; };
  double sum = 0;
  if constexpr (L::kCoded) {
    while (slot < end) {
      Cursor cursor = span.in_row(slot, at_most<int64_t>(end - slot, 1 << 30));
      const int64_t last = cursor.slot + cursor.count;
      for (cursor.count = kPack; cursor.slot + kPack <= last;
           cursor.slot += kPack, cursor.at += kPack) {
        visit<Pack>(span, layout, cursor, add_to_part);
      }
      for (; cursor.slot < last; cursor.slot += kGroup, cursor.at += kGroup) {
        cursor.count = smaller<int64_t>(last - cursor.slot, kGroup);
        visit<Registers<T, kGroup / kWidth>>(span, layout, cursor, add_to_part);
      }
      slot = round_up(last, kGroup);
    }
  } else {
    for (; slot + kPack <= end; slot += kPack)
      visit<Pack>(span, layout, span.at(slot, kPack), add_to_part);
    for (; slot < end; ++slot) {
      visit<Single<T>>(span, layout, span.at(slot, 1), [&](int, T term) LK_LAMBDA { sum += term; });
    }
  }
  if constexpr (kSums<Rule>) {
    double lanes[kGroup];
    memcpy(lanes, parts, sizeof lanes);
    for (double lane : lanes) sum += lane;
  }
  return sum;
}

// The usual layouts get a loop of their own, which does not ask at run time which streams exist.
template <class Rule, class L>
double specialize(const Prepared<Rule>& span, L layout, int64_t begin, int64_t end) {
  if constexpr (L::kFixed && (Rule::kWrites >> kWeight & 1)) {
    constexpr uint64_t kPenalized = L::usual(Rule::kReads);
    constexpr uint64_t kPlain = L::usual(Rule::kReads & ~stream_set(kImportance, kAnchor));
    constexpr uint64_t kBare = L::usual(stream_set(kWeight, kGrad, kCorrection));  // no momentum
    const uint64_t bits = layout.bits & ~Layout::kMisaligned;
    if (bits == kPenalized) return run(span, L{kPenalized}, begin, end);
    if (bits == kPlain) return run(span, L{kPlain}, begin, end);
    if (!L::kCoded && bits == kBare) return run(span, L{kBare}, begin, end);
  }
  return run(span, layout, begin, end);
}

}  // namespace

template <Isa isa, template <class> class Rule>
double kernel(const Span& span, const Call& call, int64_t begin, int64_t end) {
  return with_layout<Rule>(span.layout, [&]<class L>(L layout) {
    return specialize(Prepared<Rule<typename L::T>>(span, call), layout, begin, end);
  });
}

#define LK_INSTANTIATE(Rule) \
  template double kernel<kIsa, Rule>(const Span&, const Call&, int64_t, int64_t);
LK_FOR_EACH_RULE(LK_INSTANTIATE)

}  // namespace lk::cpu
