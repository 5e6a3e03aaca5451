// The plain data that a back end (CPU, CUDA or Triton) receives. Nothing here depends on torch.
//
// Three terms are used throughout csrc:
// - A *stream* is one per-element array of a parameter, such as its weight, gradient or momentum.
//   It has nothing to do with a CUDA stream.
// - A *span* is the work for one parameter: a length, and a pointer for each stream.
// - A *rule* is the elementwise function that a kernel applies to a span; see rules.h.
#pragma once

#include "lanes.h"

namespace lk {

// A rule reads and writes the first kNumValues streams. The remaining streams are storage details
// that only the codecs see: the low bits of 16-bit weights, and the quantization scales.
#define LK_STREAMS                                                                         \
  kWeight, kGrad, kMomentum, kVariance, kImportance, kAnchor, kCorrection, kMomentumScale, \
      kVarianceScale, kImportanceScale
enum Stream { LK_STREAMS, kNumStreams, kNumValues = kCorrection };

// A set of streams, as a bit mask.
template <class... Streams>
constexpr unsigned stream_set(Streams... streams) {
  return (0u | ... | (1u << streams));
}

// The streams that can be quantized to 8-bit codes. Each group of kGroupSize consecutive codes
// shares a one-byte scale, which is stored in the stream `scale_stream(stream)`.
constexpr unsigned kQuantizable = stream_set(kMomentum, kVariance, kImportance);
constexpr int kGroupSize = 16;

LK_INLINE constexpr int scale_stream(int stream) { return stream - kMomentum + kMomentumScale; }
LK_INLINE constexpr int64_t round_up(int64_t n, int64_t unit) {
  return (n + unit - 1) / unit * unit;
}

// How one stream is stored.
enum Format : uint32_t { kAbsent, kFloat32, kFloat64, kBFloat16, kFloat16, kInt16, kQuantized8 };

LK_INLINE constexpr int bytes_of(Format format) {
  return format == kFloat64 ? 8 : format == kFloat32 ? 4 : format == kQuantized8 ? 1 : 2;
}

// How a span is stored: a four-bit Format for each stream except the scales, and two flags.
struct Layout {
  static constexpr uint64_t kStochastic = 1ull << 60;  // use stochastic rounding
  static constexpr uint64_t kMisaligned = 1ull << 61;  // a stream or row is not 16-byte aligned
  static_assert(4 * kNumStreams <= 60);

  uint64_t bits;

  LK_INLINE constexpr Format format(int stream) const { return Format(bits >> 4 * stream & 15); }
  LK_INLINE constexpr bool has(int stream) const { return format(stream) != kAbsent; }
  LK_INLINE constexpr bool stochastic() const { return bits & kStochastic; }
  LK_INLINE constexpr bool aligned() const { return !(bits & kMisaligned); }
  // Whether the momentum is rounded stochastically to 16 bits or fewer; see Element in rules.h.
  LK_INLINE constexpr bool compact() const {
    return stochastic() && has(kMomentum) && bytes_of(format(kMomentum)) <= 2;
  }
  LK_INLINE constexpr bool has_quantized() const {
    return format(kMomentum) == kQuantized8 || format(kVariance) == kQuantized8 ||
           format(kImportance) == kQuantized8;
  }
  LK_INLINE constexpr void set(int stream, Format format) {
    bits = (bits & ~(15ull << 4 * stream)) | uint64_t{format} << 4 * stream;
  }

  // `bits & mask(streams)` keeps the flags and the formats of `streams`, and drops other streams.
  static constexpr uint64_t mask(unsigned streams) {
    uint64_t bits = kStochastic | kMisaligned;
    for (int s = 0; s < kNumStreams; ++s) bits |= (streams >> s & 1ull) * 15 << 4 * s;
    return bits;
  }
};

// An optional scalar in device memory. The kernel reads it when it runs, so it needs no host
// synchronization and can change between replays of a CUDA graph. At most one pointer is set.
struct DeviceScalar {
  const float* as_float;
  const double* as_double;

  LK_INLINE double value_or(double fallback) const {
    return as_float ? *as_float : as_double ? *as_double : fallback;
  }
};

constexpr int kMaxSettings = 7;

// The work for one parameter: `size` elements that pair by position across the streams.
//
// A quantization group never crosses from one row of a tensor (an index of dimension 0) to the
// next, so that the tensor can be sharded between any two rows. Kernels therefore count positions
// in *slots*: the elements, with each row padded to a whole number of groups.
struct Span {
  void* data[kNumStreams];
  int64_t size;
  int64_t row_length;   // 0 unless the span is quantized and its rows need padding
  int64_t first_chunk;  // index of the span's first chunk in its GPU launch; see launches.h
  double* step;         // the step count, which a skipped step leaves unchanged; may be null
  DeviceScalar lr;      // if set, overrides settings[0]
  Layout layout;
  uint32_t seed;                  // gives each span different rounding noise
  double settings[kMaxSettings];  // the rule's Settings

  LK_INLINE double steps() const { return step ? *step : 0.0; }
  LK_INLINE int64_t slots() const { return slot_of(size); }
  LK_INLINE int64_t slot_of(int64_t element) const {
    const int64_t padding = round_up(row_length, kGroupSize) - row_length;
    return row_length ? element + element / row_length * padding : element;
  }

  void copy_settings(const Span& other) {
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

// The scalars that all spans of one call share.
struct CallScalars {
  double fixed_strength;
  DeviceScalar grad_scale = {};       // GradScaler's scale, which gradients are divided by
  DeviceScalar found_inf = {};        // GradScaler's flag: nonzero skips the step
  DeviceScalar device_strength = {};  // if set, overrides fixed_strength

  LK_INLINE double strength() const { return device_strength.value_or(fixed_strength); }
  LK_INLINE bool skipped() const { return found_inf.value_or(0.0) != 0.0; }
};

}  // namespace lk
