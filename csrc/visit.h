// Load, apply a rule, store: the body of every loop, on the CPU and in CUDA.
//
// Each back end supplies a *pack* type, which moves consecutive elements of one stream between
// memory and registers. A pack is visited in kSteps steps. A step takes kWays values of type Real,
// which is a vector register on the CPU and a scalar in a CUDA thread. kWays is 2, for the even and
// the odd elements (see pairs.h), unless all streams are float32 or float64.
//
// ScalarPack below is the simplest example. A pack has:
// - `read` and `write`, and a getter and a setter of one step's `reals`, `halves` and `bytes`, for
//   streams that are stored in full precision, 16 bits and 8 bits;
// - `for_each_step`, and `distance`, the position of a step's elements in their group;
// - functions on a Word with one number for each group that the pack covers: `group_indices`,
//   `for_step`, and for quantized streams `read_exponents`, `write_exponents` and
//   `largest_in_groups`.
#pragma once

#include "codecs.h"
#include "layouts.h"
#include "noise.h"
#include "rules.h"

namespace lk {

// A span together with its rule's precomputed coefficients.
template <class Rule>
struct PreparedSpan {
  void* data[kNumStreams];
  int64_t slots, row_length;
  int64_t first_chunk;
  RoundingNoise noise;
  Rule rule;

  LK_INLINE PreparedSpan(const Span& span, const CallScalars& call)
      : slots(span.slots()),
        row_length(span.row_length),
        first_chunk(span.first_chunk),
        // Adding 2^52 leaves the step count in the mantissa's low bits.
        noise(span.seed, static_cast<uint32_t>(bit_cast<uint64_t>(span.steps() + 0x1p52))),
        rule(span.settings_as<typename Rule::Settings>(), span, call) {
    for (int s = 0; s < kNumStreams; ++s) data[s] = span.data[s];
  }

  // `count` elements from `slot` on, in a span whose rows need no padding.
  LK_INLINE Cursor cursor_at(int64_t slot, int count) const {
    return {data, slot, slot, count,
            static_cast<int64_t>(static_cast<uint64_t>(slot) / kGroupSize)};
  }

  // At most `limit` elements from `slot` on, stopping at the end of a row that needs padding.
  LK_INLINE Cursor cursor_in_row(int64_t slot, int limit) const {
    Cursor cursor = cursor_at(slot, limit);
    if (row_length) {
      const int64_t padded_length = round_up(row_length, kGroupSize), row = slot / padded_length;
      const int64_t remaining = larger<int64_t>(row_length - (slot - row * padded_length), 0);
      cursor.index = (row + 1) * row_length - remaining;
      cursor.count = smaller<int64_t>(remaining, limit);
    }
    return cursor;
  }
};

// What the packs whose Real is a scalar have in common. They lie within one group.
template <class T, int kStepCount, int kWayCount>
struct ScalarLanes {
  using Real = T;
  using Word = uint32_t;
  static constexpr int kSteps = kStepCount, kWays = kWayCount, kSize = kSteps * kWays;

  template <class Body>
  LK_INLINE static void for_each_step(int, Body body) {
    LK_UNROLL
    for (int step = 0; step < kSteps; ++step) body(step);
  }
  LK_INLINE static Word distance(int step, int way) { return step * kWays + way; }
  LK_INLINE static Word group_indices() { return 0; }
  LK_INLINE static Word for_step(Word x, int) { return x; }
};

// A pack of one step, at any alignment, for the end of a span that does not fill a wider pack.
template <class T, int kWays>
struct ScalarPack : ScalarLanes<T, 1, kWays> {
  Values<T, kWays> values = {};
  uint32_t word = 0;

  template <class Number>
  LK_INLINE void read(const Number* from, int count) {
    LK_UNROLL
    for (int i = 0; i < kWays; ++i) {
      Number number = 0;
      if (i < count) copy_number(&number, from + i);
      if constexpr (std::is_same_v<Number, T>) {
        values[i] = number;
      } else {
        word |= uint32_t{number} << 16 * i;
      }
    }
  }
  template <class Number>
  LK_INLINE void write(Number* to, int count) const {
    LK_UNROLL
    for (int i = 0; i < kWays; ++i) {
      const auto number = std::is_same_v<Number, T> ? Number(values[i]) : Number(word >> 16 * i);
      if (i < count) copy_number(to + i, &number);
    }
  }
  LK_INLINE Values<T, kWays> reals(int) const { return values; }
  LK_INLINE uint32_t halves(int) const { return word; }
  LK_INLINE uint32_t bytes(int) const { return word; }
  LK_INLINE void set_reals(int, Values<T, kWays> x) { values = x; }
  LK_INLINE void set_halves(int, uint32_t x) { word = x; }
  LK_INLINE void set_bytes(int, uint32_t x) { word = x; }
};

// Makes the results that are NaN safe to round. In an optimizer's step a NaN in the state always
// reaches the weight, so one test of the weights shows that there is usually nothing to do.
template <class Rule, class Word, class Real>
LK_INLINE void make_nans_plain(Pair<Element<Real>>& e) {
  if (kIsStep<Rule> && neither_is_nan(e[0][kWeight], e[1][kWeight])) [[likely]]
    return;
  LK_UNROLL
  for (int s = 0; s < kNumValues; ++s)
    e[0][s] = with_plain_nan<Word>(e[0][s]), e[1][s] = with_plain_nan<Word>(e[1][s]);
}

// Applies the rule to one pack of elements. For a reduction, calls `add(step, terms)` for each
// value of each step.
template <class Pack, class Rule, class L, class Add>
LK_INLINE void visit(const PreparedSpan<Rule>& span, L layout, Cursor cursor, Add&& add) {
  using Word = typename Pack::Word;
  constexpr int kWays = Pack::kWays;

  // A GPU thread issues every load before it decodes any, so that their latencies overlap.
  Packs<Pack> packs;
  packs.template for_each_codec<Rule::kReads>(
      layout, [&](int, auto codec) LK_LAMBDA { codec.load(cursor); });
  const Word phases = span.noise.phase_at(cursor.slot, Pack::group_indices());

  Pack::for_each_step(cursor.count, [&](int step) LK_LAMBDA {
    Values<Element<typename Pack::Real>, kWays> elements = {};
    packs.template for_each_codec<Rule::kReads>(layout, [&](int s, auto codec) LK_LAMBDA {
      const Reals<Pack> values = codec.decode(step);
      LK_UNROLL
      for (int i = 0; i < kWays; ++i) elements[i][s] = values[i];
    });

    LK_UNROLL
    for (int i = 0; i < kWays; ++i) {
      elements[i].penalized = layout.has(kImportance);
      elements[i].compact = L::kMayBeCompact && layout.compact();
      if constexpr (kIsReduction<Rule>) {
        add(step, span.rule(elements[i]));
      } else {
        span.rule(elements[i]);
      }
    }
    if constexpr (L::kNarrow) make_nans_plain<Rule, Word>(elements);

    packs.template for_each_codec<Rule::kWrites>(layout, [&](int s, auto codec) LK_LAMBDA {
      Reals<Pack> values;
      Noise<Pack> noise;
      LK_UNROLL
      for (int i = 0; i < kWays; ++i) {
        values[i] = elements[i][s];
        noise[i] = span.noise.at(Pack::for_step(phases, step), Pack::distance(step, i), s);
      }
      codec.encode(step, values, noise);
    });
  });

  packs.template for_each_codec<Rule::kWrites>(
      layout, [&](int, auto codec) LK_LAMBDA { codec.store(cursor); });
}

}  // namespace lk
