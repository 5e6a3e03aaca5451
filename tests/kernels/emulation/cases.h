// Spans of every layout, size and alignment, for the programs that run the kernels without torch.
// Each stream is an allocation of exactly its size, so AddressSanitizer sees any overrun.
#pragma once

#include <algorithm>
#include <deque>
#include <random>
#include <vector>

#include "cpu/kernel.h"
#include "rules.h"
#include "storage.h"

namespace lk {

struct Shape {
  int64_t size;
  uint64_t formats;        // a hex digit for each stream, the weight last
  int offset;              // elements by which the gradient is off its alignment
  int64_t row_length = 0;  // as in a Span
};

constexpr CallScalars kCall{4.0};

struct Data {
  std::deque<std::vector<char>> streams;
  std::deque<double> steps;
  std::vector<Span> spans;

  Data(const std::vector<Shape>& shapes, unsigned reads, const std::vector<double>& settings) {
    for (const Shape& shape : shapes) {
      Span& span = spans.emplace_back();
      span.size = shape.size;
      span.seed = spans.size();
      span.step = &steps.emplace_back(spans.size() % 5);
      span.layout.bits = shape.formats & Layout::kStochastic;
      std::copy(settings.begin(), settings.end(), span.settings);
      for (int s = 0; s < kNumStreams; ++s) {
        if (Layout{shape.formats}.has(s) && reads >> s & 1) add_stream(span, shape, s);
      }
    }
  }

  // Runs the rule with the CPU kernel, and returns the sum over all spans.
  template <template <class> class Rule>
  double run_on_cpu() {
    double sum = 0;
    for (const Span& span : spans) {
      *span.step += 1;
      sum += cpu::kernel<cpu::Isa::kBaseline, Rule>(span, kCall, 0, span.slots());
    }
    return sum;
  }

 private:
  void add_stream(Span& span, const Shape& shape, int s) {
    const Format format = Layout{shape.formats}.format(s);
    const int bytes = bytes_of(format), skipped = s == kGrad ? shape.offset * bytes : 0;
    char* data = streams.emplace_back(skipped + shape.size * bytes).data() + skipped;
    if (format == kQuantized8) {
      span.row_length = shape.row_length;
      std::generate_n(data, shape.size, std::ref(random_));
      auto& scales = streams.emplace_back(round_up(span.slots(), kGroupSize) / kGroupSize);
      for (char& scale : scales) scale = (s == kMomentum ? 110 : 90) + random_() % 4;
      span.data[scale_stream(s)] = scales.data();
    }
    for (int64_t i = 0; format != kQuantized8 && i < shape.size; ++i) {
      const double wide = random_value(/*may_be_negative=*/s != kVariance && s != kImportance);
      const float single = wide;
      const uint16_t half = to_word<uint32_t>(format, single) >> 16;
      const void* number = bytes == 8 ? &wide : bytes == 4 ? (const void*)&single : &half;
      memcpy(data + i * bytes, number, bytes);
    }
    span.data[s] = data;
    span.layout.set(s, format);
    if (skipped % 16 || span.row_length) span.layout.bits |= Layout::kMisaligned;
  }

  // Under 1 in magnitude. One value in eight is smaller by any factor, down to a subnormal or zero.
  double random_value(bool may_be_negative) {
    const int exponent = random_() % 8 ? 0 : random_() % 150;
    const double value = std::ldexp(random_() % 4096, -12 - exponent);
    return may_be_negative && random_() % 2 ? -value : value;
  }

  std::minstd_rand random_;
};

// Calls `check.operator()<Rule>(name, shapes, settings)` for each of ten cases.
template <class Check>
void for_each_case(Check check) {
  constexpr uint64_t kStochastic = Layout::kStochastic;
  std::vector<Shape> plain, quantized;
  for (uint64_t formats : std::vector<uint64_t>{0x111111, 0x1111, 0x222222, 0x5111133, 0x5111144,
                                                kStochastic | 0x333333, kStochastic | 0x3333,
                                                kStochastic | 0x433344, kStochastic | 0x133311}) {
    for (int64_t size : {0, 1, 7, 8, 9, 0, 1023, 4096, 4097, 17001, 0}) {
      for (int offset : {0, 1}) plain.push_back({size, formats, offset});
    }
  }
  for (uint64_t formats : {0x366633, 0x6633, 0x466644, 0x166611, 0x116644}) {
    formats |= kStochastic;
    for (int64_t size : {0, 16, 272, 8192 + 1040}) quantized.push_back({size, formats, 0});
    quantized.push_back({272, formats, 1});
    for (int64_t row : {1, 17, 1403}) quantized.push_back({3 * row, formats, 0, row});
  }
  std::vector<Shape> all = plain;
  all.insert(all.end(), quantized.begin(), quantized.end());
  for (int i = 0; i < 450; ++i) all.push_back({i % 7, 0x111111, 0});  // three launches of `prepare`
  const std::vector<Shape> many(2500, {3, 0x111111, 0});  // more chunks than a sum has blocks
  const std::vector<double> adam = {0.1, 0.9, 0.99, 1e-8, 0.01, 1, 0};

  check.template operator()<Momentum>("Momentum", all, {0.1, 0.9, 0.1, 0.01, 1, 0});
  check.template operator()<Adam>("Adam", all, adam);
  check.template operator()<PenaltyGrad>("PenaltyGrad", all, {1});
  check.template operator()<PenaltyValue>("PenaltyValue", all, {});
  check.template operator()<Fold>("Fold", all, {0.5, 0, 1});
  check.template operator()<CountInvalid>("CountInvalid", plain, {});
  check.template operator()<Encode>("Encode", quantized, {});
  check.template operator()<Decode>("Decode", quantized, {});
  check.template operator()<SquaredNorm>("SquaredNorm", many, {});
  check.template operator()<Adam>("Empty", {{0, 0x111111, 0}}, adam);
}

}  // namespace lk
