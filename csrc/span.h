// The plain data that a walker gets. Nothing here or in a walker knows about torch.
#pragma once

#include "lanes.h"

namespace lk {

// The arrays of a span. A rule sees one value for each element of the streams before kValues. Those
// after them belong to a codec, which needs them to store one of the values.
#define LK_STREAMS                                                                         \
  kWeight, kGrad, kMomentum, kVariance, kImportance, kAnchor, kCorrection, kMomentumScale, \
      kVarianceScale, kImportanceScale
enum Stream { LK_STREAMS, kStreams, kValues = kCorrection };

template <class... Streams>
constexpr unsigned stream_set(Streams... streams) {
  return (0u | ... | (1u << streams));
}

// These streams may hold 8-bit codes. Each group of codes then has a byte in a stream of scales.
constexpr unsigned kCodable = stream_set(kMomentum, kVariance, kImportance);
constexpr int kGroup = 16;

LK_INLINE constexpr int scales_of(int stream) { return stream - kMomentum + kMomentumScale; }
LK_INLINE constexpr int64_t round_up(int64_t n, int64_t unit) {
  return (n + unit - 1) / unit * unit;
}

enum Format : uint32_t { kAbsent, kFloat32, kFloat64, kBFloat16, kFloat16, kInt16, kCode };

LK_INLINE constexpr int bytes_of(Format format) {
  return format == kFloat64 ? 8 : format == kFloat32 ? 4 : format == kCode ? 1 : 2;
}

// How a span is stored: four bits of Format per stream but the scales, and two flags at the top.
struct Layout {
  static constexpr uint64_t kStochastic = 1ull << 60;  // round to 16 or 8 bits at random
  static constexpr uint64_t kMisaligned = 1ull << 61;  // a stream or row is off a 16-byte boundary
  static_assert(4 * kStreams <= 60);

  uint64_t bits;

  LK_INLINE constexpr Format format(int stream) const { return Format(bits >> 4 * stream & 15); }
  LK_INLINE constexpr bool has(int stream) const { return format(stream) != kAbsent; }
  LK_INLINE constexpr bool stochastic() const { return bits & kStochastic; }
  LK_INLINE constexpr bool aligned() const { return !(bits & kMisaligned); }
  LK_INLINE constexpr bool coded() const {
    return format(kMomentum) == kCode || format(kVariance) == kCode || format(kImportance) == kCode;
  }
  LK_INLINE constexpr void add(int stream, Format format) {
    bits |= uint64_t{format} << 4 * stream;
  }

  // The bits that leave a layout with just these streams.
  static constexpr uint64_t mask(unsigned streams) {
    uint64_t bits = kStochastic | kMisaligned;
    for (int s = 0; s < kStreams; ++s) bits |= (streams >> s & 1ull) * 15 << 4 * s;
    return bits;
  }
};

// A number that is read from the device when the kernel runs, so that it needs no host sync and
// stays live in a CUDA graph. At most one pointer is set.
struct LiveScalar {
  const float* as_float;
  const double* as_double;

  LK_INLINE double value_or(double fallback) const {
    return as_float ? *as_float : as_double ? *as_double : fallback;
  }
};

constexpr int kMaxSettings = 7;

// One tensor's worth of work: `size` elements that pair by position across the streams.
//
// No group of codes crosses from one row to the next, so that a tensor can be split between any two
// rows. Walkers therefore count in slots: the elements, with each row padded to whole groups.
struct Span {
  void* data[kStreams];
  int64_t size;
  int64_t row;          // its length, if the last group of each row is short; otherwise 0
  int64_t first_chunk;  // its place in a GPU launch; see launches.h
  double* step;         // counts the steps that were not skipped; may be null
  LiveScalar lr;        // overrides the first of `settings`
  Layout layout;
  uint32_t seed;                  // tells its rounding noise from that of other spans
  double settings[kMaxSettings];  // the rule's Settings

  LK_INLINE double steps() const { return step ? *step : 0.0; }
  LK_INLINE int64_t slots() const { return row ? size / row * round_up(row, kGroup) : size; }

  void take_settings(const Span& other) {
    lr = other.lr;
    memcpy(settings, other.settings, sizeof settings);
  }

  template <class Settings>
  LK_INLINE Settings settings_as() const {
    static_assert(sizeof(Settings) <= sizeof settings);
    Settings result;
    memcpy(&result, settings, sizeof result);
    return result;
  }
};

// What all spans of one call share.
struct Call {
  double fixed_strength;
  LiveScalar grad_scale = {};  // the factor by which the stored gradients are too large
  LiveScalar found_inf = {};
  LiveScalar live_strength = {};  // overrides the fixed one

  LK_INLINE double strength() const { return live_strength.value_or(fixed_strength); }
  LK_INLINE bool skipped() const { return found_inf.value_or(0.0) != 0.0; }
};

}  // namespace lk
