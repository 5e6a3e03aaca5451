// Load, apply a rule, store: the body of every loop, on the CPU and in CUDA.
//
// A walker brings a Pack, which moves consecutive elements of one stream between memory and
// registers as kLanes values of type Real. A CPU pack is one lane of a vector type; a CUDA pack is
// several scalar lanes. `Single`, below, is the pack for tails.
#pragma once

#include "rules.h"
#include "storage.h"

namespace lk {

// A span with its rule's coefficients worked out.
template <class Rule>
struct Task {
  void* data[kStreams];
  int64_t size;
  int64_t first_chunk;
  uint32_t noise_key;
  Rule rule;

  LK_INLINE Task(const Span& span, const Call& call)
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
  static constexpr uint32_t usual(unsigned streams) {
    constexpr bool compact = bytes_of(kState) == 2;
    Layout layout{compact ? kStochastic : 0};
    for (int s = 0; s < (kNarrowest == 2 && !compact ? kStreams : kCorrection); ++s) {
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
LK_INLINE void visit(const Task<Rule>& task, L layout, int64_t at, Sum& sum) {
  using T = typename L::T;
  using Real = typename Pack::Real;
  using Word = typename Pack::Word;
  constexpr bool kMayBeNarrow = L::kNarrowest == 2;
  const bool corrected =
      kMayBeNarrow && (Rule::kReads >> kCorrection & 1) && layout.has(kCorrection);

  // Every load is issued before the first is used.
  Pack packs[kStreams] = {};
  LK_UNROLL
  for (int s = 0; s < kStreams; ++s) {
    if (!(Rule::kReads >> s & 1) || !(s == kCorrection ? corrected : layout.has(s))) continue;
    if (bytes_of(layout.format(s)) != 2) {
      packs[s].read(static_cast<const T*>(task.data[s]) + at);
    } else if constexpr (kMayBeNarrow) {
      packs[s].read(static_cast<const uint16_t*>(task.data[s]) + at);
    }
  }

  Element<Real> elements[Pack::kLanes];
  LK_UNROLL
  for (int s = 0; s < kCorrection; ++s) {
    LK_UNROLL
    for (int i = 0; i < Pack::kLanes; ++i) elements[i][s] = packs[s].wide(i);
    if constexpr (kMayBeNarrow) {
      const Format format = layout.format(s);
      if (!(Rule::kReads >> s & 1) || format < kBFloat16) continue;
      LK_UNROLL
      for (int i = 0; i < Pack::kLanes; ++i) {
        Word word = packs[s].narrow(i) << 16;
        if (s == kWeight && corrected) word = add_correction(word, packs[kCorrection].narrow(i));
        elements[i][s] = from_word<Real>(format, word);
      }
    }
  }

  LK_UNROLL
  for (int i = 0; i < Pack::kLanes; ++i) {
    elements[i].penalized = layout.has(kImportance);
    if constexpr (kSums<Rule>) {
      sum += task.rule(elements[i]);
    } else {
      task.rule(elements[i]);
    }
  }

  Word noise[Pack::kLanes] = {};
  if (kMayBeNarrow && layout.stochastic()) {
    LK_UNROLL
    for (int i = 0; i < Pack::kLanes; ++i) {
      noise[i] = mix(Pack::offset(i) + (static_cast<uint32_t>(at) + task.noise_key));
    }
  }

  LK_UNROLL
  for (int s = 0; s < kCorrection; ++s) {
    if (!(Rule::kWrites >> s & 1) || !layout.has(s)) continue;
    Pack out = {}, correction = {};
    if (layout.format(s) < kBFloat16) {
      LK_UNROLL
      for (int i = 0; i < Pack::kLanes; ++i) out.set_wide(i, elements[i][s]);
      out.write(static_cast<T*>(task.data[s]) + at);
    } else if constexpr (kMayBeNarrow) {
      const bool exact = s == kWeight && corrected;
      LK_UNROLL
      for (int i = 0; i < Pack::kLanes; ++i) {
        const Word word = to_word<Word>(layout.format(s), elements[i][s]);
        correction.set_narrow(i, word);
        out.set_narrow(i, exact                 ? round_for_correction(word)
                          : layout.stochastic() ? round_at_random(word, noise[i], s)
                                                : round_to_even(word));
      }
      out.write(static_cast<uint16_t*>(task.data[s]) + at);
      if (exact) correction.write(static_cast<uint16_t*>(task.data[kCorrection]) + at);
    }
  }
}

}  // namespace lk
