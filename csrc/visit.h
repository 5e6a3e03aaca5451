// Load, apply a rule, store: the body of every loop, on the CPU and in CUDA.
//
// A walker brings a Pack, which moves consecutive elements of one stream between memory and
// registers as kLanes values of type Real. A CPU pack is one lane of a vector type; a CUDA pack is
// several scalar lanes. `Single`, below, is the pack for tails.
#pragma once

#include "codecs.h"
#include "rules.h"

namespace lk {

// A span with its rule's coefficients worked out.
template <class Rule>
struct Prepared {
  void* data[kStreams];
  int64_t size;
  int64_t first_chunk;
  uint32_t noise_key;
  Rule rule;

  LK_INLINE Prepared(const Span& span, const Call& call)
      : size(span.size),
        first_chunk(span.first_chunk),
        noise_key(mix(mix(static_cast<uint32_t>(bit_cast<uint64_t>(span.steps() + 0x1p52))) +
                      span.seed)),  // adding 2^52 leaves the count in the mantissa's low bits
        rule(span.settings_as<typename Rule::Settings>(), span, call) {
    for (int s = 0; s < kStreams; ++s) data[s] = span.data[s];
  }
};

// A layout whose formats are known when compiling. Which streams exist is still a run-time matter.
template <Format kWeights, Format kState>
struct FixedLayout : Layout {
  using T = std::conditional_t<kWeights == kFloat64, double, float>;
  static constexpr int kNarrowest = bytes_of(kWeights);

  LK_INLINE static constexpr Format format(int stream) {
    return stream == kCorrection ? kInt16 : stream <= kGrad ? kWeights : kState;
  }

  // The layout that the optimizers make for these formats, given the streams of a rule.
  static constexpr uint64_t usual(unsigned streams) {
    constexpr bool compact = bytes_of(kState) == 2;
    Layout layout{compact ? kStochastic : 0};
    for (int s = 0; s < (kNarrowest == 2 && !compact ? kStreams : kValues); ++s) {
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

struct AnyLayout : Layout {
  using T = float;
  static constexpr int kNarrowest = 2;
};

// Calls `body` with the most specific type for `layout`. float64 never mixes with other formats.
template <class Body>
auto with_layout(Layout layout, Body body) {
  using Float32 = FixedLayout<kFloat32, kFloat32>;
  using Float64 = FixedLayout<kFloat64, kFloat64>;
  using BFloat16 = FixedLayout<kBFloat16, kFloat32>;
  using Float16 = FixedLayout<kFloat16, kFloat32>;
  using Compact = FixedLayout<kBFloat16, kBFloat16>;
  if (Float32::describes(layout)) return body(Float32{layout});
  if (Float64::describes(layout)) return body(Float64{layout});
  if (BFloat16::describes(layout)) return body(BFloat16{layout});
  if (Float16::describes(layout)) return body(Float16{layout});
  if (Compact::describes(layout)) return body(Compact{layout});
  return body(AnyLayout{layout});
}

template <class T>
struct Single {
  using Real = T;
  using Word = uint32_t;
  static constexpr int kLanes = 1;

  T real;
  uint16_t half;

  LK_INLINE void read(const T* from) { copy_number(&real, from); }
  LK_INLINE void read(const uint16_t* from) { copy_number(&half, from); }
  LK_INLINE void write(T* to) const { copy_number(to, &real); }
  LK_INLINE void write(uint16_t* to) const { copy_number(to, &half); }
  LK_INLINE Real wide(int) const { return real; }
  LK_INLINE Word narrow(int) const { return half; }
  LK_INLINE void set_wide(int, Real value) { real = value; }
  LK_INLINE void set_narrow(int, Word value) { half = value; }
  LK_INLINE static Word offset(int) { return 0; }
};

// Updates the pack of elements that starts at `at`, and hands each lane's result, if any, to `sum`.
template <class Pack, class Rule, class L, class Sum>
LK_INLINE void visit(const Prepared<Rule>& span, L layout, int64_t at, Sum& sum) {
  constexpr int kLanes = Pack::kLanes;
  const Cursor cursor{span.data, at};

  // Every load is issued before the first is used.
  Stored<Pack> stored[kValues] = {};
  for_each_codec<Rule::kReads>(layout,
                               [&](int s, auto codec) LK_LAMBDA { codec.load(cursor, stored[s]); });

  Element<typename Pack::Real> elements[kLanes] = {};
  for_each_codec<Rule::kReads>(layout, [&](int s, auto codec) LK_LAMBDA {
    LK_UNROLL
    for (int i = 0; i < kLanes; ++i) elements[i][s] = codec.decode(stored[s], i);
  });

  typename Pack::Word noise[kLanes] = {};
  LK_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    elements[i].penalized = layout.has(kImportance);
    if constexpr (kSums<Rule>) {
      sum += span.rule(elements[i]);
    } else {
      span.rule(elements[i]);
    }
  }
  if (L::kNarrowest == 2 && layout.stochastic()) {
    LK_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      noise[i] = mix(Pack::offset(i) + (static_cast<uint32_t>(at) + span.noise_key));
    }
  }

  for_each_codec<Rule::kWrites>(layout, [&](int s, auto codec) LK_LAMBDA {
    Stored<Pack> result = {};
    LK_UNROLL
    for (int i = 0; i < kLanes; ++i) codec.encode(result, i, elements[i][s], noise[i]);
    codec.store(cursor, result);
  });
}

}  // namespace lk
