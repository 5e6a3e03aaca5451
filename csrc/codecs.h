// One codec for each way to store a stream. `load` brings a pack's raw bits into registers,
// `decode` turns one lane of them into a number, and `store` rounds a pack of numbers and writes it
// back.
#pragma once

#include "storage.h"

namespace lk {

// The position of a pack in a span.
struct Cursor {
  void* const* data;
  int64_t slot, index;  // of the first element; they differ only where rows are padded
  int count;            // the number of valid elements; the rest of the pack reads as zero

  template <class Number, class Pack>
  LK_INLINE void read(int stream, Pack& pack) const {
    pack.read(static_cast<const Number*>(data[stream]) + index, count);
  }
  template <class Number, class Pack>
  LK_INLINE void write(int stream, const Pack& pack) const {
    pack.write(static_cast<Number*>(data[stream]) + index, count);
  }
  LK_INLINE uint8_t* scales(int stream) const {
    return static_cast<uint8_t*>(data[scale_stream(stream)]) +
           static_cast<uint64_t>(slot) / kGroupSize;
  }
};

// A pack as it is stored: the stream's bits, plus the correction or the scales that go with them.
template <class Pack>
struct RawPack {
  Pack payload, correction;
  uint32_t scale_exponents[Pack::kGroups];
};

// A rule's output for one stream, and the noise for rounding it stochastically.
template <class Pack>
struct Results {
  typename Pack::Real values[Pack::kLanes];
  typename Pack::Word noise[Pack::kLanes];
};

// float32 or float64: the type of the arithmetic, so nothing is converted.
template <class T>
struct FullPrecisionCodec {
  int stream;

  template <class Pack>
  LK_INLINE void load(Cursor cursor, RawPack<Pack>& raw) const {
    cursor.read<T>(stream, raw.payload);
  }
  template <class Pack>
  LK_INLINE auto decode(const RawPack<Pack>& raw, int lane) const {
    return raw.payload.wide(lane);
  }
  template <class Pack>
  LK_INLINE void store(Cursor cursor, const Results<Pack>& results) const {
    Pack pack = {};
    LK_UNROLL
    for (int i = 0; i < Pack::kLanes; ++i) pack.set_wide(i, results.values[i]);
    cursor.write<T>(stream, pack);
  }
};

// bfloat16 or float16, rounded to nearest or stochastically.
struct HalfPrecisionCodec {
  int stream;
  Format format;
  bool stochastic;

  template <class Pack>
  LK_INLINE void load(Cursor cursor, RawPack<Pack>& raw) const {
    cursor.read<uint16_t>(stream, raw.payload);
  }
  template <class Pack>
  LK_INLINE auto decode(const RawPack<Pack>& raw, int lane) const {
    return from_word<typename Pack::Real>(format, raw.payload.half(lane));
  }
  template <class Pack>
  LK_INLINE void store(Cursor cursor, const Results<Pack>& results) const {
    Pack pack = {};
    LK_UNROLL
    for (int i = 0; i < Pack::kLanes; ++i) {
      const auto word = to_word<typename Pack::Word>(format, results.values[i]);
      pack.set_half(i,
                    stochastic ? word + dither(results.noise[i], stream, 16) : round_to_even(word));
    }
    cursor.write<uint16_t>(stream, pack);
  }
};

// A 16-bit weight whose next 16 mantissa bits are in the correction stream.
struct CorrectedCodec {
  Format format;

  template <class Pack>
  LK_INLINE void load(Cursor cursor, RawPack<Pack>& raw) const {
    cursor.read<uint16_t>(kWeight, raw.payload);
    cursor.read<uint16_t>(kCorrection, raw.correction);
  }
  template <class Pack>
  LK_INLINE auto decode(const RawPack<Pack>& raw, int lane) const {
    const auto word = add_correction(raw.payload.half(lane), raw.correction.half(lane));
    return from_word<typename Pack::Real>(format, word);
  }
  template <class Pack>
  LK_INLINE void store(Cursor cursor, const Results<Pack>& results) const {
    Pack weights = {}, corrections = {};
    LK_UNROLL
    for (int i = 0; i < Pack::kLanes; ++i) {
      const auto word = to_word<typename Pack::Word>(format, results.values[i]);
      weights.set_half(i, round_for_correction(word));
      corrections.set_half(i, word << 16);
    }
    cursor.write<uint16_t>(kWeight, weights);
    cursor.write<uint16_t>(kCorrection, corrections);
  }
};

// An 8-bit code for each element, and a power-of-two scale for each group, stored as its exponent.
template <int kStream>
struct QuantizedCodec {
  using Code = CodeFor<kStream>;
  bool stochastic;

  template <class Pack>
  LK_INLINE void load(Cursor cursor, RawPack<Pack>& raw) const {
    cursor.read<uint8_t>(kStream, raw.payload);
    if (!cursor.count) return;
    LK_UNROLL
    for (int g = 0; g < Pack::kGroups; ++g) raw.scale_exponents[g] = cursor.scales(kStream)[g];
  }
  template <class Pack>
  LK_INLINE auto decode(const RawPack<Pack>& raw, int lane) const {
    const auto scale =
        typename Pack::Word{} + (raw.scale_exponents[lane * Pack::kGroups / Pack::kLanes] << 23);
    return Code::template decode<typename Pack::Real>(raw.payload.byte(lane), scale);
  }
  template <class Pack>
  LK_INLINE void store(Cursor cursor, const Results<Pack>& results) const {
    using Word = typename Pack::Word;
    Word magnitudes[Pack::kLanes];
    LK_UNROLL
    for (int i = 0; i < Pack::kLanes; ++i) magnitudes[i] = magnitude_bits<Word>(results.values[i]);
    const Word group_scales = scale_for(Pack::largest_in_groups(magnitudes), Code::kOctaves);

    Pack pack = {};
    LK_UNROLL
    for (int i = 0; i < Pack::kLanes; ++i) {
      const Word rounding = stochastic ? dither(results.noise[i], kStream, kRoundingBits)
                                       : Word{} + (1u << (kRoundingBits - 1));
      pack.set_byte(i, Code::encode(results.values[i], Pack::of_group(group_scales, i), rounding));
    }
    cursor.write<uint8_t>(kStream, pack);
    if (cursor.count) Pack::write_scales(cursor.scales(kStream), group_scales >> 23);
  }
};

// Calls `body(stream, codec)` for each stream of the set that the layout has.
template <unsigned kSet, int s = 0, class L, class Body>
LK_INLINE void for_each_codec(L layout, Body body) {
  if constexpr (kSet >> s & 1) {
    const Format format = layout.format(s);
    if (!layout.has(s)) {
      // An absent stream reads as zero, and is not written.
    } else if (bytes_of(format) > 2) {
      body(s, FullPrecisionCodec<typename L::T>{s});
    } else if (L::kHasQuantized && (kQuantizable >> s & 1) && format == kQuantized8) {
      if constexpr (L::kHasQuantized && (kQuantizable >> s & 1))
        body(s, QuantizedCodec<s>{layout.stochastic()});
    } else if constexpr (L::kNarrow) {
      if (s == kWeight && (kSet >> kCorrection & 1) && layout.has(kCorrection)) {
        body(s, CorrectedCodec{format});
      } else {
        body(s, HalfPrecisionCodec{s, format, layout.stochastic()});
      }
    }
  }
  if constexpr (s + 1 < kNumValues) for_each_codec<kSet, s + 1>(layout, body);
}

}  // namespace lk
