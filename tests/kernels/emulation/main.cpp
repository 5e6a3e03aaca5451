// Runs the real CUDA back end on the host, and compares every byte with the CPU kernel's.
#include <cstdio>
#include <numeric>

#include "cases.h"
#include "cuda/backend.h"

using namespace lk;

namespace {

// Runs the rule with the CUDA back end, and returns the sum over all spans.
template <template <class> class Rule>
double run_on_gpu(Data& data) {
  std::vector<char> scratch;
  std::vector<double> partials;
  const auto allocate_scratch = [&](int64_t bytes) {
    return scratch.resize(bytes), scratch.data();
  };
  const auto allocate_sums = [&](int64_t count) {
    return partials.assign(count, NAN), partials.data();
  };
  cuda::run_rule<Rule>(data.spans, kCall, {0, nullptr, allocate_scratch, allocate_sums});
  return std::accumulate(partials.begin(), partials.end(), 0.0);
}

}  // namespace

int main() {
  bool good = true;
  for_each_case([&]<template <class> class Rule>(const char* name, const std::vector<Shape>& shapes,
                                                 const std::vector<double>& settings) {
    Data gpu(shapes, Rule<float>::kReads, settings), cpu(shapes, Rule<float>::kReads, settings);
    const double sum = run_on_gpu<Rule>(gpu), expected = cpu.run_on_cpu<Rule>();
    const bool same = gpu.streams == cpu.streams && gpu.steps == cpu.steps &&
                      std::abs(sum - expected) <= 1e-11 * expected;
    std::printf("%s %s\n", name, same ? "matches" : "DIFFERS");
    good &= same;
  });
  good &= cuda::unavailable_reason(0).empty() && cuda::unavailable_reason(1) == "no kernel image";
  return !good;
}
