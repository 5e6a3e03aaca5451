// Layouts as types, so that each common mix of formats gets a loop that tests no format.
//
// A layout type has the members of Layout, and:
// - T, the type of the arithmetic;
// - kNarrow, kHasQuantized and kMayBeCompact: whether a stream may have 16 bits or fewer, whether
//   one may have 8, and whether `compact()` may hold.
#pragma once

#include "rules.h"

namespace lk {

// A layout whose formats are known at compile time. Which streams exist is still a run-time matter.
template <Format kWeights, Format kState>
struct FixedLayout : Layout {
  using T = std::conditional_t<kWeights == kFloat64, double, float>;
  static constexpr bool kFixed = true, kMayBeCompact = bytes_of(kState) <= 2,
                        kNarrow = bytes_of(kWeights) == 2 || kMayBeCompact,
                        kHasQuantized = kState == kQuantized8;

  LK_INLINE static constexpr Format format(int stream) {
    if (stream == kCorrection) return kInt16;
    return stream <= kGrad || (stream == kAnchor && kMayBeCompact) ? kWeights : kState;
  }

  // The Layout::bits that our optimizers produce for these formats and this set of streams.
  static constexpr uint64_t default_bits(unsigned streams) {
    Layout layout{kMayBeCompact ? kStochastic : 0};
    for (int s = 0; s < kNumValues + (kNarrow && !kMayBeCompact); ++s) {
      if (streams >> s & 1) layout.set(s, format(s));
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

// A FixedLayout whose set of streams and rounding are known at compile time too.
template <class Fixed, uint64_t kBits>
struct KnownLayout : Fixed {
  LK_INLINE static constexpr bool has(int stream) { return Layout{kBits}.has(stream); }
  LK_INLINE static constexpr bool stochastic() { return Layout{kBits}.stochastic(); }
  LK_INLINE static constexpr bool compact() { return Layout{kBits}.compact(); }
};

// The fallback for any other mix of formats, which are then tested at run time.
template <bool kWithQuantized>
struct AnyLayout : Layout {
  using T = float;
  static constexpr bool kFixed = false, kMayBeCompact = true, kNarrow = true,
                        kHasQuantized = kWithQuantized;
};

// Calls `body` with the first of the types that matches `layout`, or else with the last.
template <class First, class... Others, class Body>
auto with_first_match(Layout layout, Body body) {
  if constexpr (sizeof...(Others) > 0) {
    if (!First::matches(layout)) return with_first_match<Others...>(layout, body);
  }
  return body(First{layout});
}

// Like `with_first_match`, but goes on to the types for compact state of the format kState. Beside
// float16 or float32 weights, only a step has such a type, because each one slows the build.
template <class Rule, Format kState, class... First, class Body>
auto with_match_or_compact(Layout layout, Body body) {
  using Fallback = AnyLayout<kState == kQuantized8>;
  if constexpr (kIsStep<Rule>) {
    return with_first_match<First..., FixedLayout<kBFloat16, kState>, FixedLayout<kFloat16, kState>,
                            FixedLayout<kFloat32, kState>, Fallback>(layout, body);
  } else {
    return with_first_match<First..., FixedLayout<kBFloat16, kState>, Fallback>(layout, body);
  }
}

// Calls `body` with the most specific type for `layout`. float64 never mixes with other formats.
template <template <class> class Rule, class Body>
auto with_layout(Layout layout, Body body) {
  constexpr unsigned kReads = Rule<float>::kReads;
  if constexpr ((kReads & kQuantizable) && !(kReads >> kWeight & 1)) {  // Encode and Decode
    return body(AnyLayout<true>{layout});
  } else {
    if constexpr (kReads & kQuantizable) {
      if (layout.has_quantized())
        return with_match_or_compact<Rule<float>, kQuantized8>(layout, body);
    }
    return with_match_or_compact<Rule<float>, kBFloat16, FixedLayout<kFloat32, kFloat32>,
                                 FixedLayout<kFloat64, kFloat64>, FixedLayout<kBFloat16, kFloat32>,
                                 FixedLayout<kFloat16, kFloat32>>(layout, body);
  }
}

// Calls `body` with `layout`, as a KnownLayout for the steps that our optimizers take most.
template <class Rule, class L, class Body>
auto with_known_streams(L layout, Body body) {
  if constexpr (L::kFixed && kIsStep<Rule>) {
    constexpr uint64_t kPenalized = L::default_bits(Rule::kReads);
    constexpr uint64_t kNoPenalty =
        L::default_bits(Rule::kReads & ~stream_set(kImportance, kAnchor));
    constexpr uint64_t kNoMomentum = L::default_bits(stream_set(kWeight, kGrad, kCorrection));
    const uint64_t bits = layout.bits & ~Layout::kMisaligned;
    if (bits == kPenalized) return body(KnownLayout<L, kPenalized>{layout});
    if (bits == kNoPenalty) return body(KnownLayout<L, kNoPenalty>{layout});
    if constexpr (!L::kMayBeCompact && !(Rule::kReads >> kVariance & 1)) {
      if (bits == kNoMomentum) return body(KnownLayout<L, kNoMomentum>{layout});
    }
  }
  return body(layout);
}

}  // namespace lk
