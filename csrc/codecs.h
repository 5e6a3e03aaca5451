// One codec for each way to store a stream. A codec holds one pack (see visit.h) of its stream:
// - `load` fetches the pack's raw bits;
// - `decode` turns one step's worth of them into numbers;
// - `encode` rounds new numbers for that step, given a fraction of noise for each;
// - `store` writes the pack back.
#pragma once

#include "quantization.h"

namespace lk {

// The position of a pack in a span.
struct Cursor {
  void* const* data;
  int64_t slot, index;  // of the first element; they differ only where rows are padded
  int count;            // the number of valid elements; the rest of the pack reads as zero
  int64_t group;        // the index of the first scale

  LK_INLINE void advance(int slots) {
    slot += slots, index += slots, count -= slots, group += slots / kGroupSize;
  }
  template <class Number>
  LK_INLINE Number* at(int stream) const {
    return static_cast<Number*>(data[stream]) + index;
  }
  LK_INLINE uint8_t* scales(int stream) const {
    return static_cast<uint8_t*>(data[scale_stream(stream)]) + group;
  }
};

template <class Pack>
using Reals = Values<typename Pack::Real, Pack::kWays>;
template <class Pack>
using Noise = Values<typename Pack::Word, Pack::kWays>;

// float32 or float64: the type of the arithmetic, so nothing is converted.
template <class Pack>
struct FullPrecisionCodec {
  using T = LaneOf<typename Pack::Real>;
  Pack& pack;
  int stream;

  LK_INLINE void load(Cursor cursor) { pack.read(cursor.at<T>(stream), cursor.count); }
  LK_INLINE Reals<Pack> decode(int step) const { return pack.reals(step); }
  LK_INLINE void encode(int step, Reals<Pack> x, Noise<Pack>) { pack.set_reals(step, x); }
  LK_INLINE void store(Cursor cursor) { pack.write(cursor.at<T>(stream), cursor.count); }
};

// bfloat16 or float16, rounded to nearest or stochastically.
template <class Pack>
struct HalfPrecisionCodec {
  using Real = typename Pack::Real;
  using Word = typename Pack::Word;
  Pack& pack;
  int stream;
  Format format;
  bool stochastic;

  LK_INLINE void load(Cursor cursor) { pack.read(cursor.at<uint16_t>(stream), cursor.count); }
  LK_INLINE Pair<Real> decode(int step) const {
    return from_halves<Real>(format, pack.halves(step));
  }
  LK_INLINE void encode(int step, Pair<Real> x, Pair<Word> noise) {
    const auto rounded = [&](int i) LK_LAMBDA {
      const Word word = to_word<Word>(format, x[i]);
      return stochastic ? word + (noise[i] >> 16) : round_to_even(word);
    };
    pack.set_halves(step, join(rounded(0), rounded(1)));
  }
  LK_INLINE void store(Cursor cursor) { pack.write(cursor.at<uint16_t>(stream), cursor.count); }
};

// A 16-bit weight whose next 16 mantissa bits are in the correction stream.
template <class Pack>
struct CorrectedCodec {
  using Real = typename Pack::Real;
  using Word = typename Pack::Word;
  Pack &weights, &corrections;
  Format format;

  LK_INLINE void load(Cursor cursor) {
    weights.read(cursor.at<uint16_t>(kWeight), cursor.count);
    corrections.read(cursor.at<uint16_t>(kCorrection), cursor.count);
  }
  LK_INLINE Pair<Real> decode(int step) const {
    const Pair<Word> high = split(weights.halves(step)), low = split(corrections.halves(step));
    return {from_word<Real>(format, add_correction(high[0], low[0])),
            from_word<Real>(format, add_correction(high[1], low[1]))};
  }
  LK_INLINE void encode(int step, Pair<Real> x, Pair<Word>) {
    const Word even = to_word<Word>(format, x[0]), odd = to_word<Word>(format, x[1]);
    weights.set_halves(step, join(round_for_correction(even), round_for_correction(odd)));
    corrections.set_halves(step, join(even << 16, odd << 16));
  }
  LK_INLINE void store(Cursor cursor) {
    weights.write(cursor.at<uint16_t>(kWeight), cursor.count);
    corrections.write(cursor.at<uint16_t>(kCorrection), cursor.count);
  }
};

// What a quantized stream keeps for the length of a pack.
template <class Pack, template <class, class> class CodeTemplate>
struct QuantizedPack {
  using Code = CodeTemplate<typename Pack::Real, typename Pack::Word>;
  typename Pack::Word scales = {};
  typename Code::Prepared prepared[Pack::kSteps];
};

// An 8-bit code for each element, and a power-of-two scale for each group, stored as its exponent.
template <class Pack, class Quantized>
struct QuantizedCodec {
  using Real = typename Pack::Real;
  using Word = typename Pack::Word;
  using Code = typename Quantized::Code;
  Pack& pack;
  Quantized& quantized;
  int stream;
  bool stochastic;

  LK_INLINE void load(Cursor cursor) {
    pack.read(cursor.at<uint8_t>(stream), cursor.count);
    quantized.scales = Pack::read_exponents(cursor.scales(stream), cursor.count) * Code::kScaleUnit;
  }
  LK_INLINE Pair<Real> decode(int step) const {
    return Code::decode(pack.bytes(step), Pack::for_step(quantized.scales, step));
  }
  LK_INLINE void encode(int step, Pair<Real> x, Pair<Word> noise) {
    const auto rounding = [&](int i) LK_LAMBDA {
      return (stochastic ? noise[i] : Word{} + kSignBit) >> (32 - kRoundingBits);
    };
    quantized.prepared[step] = Code::prepare(x, {rounding(0), rounding(1)});
  }
  LK_INLINE void store(Cursor cursor) {
    const Word largest = Pack::largest_in_groups(
        [&](int step) LK_LAMBDA { return quantized.prepared[step].magnitudes; });
    const Word exponents = exponent_for(largest, Code::kOctaves);
    const Word scales = exponents * Code::kScaleUnit;
    Pack::for_each_step(cursor.count, [&](int step) LK_LAMBDA {
      pack.set_bytes(step, Code::encode(quantized.prepared[step], Pack::for_step(scales, step)));
    });
    pack.write(cursor.at<uint8_t>(stream), cursor.count);
    Pack::write_exponents(cursor.scales(stream), cursor.count, exponents);
  }
};

// One pack of every stream.
template <class Pack>
struct Packs {
  Pack streams[kCorrection + 1];
  QuantizedPack<Pack, MomentumCode> momentum;
  QuantizedPack<Pack, VarianceCode> variance;
  QuantizedPack<Pack, ImportanceCode> importance;

  // Calls `body(stream, codec)` for each stream of the set that the layout has.
  template <unsigned kSet, int s = 0, class L, class Body>
  LK_INLINE void for_each_codec(L layout, Body body) {
    if constexpr (kSet >> s & 1) {
      constexpr bool kMayQuantize = L::kHasQuantized && (kQuantizable >> s & 1);
      const Format format = layout.format(s);
      if (!layout.has(s)) {
        // An absent stream reads as zero, and is not written.
      } else if (bytes_of(format) > 2) {
        body(s, FullPrecisionCodec<Pack>{streams[s], s});
      } else if (kMayQuantize && format == kQuantized8) {
        if constexpr (kMayQuantize) body(s, quantized_codec<s>(layout.stochastic()));
      } else if constexpr (L::kNarrow) {
        if (s == kWeight && (kSet >> kCorrection & 1) && layout.has(kCorrection)) {
          body(s, CorrectedCodec<Pack>{streams[s], streams[kCorrection], format});
        } else {
          body(s, HalfPrecisionCodec<Pack>{streams[s], s, format, layout.stochastic()});
        }
      }
    }
    if constexpr (s + 1 < kNumValues) for_each_codec<kSet, s + 1>(layout, body);
  }

 private:
  template <int s>
  LK_INLINE auto quantized_codec(bool stochastic) {
    const auto codec = [&](auto& quantized) LK_LAMBDA {
      using Quantized = std::remove_reference_t<decltype(quantized)>;
      return QuantizedCodec<Pack, Quantized>{streams[s], quantized, s, stochastic};
    };
    if constexpr (s == kMomentum) return codec(momentum);
    if constexpr (s == kVariance) return codec(variance);
    if constexpr (s == kImportance) return codec(importance);
  }
};

}  // namespace lk
