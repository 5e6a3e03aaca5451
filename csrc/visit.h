// Load, apply a rule, store: the body of every loop, on the CPU and in CUDA.
//
// Each back end supplies a *pack* type, which moves consecutive elements of one stream between
// memory and registers. ScalarPack below is the simplest example. A pack has:
// - kLanes values of type Real: vector registers on the CPU, and scalars in a CUDA thread;
// - `read` and `write`, and the accessors `wide`, `half` and `byte` for values that are stored in
//   full precision, 16 bits and 8 bits;
// - `offset`, a lane's position in its quantization group;
// - for quantized streams: kGroups, the number of groups that it covers, and the functions
//   `largest_in_groups`, `of_group` and `write_scales`.
#pragma once

#include "codecs.h"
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
  LK_INLINE Cursor cursor_at(int64_t slot, int count) const { return {data, slot, slot, count}; }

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

// A layout whose formats are known at compile time. Which streams exist is still a run-time matter.
//
// kNarrow: streams may have 16 bits or fewer. kCompact: the state has 16 bits or fewer.
template <Format kWeights, Format kState>
struct FixedLayout : Layout {
  using T = std::conditional_t<kWeights == kFloat64, double, float>;
  static constexpr bool kFixed = true, kNarrow = bytes_of(kWeights) == 2,
                        kHasQuantized = kState == kQuantized8;
  static constexpr bool kCompact = bytes_of(kState) <= 2;

  LK_INLINE static constexpr Format format(int stream) {
    if (stream == kCorrection) return kInt16;
    return stream <= kGrad || (stream == kAnchor && kCompact) ? kWeights : kState;
  }

  // The Layout::bits that our optimizers produce for these formats and this set of streams.
  static constexpr uint64_t default_bits(unsigned streams) {
    Layout layout{kCompact ? kStochastic : 0};
    for (int s = 0; s < kNumValues + (kNarrow && !kCompact); ++s) {
      if (streams >> s & 1) layout.add(s, format(s));
    }
    return layout.bits;
  }

  static constexpr bool matches(Layout layout) {
    for (int s = 0; s < kNumStreams; ++s) {
      if (layout.has(s) && layout.format(s) != format(s)) return false;
    }
    return true;
  }
};

// The fallback for any other mix of formats, which are then tested at run time.
template <bool kWithQuantized>
struct AnyLayout : Layout {
  using T = float;
  static constexpr bool kFixed = false, kNarrow = true, kHasQuantized = kWithQuantized,
                        kCompact = false;
};

// Calls `body` with the most specific type for `layout`. float64 never mixes with other formats.
template <template <class> class Rule, class Body>
auto with_layout(Layout layout, Body body) {
  using Float32 = FixedLayout<kFloat32, kFloat32>;
  using Float64 = FixedLayout<kFloat64, kFloat64>;
  using BFloat16 = FixedLayout<kBFloat16, kFloat32>;
  using Float16 = FixedLayout<kFloat16, kFloat32>;
  using Compact = FixedLayout<kBFloat16, kBFloat16>;
  using EightBit = FixedLayout<kBFloat16, kQuantized8>;
  constexpr unsigned kReads = Rule<float>::kReads;
  if constexpr ((kReads & kQuantizable) && !(kReads >> kWeight & 1)) {  // Encode and Decode
    return body(AnyLayout<true>{layout});
  } else {
    if constexpr (kReads & kQuantizable) {
      if (layout.has_quantized() && EightBit::matches(layout)) return body(EightBit{layout});
      if (layout.has_quantized()) return body(AnyLayout<true>{layout});
    }
    if (Float32::matches(layout)) return body(Float32{layout});
    if (Float64::matches(layout)) return body(Float64{layout});
    if (BFloat16::matches(layout)) return body(BFloat16{layout});
    if (Float16::matches(layout)) return body(Float16{layout});
    if (Compact::matches(layout)) return body(Compact{layout});
    return body(AnyLayout<false>{layout});
  }
}

// A pack of one element, for the end of a span that does not fill a wider pack.
template <class T>
struct ScalarPack {
  using Real = T;
  using Word = uint32_t;
  static constexpr int kLanes = 1, kGroups = 1;

  T real;
  uint16_t bits;

  LK_INLINE void read(const T* from, int count) {
    if (count) copy_number(&real, from);
  }
  LK_INLINE void read(const uint16_t* from, int count) {
    if (count) copy_number(&bits, from);
  }
  LK_INLINE void read(const uint8_t* from, int count) {
    if (count) bits = *from;
  }
  LK_INLINE void write(T* to, int count) const {
    if (count) copy_number(to, &real);
  }
  LK_INLINE void write(uint16_t* to, int count) const {
    if (count) copy_number(to, &bits);
  }
  LK_INLINE void write(uint8_t* to, int count) const {
    if (count) *to = bits;
  }
  LK_INLINE Real wide(int) const { return real; }
  LK_INLINE Word half(int) const { return Word{bits} << 16; }
  LK_INLINE Word byte(int) const { return bits; }
  LK_INLINE void set_wide(int, Real value) { real = value; }
  LK_INLINE void set_half(int, Word word) { bits = word >> 16; }
  LK_INLINE void set_byte(int, Word code) { bits = code; }
  LK_INLINE static Word offset(int) { return 0; }
};

// Applies the rule to one pack of elements. For a reduction, calls `add(lane, term)` for each lane.
template <class Pack, class Rule, class L, class Add>
LK_INLINE void visit(const PreparedSpan<Rule>& span, L layout, Cursor cursor, Add add) {
  constexpr int kLanes = Pack::kLanes;

  // Issue every load before decoding any, so that their latencies overlap.
  RawPack<Pack> stored[kNumValues] = {};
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
    if constexpr (kIsReduction<Rule>) {
      add(i, span.rule(elements[i]));
    } else {
      span.rule(elements[i]);
    }
  }
  if (L::kNarrow && layout.stochastic()) {
    LK_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      results.noise[i] =
          span.noise.at(cursor.slot + i * Pack::kGroups / kLanes * kGroupSize, Pack::offset(i));
    }
  }

  for_each_codec<Rule::kWrites>(layout, [&](int s, auto codec) LK_LAMBDA {
    LK_UNROLL
    for (int i = 0; i < kLanes; ++i) results.values[i] = elements[i][s];
    codec.store(cursor, results);
  });
}

}  // namespace lk
