// Runs the real CUDA back end on the host, and compares every byte with the CPU kernel's.
// Each stream is an allocation of exactly its size, so AddressSanitizer sees any overrun.
#include <cstdio>
#include <deque>
#include <numeric>
#include <random>
#include <vector>

#include "cpu/kernel.h"
#include "cuda/backend.h"
#include "rules.h"
#include "storage.h"

using namespace lk;

namespace {

struct Shape {
  int64_t size;
  uint64_t formats;        // a hex digit for each stream, the weight last
  int offset;              // elements by which the gradient is off its alignment
  int64_t row_length = 0;  // as in a Span
};

struct Data {
  std::deque<std::vector<char>> streams;
  std::deque<double> steps;
  std::vector<Span> spans;

  Data(const std::vector<Shape>& shapes, unsigned reads, const std::vector<double>& settings) {
    std::minstd_rand random;
    for (const Shape& shape : shapes) {
      Span& span = spans.emplace_back();
      span.size = shape.size;
      span.seed = spans.size();
      span.step = &steps.emplace_back(spans.size() % 5);
      span.layout.bits = shape.formats & Layout::kStochastic;
      std::copy(settings.begin(), settings.end(), span.settings);
      for (int s = 0; s < kNumStreams; ++s) {
        const Format format = Layout{shape.formats}.format(s);
        if (format == kAbsent || !(reads >> s & 1)) continue;
        const int bytes = bytes_of(format), skipped = s == kGrad ? shape.offset * bytes : 0;
        char* data = streams.emplace_back(skipped + shape.size * bytes).data() + skipped;
        if (format == kQuantized8) {
          span.row_length = shape.row_length;
          std::generate_n(data, shape.size, std::ref(random));
          auto& scales = streams.emplace_back(round_up(span.slots(), kGroupSize) / kGroupSize);
          for (char& scale : scales) scale = (s == kMomentum ? 110 : 90) + random() % 4;
          span.data[scale_stream(s)] = scales.data();
        }
        for (int64_t i = 0; format != kQuantized8 && i < shape.size; ++i) {
          const double wide = (random() % 4096) / 4096.0;
          const float single = wide;
          const uint16_t half = to_word<uint32_t>(format, single) >> 16;
          memcpy(data + i * bytes,
                 bytes == 8   ? (void*)&wide
                 : bytes == 4 ? (void*)&single
                              : (void*)&half,
                 bytes);
        }
        span.data[s] = data;
        span.layout.add(s, format);
        if (skipped % 16 || span.row_length) span.layout.bits |= Layout::kMisaligned;
      }
    }
  }
};

template <template <class> class Rule>
bool matches(const char* name, const std::vector<Shape>& shapes, std::vector<double> settings) {
  Data gpu(shapes, Rule<float>::kReads, settings), cpu(shapes, Rule<float>::kReads, settings);
  const CallScalars call{4.0};
  std::vector<char> scratch;
  std::vector<double> partials;
  const auto allocate_scratch = [&](int64_t bytes) {
    return scratch.resize(bytes), scratch.data();
  };
  const auto allocate_sums = [&](int64_t count) {
    return partials.assign(count, NAN), partials.data();
  };
  cuda::run_rule<Rule>(gpu.spans, call, {0, nullptr, allocate_scratch, allocate_sums});

  double expected = 0;
  for (const Span& span : cpu.spans) {
    *span.step += 1;
    expected += cpu::kernel<cpu::Isa::kBaseline, Rule>(span, call, 0, span.slots());
  }
  const double sum = std::accumulate(partials.begin(), partials.end(), 0.0);
  const bool same = gpu.streams == cpu.streams && gpu.steps == cpu.steps &&
                    std::abs(sum - expected) <= 1e-11 * expected;
  std::printf("%s %s\n", name, same ? "matches" : "DIFFERS");
  return same;
}

}  // namespace

int main() {
  std::vector<Shape> shapes;
  const uint64_t layouts[] = {0x111111,
                              0x1111,
                              0x222222,
                              0x5111133,
                              0x5111144,
                              Layout::kStochastic | 0x333333,
                              Layout::kStochastic | 0x3333,
                              Layout::kStochastic | 0x433344,
                              Layout::kStochastic | 0x133311};
  for (uint64_t formats : layouts) {
    for (int64_t size : {0, 1, 7, 8, 9, 0, 1023, 4096, 4097, 17001, 0}) {
      for (int offset : {0, 1}) shapes.push_back({size, formats, offset});
    }
  }
  const std::vector<Shape> plain = shapes;
  std::vector<Shape> quantized;
  for (uint64_t formats : {0x366633, 0x6633, 0x466644, 0x166611, 0x116644}) {
    formats |= Layout::kStochastic;
    for (int64_t size : {0, 16, 272, 8192 + 1040}) quantized.push_back({size, formats, 0});
    quantized.push_back({272, formats, 1});
    for (int64_t row : {1, 17, 1403}) quantized.push_back({3 * row, formats, 0, row});
  }
  shapes.insert(shapes.end(), quantized.begin(), quantized.end());
  for (int i = 0; i < 450; ++i)
    shapes.push_back({i % 7, 0x111111, 0});  // three launches of `prepare`
  // More chunks than a sum has blocks.
  const std::vector<Shape> many(2500, {3, 0x111111, 0});

  bool good = matches<Momentum>("Momentum", shapes, {0.1, 0.9, 0.1, 0.01, 1, 0});
  good &= matches<Adam>("Adam", shapes, {0.1, 0.9, 0.99, 1e-8, 0.01, 1, 0});
  good &= matches<PenaltyGrad>("PenaltyGrad", shapes, {1});
  good &= matches<PenaltyValue>("PenaltyValue", shapes, {});
  good &= matches<Fold>("Fold", shapes, {0.5, 0, 0.25});
  good &= matches<CountInvalid>("CountInvalid", plain, {});
  good &= matches<Encode>("Encode", quantized, {});
  good &= matches<Decode>("Decode", quantized, {});
  good &= matches<SquaredNorm>("SquaredNorm", many, {});
  good &= matches<Adam>("Empty", {{0, 0x111111, 0}}, {0.1, 0.9, 0.99, 1e-8, 0.01, 1, 0});
  good &= cuda::unavailable_reason(0).empty() && cuda::unavailable_reason(1) == "no kernel image";
  return !good;
}
