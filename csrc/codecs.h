// One codec for each way to store a stream. `load` brings a pack of elements into registers,
// `decode` turns one lane of it into a number, and `store` takes a pack of numbers back to memory.
#pragma once

#include "storage.h"

namespace lk {

// Where a pack lies in each stream.
struct Cursor {
  void* const* data;
  int64_t slot, at;  // of its first element
  int count;         // how many elements it has; the rest of the pack reads as zero

  template <class Number, class Pack>
  LK_INLINE void read(int stream, Pack& pack) const {
    pack.read(static_cast<const Number*>(data[stream]) + at, count);
  }
  template <class Number, class Pack>
  LK_INLINE void write(int stream, const Pack& pack) const {
    pack.write(static_cast<Number*>(data[stream]) + at, count);
  }
  LK_INLINE uint8_t* scales(int stream) const {
    return static_cast<uint8_t*>(data[scales_of(stream)]) + static_cast<uint64_t>(slot) / kGroup;
  }
};

// A pack as it is stored: the stream's own bits, and those of the streams that go with it.
template <class Pack>
struct Stored {
  Pack own, correction;
  uint32_t scales[Pack::kGroups];
};

// A pack as a rule has left it, with the noise to round it by.
template <class Pack>
struct Results {
  typename Pack::Real values[Pack::kLanes];
  typename Pack::Word noise[Pack::kLanes];
};

// float32 or float64, which is the type of the arithmetic.
template <class T>
struct Wide {
  int stream;

  template <class Pack>
  LK_INLINE void load(Cursor cursor, Stored<Pack>& bits) const {
    cursor.read<T>(stream, bits.own);
  }
  template <class Pack>
  LK_INLINE auto decode(const Stored<Pack>& bits, int lane) const {
    return bits.own.wide(lane);
  }
  template <class Pack>
  LK_INLINE void store(Cursor cursor, const Results<Pack>& results) const {
    Pack pack = {};
    LK_UNROLL
    for (int i = 0; i < Pack::kLanes; ++i) pack.set_wide(i, results.values[i]);
    cursor.write<T>(stream, pack);
  }
};

// bfloat16 or float16, rounded to nearest or at random.
struct Half {
  int stream;
  Format format;
  bool stochastic;

  template <class Pack>
  LK_INLINE void load(Cursor cursor, Stored<Pack>& bits) const {
    cursor.read<uint16_t>(stream, bits.own);
  }
  template <class Pack>
  LK_INLINE auto decode(const Stored<Pack>& bits, int lane) const {
    return from_word<typename Pack::Real>(format, bits.own.half(lane));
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

// A 16-bit weight whose next 16 bits are in the correction's stream.
struct Corrected {
  Format format;

  template <class Pack>
  LK_INLINE void load(Cursor cursor, Stored<Pack>& bits) const {
    cursor.read<uint16_t>(kWeight, bits.own);
    cursor.read<uint16_t>(kCorrection, bits.correction);
  }
  template <class Pack>
  LK_INLINE auto decode(const Stored<Pack>& bits, int lane) const {
    const auto word = add_correction(bits.own.half(lane), bits.correction.half(lane));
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

// A byte for each element, and a scale for each group: the exponent of its floor.
template <int kStream>
struct Coded {
  using Code = CodeFor<kStream>;
  bool stochastic;

  template <class Pack>
  LK_INLINE void load(Cursor cursor, Stored<Pack>& bits) const {
    cursor.read<uint8_t>(kStream, bits.own);
    if (!cursor.count) return;
    LK_UNROLL
    for (int g = 0; g < Pack::kGroups; ++g) bits.scales[g] = cursor.scales(kStream)[g];
  }
  template <class Pack>
  LK_INLINE auto decode(const Stored<Pack>& bits, int lane) const {
    const auto floor =
        typename Pack::Word{} + (bits.scales[lane * Pack::kGroups / Pack::kLanes] << 23);
    return Code::template decode<typename Pack::Real>(bits.own.byte(lane), floor);
  }
  template <class Pack>
  LK_INLINE void store(Cursor cursor, const Results<Pack>& results) const {
    using Word = typename Pack::Word;
    Word sizes[Pack::kLanes];
    LK_UNROLL
    for (int i = 0; i < Pack::kLanes; ++i) sizes[i] = size_of<Word>(results.values[i]);
    const Word floors = floor_under(Pack::largest_in_groups(sizes), Code::kOctaves);

    Pack pack = {};
    LK_UNROLL
    for (int i = 0; i < Pack::kLanes; ++i) {
      const Word nudge = stochastic ? dither(results.noise[i], kStream, kNudgeBits)
                                    : Word{} + (1u << (kNudgeBits - 1));
      pack.set_byte(i, Code::encode(results.values[i], Pack::of_group(floors, i), nudge));
    }
    cursor.write<uint8_t>(kStream, pack);
    if (cursor.count) Pack::write_scales(cursor.scales(kStream), floors >> 23);
  }
};

// Calls `body(stream, codec)` for each stream of the set that the layout has.
template <unsigned kSet, int s = 0, class L, class Body>
LK_INLINE void for_each_codec(L layout, Body body) {
  if constexpr (kSet >> s & 1) {
    const Format format = layout.format(s);
    if (!layout.has(s)) {
      // It reads as zero.
    } else if (bytes_of(format) > 2) {
      body(s, Wide<typename L::T>{s});
    } else if (L::kCoded && (kCodable >> s & 1) && format == kCode) {
      if constexpr (L::kCoded && (kCodable >> s & 1)) body(s, Coded<s>{layout.stochastic()});
    } else if constexpr (L::kNarrow) {
      if (s == kWeight && (kSet >> kCorrection & 1) && layout.has(kCorrection)) {
        body(s, Corrected{format});
      } else {
        body(s, Half{s, format, layout.stochastic()});
      }
    }
  }
  if constexpr (s + 1 < kValues) for_each_codec<kSet, s + 1>(layout, body);
}

}  // namespace lk
