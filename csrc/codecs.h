// One codec for each way to store a stream. `load` and `store` move a pack of elements between
// memory and registers, and `decode` and `encode` turn one lane of it into a number and back.
#pragma once

#include "storage.h"

namespace lk {

// Where a pack lies in each stream.
struct Cursor {
  void* const* data;
  int64_t at;

  template <class Number>
  LK_INLINE Number* in(int stream) const {
    return static_cast<Number*>(data[stream]) + at;
  }
};

// A pack as it is stored: the stream's own bits, and those of a stream that goes with it.
template <class Pack>
struct Stored {
  Pack own, companion;
};

// float32 or float64, which is the type of the arithmetic.
template <class T>
struct Wide {
  int stream;

  template <class Pack>
  LK_INLINE void load(Cursor cursor, Stored<Pack>& bits) const {
    bits.own.read(cursor.in<const T>(stream));
  }
  template <class Pack>
  LK_INLINE auto decode(const Stored<Pack>& bits, int lane) const {
    return bits.own.wide(lane);
  }
  template <class Pack, class Real, class Word>
  LK_INLINE void encode(Stored<Pack>& bits, int lane, Real x, Word) const {
    bits.own.set_wide(lane, x);
  }
  template <class Pack>
  LK_INLINE void store(Cursor cursor, const Stored<Pack>& bits) const {
    bits.own.write(cursor.in<T>(stream));
  }
};

// bfloat16 or float16, rounded to nearest or at random.
struct Half {
  int stream;
  Format format;
  bool stochastic;

  template <class Pack>
  LK_INLINE void load(Cursor cursor, Stored<Pack>& bits) const {
    bits.own.read(cursor.in<const uint16_t>(stream));
  }
  template <class Pack>
  LK_INLINE auto decode(const Stored<Pack>& bits, int lane) const {
    return from_word<typename Pack::Real>(format, bits.own.narrow(lane) << 16);
  }
  template <class Pack, class Real, class Word>
  LK_INLINE void encode(Stored<Pack>& bits, int lane, Real x, Word noise) const {
    const Word word = to_word<Word>(format, x);
    bits.own.set_narrow(lane,
                        stochastic ? round_at_random(word, noise, stream) : round_to_even(word));
  }
  template <class Pack>
  LK_INLINE void store(Cursor cursor, const Stored<Pack>& bits) const {
    bits.own.write(cursor.in<uint16_t>(stream));
  }
};

// A 16-bit weight whose next 16 bits are in the correction's stream.
struct Corrected {
  Format format;

  template <class Pack>
  LK_INLINE void load(Cursor cursor, Stored<Pack>& bits) const {
    bits.own.read(cursor.in<const uint16_t>(kWeight));
    bits.companion.read(cursor.in<const uint16_t>(kCorrection));
  }
  template <class Pack>
  LK_INLINE auto decode(const Stored<Pack>& bits, int lane) const {
    const auto word = add_correction(bits.own.narrow(lane) << 16, bits.companion.narrow(lane));
    return from_word<typename Pack::Real>(format, word);
  }
  template <class Pack, class Real, class Word>
  LK_INLINE void encode(Stored<Pack>& bits, int lane, Real x, Word) const {
    const Word word = to_word<Word>(format, x);
    bits.own.set_narrow(lane, round_for_correction(word));
    bits.companion.set_narrow(lane, word);
  }
  template <class Pack>
  LK_INLINE void store(Cursor cursor, const Stored<Pack>& bits) const {
    bits.own.write(cursor.in<uint16_t>(kWeight));
    bits.companion.write(cursor.in<uint16_t>(kCorrection));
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
    } else if constexpr (L::kNarrowest == 2) {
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
