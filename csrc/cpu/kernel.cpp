// Use no inline library code here. This file is compiled for each instruction set, and the linker
// could keep the AVX-512 copy of a shared function for every caller.
#include "kernel.h"

#include "../visit.h"
#include "padded_pack.h"
#include "registers.h"

namespace lk::cpu {
namespace {

// A float64 accumulator for each lane of a register. It is split into register-sized vectors,
// because the compiler would keep one oversized vector in memory.
template <class T>
struct RegisterSum {
  static constexpr int kDoubles = kRegisterBytes / 8;
  Vector<double, kDoubles> sums[sizeof(double) / sizeof(T)];

  LK_INLINE void operator+=(Vector<T, kRegisterBytes / sizeof(T)> terms) {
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

// A reduction always adds to 16 accumulators in turn, so that its rounding is the same at any
// register width. Where the elements come in pairs, each pair goes to one accumulator.
template <class T>
struct Sum {
  static constexpr int kAccumulators = 16, kRegisters = kAccumulators * sizeof(T) / kRegisterBytes;
  RegisterSum<T> registers[kRegisters] = {};
  double rest = 0;

  template <class V>
  LK_INLINE void operator()(int step, V terms) {
    if constexpr (std::is_same_v<V, T>) {
      rest += terms;
    } else {
      registers[step % kRegisters] += terms;
    }
  }
  LK_INLINE double total() const {
    double accumulators[kAccumulators], total = rest;
    memcpy(accumulators, registers, sizeof accumulators);
    for (double accumulator : accumulators) total += accumulator;
    return total;
  }
};

// The loop for float32 or float64 alone. `span` is a copy so that its fields can stay in registers
// across the stores.
template <class Rule, class L>
LK_INLINE double run_wide(const PreparedSpan<Rule> span, L layout, int64_t slot, int64_t end) {
  using T = typename L::T;
  using Pack = RegisterPack<T, kIsReduction<Rule> ? Sum<T>::kRegisters : 1, 1>;
  Sum<T> sum;
  for (; slot + Pack::kSize <= end; slot += Pack::kSize)
    visit<Pack>(span, layout, span.cursor_at(slot, Pack::kSize), sum);
  for (; slot < end; ++slot) visit<ScalarPack<T, 1>>(span, layout, span.cursor_at(slot, 1), sum);
  return kIsReduction<Rule> ? sum.total() : 0;
}

// A pack of 8 steps has a register's worth of groups, so that one instruction serves all of their
// scales and noise phases.
using NarrowPack = RegisterPack<float, kGroupSize / 2, 2>;

// Visits the packs from `cursor` on, which may count any number of elements.
template <class Rule, class L>
[[gnu::noinline]] void visit_packs(const PreparedSpan<Rule>& prepared, L layout, Cursor cursor,
                                   Sum<float>& total) {
  // Copies, so that their fields can stay in registers across the stores.
  PreparedSpan<Rule> span = prepared;
  memcpy(span.data, cursor.data, sizeof span.data);
  cursor.data = span.data;
  Sum<float> sum = total;
  for (; cursor.count > 0; cursor.advance(NarrowPack::kSize))
    visit<NarrowPack>(span, layout, cursor, sum);
  if (kIsReduction<Rule>) total = sum;
}

// The loop for layouts with a stream of 16 bits or fewer.
template <class Rule, class L>
double run_narrow(const PreparedSpan<Rule>& span, L layout, int64_t slot, int64_t end) {
  constexpr int kSize = NarrowPack::kSize;
  Sum<float> sum;
  while (slot < end) {
    Cursor cursor = span.cursor_in_row(slot, at_most<int64_t>(end - slot, 1 << 30));
    // A pack may end after any whole step, unless it has scales.
    if (L::kHasQuantized || cursor.count % NarrowPack::kStepSize)
      cursor.count -= cursor.count % kSize;
    if (cursor.count) {
      visit_packs(span, layout, cursor, sum);
    } else {
      cursor.count = at_most<int64_t>(end - slot, kSize);
      PaddedPack<Rule, NarrowPack> pack(span, layout, slot, cursor.count);
      visit_packs(span, layout, {pack.data, slot, 0, L::kHasQuantized ? kSize : cursor.count, 0},
                  sum);
      pack.copy_back();
    }
    slot += cursor.count;
  }
  return kIsReduction<Rule> ? sum.total() : 0;
}

}  // namespace

template <Isa isa, template <class> class Rule>
double kernel(const Span& span, const CallScalars& call, int64_t begin, int64_t end) {
  return with_layout<Rule>(span.layout, [&]<class L>(L layout) {
    using Typed = Rule<typename L::T>;
    const PreparedSpan<Typed> prepared(span, call);
    return with_known_streams<Typed>(layout, [&](auto known) {
      if constexpr (L::kNarrow) {
        return run_narrow(prepared, known, begin, end);
      } else {
        return run_wide(prepared, known, begin, end);
      }
    });
  });
}

#define LK_INSTANTIATE(Rule) \
  template double kernel<kIsa, Rule>(const Span&, const CallScalars&, int64_t, int64_t);
LK_FOR_EACH_RULE(LK_INSTANTIATE)

}  // namespace lk::cpu
