// Load, apply a rule, store: the body of every loop, on the CPU and in CUDA.
//
// A walker brings a Pack, which moves consecutive elements of one stream between memory and
// registers as kLanes values of type Real. A CPU's lanes are vectors, and a CUDA thread's scalars.
// It lies in kGroups groups, and finds the largest number of each, on a GPU with other threads.
#pragma once

#include "codecs.h"
#include "rules.h"

namespace lk {

// A span with its rule's coefficients worked out.
template <class Rule>
struct Prepared {
  void* data[kStreams];
  int64_t slots, row;
  int64_t first_chunk;
  Noise noise;
  Rule rule;

  LK_INLINE Prepared(const Span& span, const Call& call)
      : slots(span.slots()),
        row(span.row),
        first_chunk(span.first_chunk),
        // Adding 2^52 leaves the count in the mantissa's low bits.
        noise(span.seed, static_cast<uint32_t>(bit_cast<uint64_t>(span.steps() + 0x1p52))),
        rule(span.settings_as<typename Rule::Settings>(), span, call) {
    for (int s = 0; s < kStreams; ++s) data[s] = span.data[s];
  }

  LK_INLINE Cursor at(int64_t slot, int count) const { return {data, slot, slot, count}; }

  // The elements from a slot on, up to `limit` of them and up to the end of a padded row.
  LK_INLINE Cursor in_row(int64_t slot, int limit) const {
    Cursor cursor = at(slot, limit);
    if (row) {
      const int64_t padded = round_up(row, kGroup), rows = slot / padded;
      const int64_t left = larger<int64_t>(row - (slot - rows * padded), 0);
      cursor.at = (rows + 1) * row - left;
      cursor.count = smaller<int64_t>(left, limit);
    }
    return cursor;
  }
};

// A layout whose formats are known when compiling. Which streams exist is still a run-time matter.
template <Format kWeights, Format kState>
struct FixedLayout : Layout {
  using T = std::conditional_t<kWeights == kFloat64, double, float>;
  static constexpr bool kFixed = true, kNarrow = bytes_of(kWeights) == 2, kCoded = kState == kCode;
  static constexpr bool kCompact = bytes_of(kState) <= 2;

  LK_INLINE static constexpr Format format(int stream) {
    if (stream == kCorrection) return kInt16;
    return stream <= kGrad || (stream == kAnchor && kCompact) ? kWeights : kState;
  }

  // The layout that the optimizers make for these formats, given the streams of a rule.
  static constexpr uint64_t usual(unsigned streams) {
    Layout layout{kCompact ? kStochastic : 0};
    for (int s = 0; s < kValues + (kNarrow && !kCompact); ++s) {
      if (streams >> s & 1) layout.add(s, format(s));
    }
    return layout.bits;
  }

  static constexpr bool describes(Layout layout) {
    for (int s = 0; s < kStreams; ++s) {
      if (layout.has(s) && layout.format(s) != format(s)) return false;
    }
    return true;
  }
};

template <bool kHasCodes>
struct AnyLayout : Layout {
  using T = float;
  static constexpr bool kFixed = false, kNarrow = true, kCoded = kHasCodes, kCompact = false;
};

// Calls `body` with the most specific type for `layout`. float64 never mixes with other formats.
template <template <class> class Rule, class Body>
auto with_layout(Layout layout, Body body) {
  using Float32 = FixedLayout<kFloat32, kFloat32>;
  using Float64 = FixedLayout<kFloat64, kFloat64>;
  using BFloat16 = FixedLayout<kBFloat16, kFloat32>;
  using Float16 = FixedLayout<kFloat16, kFloat32>;
  using Compact = FixedLayout<kBFloat16, kBFloat16>;
  using EightBit = FixedLayout<kBFloat16, kCode>;
  constexpr unsigned kReads = Rule<float>::kReads;
  if constexpr ((kReads & kCodable) && !(kReads >> kWeight & 1)) {  // it only converts codes
    return body(AnyLayout<true>{layout});
  } else {
    if constexpr (kReads & kCodable) {
      if (layout.coded() && EightBit::describes(layout)) return body(EightBit{layout});
      if (layout.coded()) return body(AnyLayout<true>{layout});
    }
    if (Float32::describes(layout)) return body(Float32{layout});
    if (Float64::describes(layout)) return body(Float64{layout});
    if (BFloat16::describes(layout)) return body(BFloat16{layout});
    if (Float16::describes(layout)) return body(Float16{layout});
    if (Compact::describes(layout)) return body(Compact{layout});
    return body(AnyLayout<false>{layout});
  }
}

// The pack for tails: one element.
template <class T>
struct Single {
  using Real = T;
  using Word = uint32_t;
  static constexpr int kLanes = 1, kGroups = 1;

  T real;
  uint16_t narrow;

  LK_INLINE void read(const T* from, int count) {
    if (count) copy_number(&real, from);
  }
  LK_INLINE void read(const uint16_t* from, int count) {
    if (count) copy_number(&narrow, from);
  }
  LK_INLINE void read(const uint8_t* from, int count) {
    if (count) narrow = *from;
  }
  LK_INLINE void write(T* to, int count) const {
    if (count) copy_number(to, &real);
  }
  LK_INLINE void write(uint16_t* to, int count) const {
    if (count) copy_number(to, &narrow);
  }
  LK_INLINE void write(uint8_t* to, int count) const {
    if (count) *to = narrow;
  }
  LK_INLINE Real wide(int) const { return real; }
  LK_INLINE Word half(int) const { return Word{narrow} << 16; }
  LK_INLINE Word byte(int) const { return narrow; }
  LK_INLINE void set_wide(int, Real value) { real = value; }
  LK_INLINE void set_half(int, Word word) { narrow = word >> 16; }
  LK_INLINE void set_byte(int, Word code) { narrow = code; }
  LK_INLINE static Word offset(int) { return 0; }
};

// Updates a pack of elements. If the rule sums, it calls `add(lane, term)` for each lane.
template <class Pack, class Rule, class L, class Add>
LK_INLINE void visit(const Prepared<Rule>& span, L layout, Cursor cursor, Add add) {
  constexpr int kLanes = Pack::kLanes;

  // Every load is issued before the first is used.
  Stored<Pack> stored[kValues] = {};
  for_each_codec<Rule::kReads>(layout,
                               [&](int s, auto codec) LK_LAMBDA { codec.load(cursor, stored[s]); });

  Element<typename Pack::Real> elements[kLanes] = {};
  for_each_codec<Rule::kReads>(layout, [&](int s, auto codec) LK_LAMBDA {
    LK_UNROLL
    for (int i = 0; i < kLanes; ++i) elements[i][s] = codec.decode(stored[s], i);
  });

  Results<Pack> results = {};
  LK_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    elements[i].penalized = layout.has(kImportance);
    if constexpr (kSums<Rule>) {
      add(i, span.rule(elements[i]));
    } else {
      span.rule(elements[i]);
    }
  }
  if (L::kNarrow && layout.stochastic()) {
    LK_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      results.noise[i] =
          span.noise.at(cursor.slot + i * Pack::kGroups / kLanes * kGroup, Pack::offset(i));
    }
  }

  for_each_codec<Rule::kWrites>(layout, [&](int s, auto codec) LK_LAMBDA {
    LK_UNROLL
    for (int i = 0; i < kLanes; ++i) results.values[i] = elements[i][s];
    codec.store(cursor, results);
  });
}

}  // namespace lk
