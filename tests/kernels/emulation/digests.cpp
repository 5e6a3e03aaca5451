// Prints a digest of every byte that the CPU kernels write, for .ci/arm to compare between
// processors. It uses the baseline instruction set, which is the only one on aarch64.
#include <cinttypes>
#include <cstdio>

#include "cases.h"
#include "low_rank/kernel.h"
#include "per_sample/kernel.h"

using namespace lk;

namespace {

// FNV-1a, continued from `digest`.
template <class Number>
uint64_t with(uint64_t digest, const std::vector<Number>& numbers) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(numbers.data());
  for (size_t i = 0; i < numbers.size() * sizeof(Number); ++i)
    digest = (digest ^ bytes[i]) * 0x100000001B3;
  return digest;
}

constexpr uint64_t kEmptyDigest = 0xCBF29CE484222325;

// The importance of a linear layer on sequences, with sizes that fill no tile evenly.
std::vector<float> per_sample_sums(bool squares) {
  using namespace per_sample;
  constexpr int64_t kSamples = 5, kPositions = 9, kOutputs = 29, kInputs = 45;
  std::minstd_rand random;
  std::vector<float> left(kSamples * kOutputs * kPositions), right(kSamples * kInputs * kPositions);
  for (auto* factor : {&left, &right}) {
    for (float& value : *factor) value = random() % 2001 / 1000.f - 1;
  }
  const int64_t offsets[kPositions] = {0, 1, 2, 3, 4, 5, 6, 7, 8};
  const auto factor = [&](const std::vector<float>& values, int64_t channels, int64_t stride) {
    return Factor{values.data(), channels, kPositions, channels * kPositions, kPositions, offsets,
                  true,          1,        stride};
  };
  const Run run{0, 0};
  const Tap tap{&run, &run + 1, kPositions, 0};
  std::vector<float> total(kOutputs * kInputs),
      rows(kSamples * kPositions * round_up(kOutputs, kRowMultiple)),
      columns(kSamples * kPositions * kColumnMultiple);
  add_block<cpu::Isa::kBaseline>(
      {total.data(), factor(left, kOutputs, kInputs), factor(right, kInputs, 1), kSamples, &tap,
       &tap + 1, false, squares, 0.5f},
      {rows.data(), columns.data()});
  return total;
}

// A low-rank term's product, on 16-bit weights. The numbers are small integers, because aarch64
// fuses each multiply-add and x86-64's baseline does not.
std::vector<float> low_rank_product(Format format) {
  using namespace low_rank;
  constexpr int64_t kRows = 17, kDepth = 21, kColumns = 13;
  std::minstd_rand random;
  std::vector<uint16_t> halves(kRows * kDepth);
  for (uint16_t& half : halves) half = to_word<uint32_t>(format, random() % 17 - 8.f) >> 16;
  std::vector<float> left(halves.size()), right(kDepth * kPanel), result(kRows * kColumns, 1.f);
  for (float& value : right) value = random() % 17 - 8.f;
  widen<cpu::Isa::kBaseline>(left.data(), halves.data(), format, halves.size());
  multiply_add<cpu::Isa::kBaseline>(result.data(), result.data(),
                                    {left.data(), kRows, kDepth, kDepth, 1},
                                    {right.data(), kColumns, kDepth * kPanel}, {});
  return result;
}

}  // namespace

int main() {
  for_each_case([]<template <class> class Rule>(const char* name, const std::vector<Shape>& shapes,
                                                const std::vector<double>& settings) {
    Data data(shapes, Rule<float>::kReads, settings);
    const double sum = data.run_on_cpu<Rule>();
    uint64_t digest = kEmptyDigest;
    for (const std::vector<char>& stream : data.streams) digest = with(digest, stream);
    std::printf("%-14s %016" PRIx64 " %a\n", name, digest, sum);
  });
  for (Format format : {kBFloat16, kFloat16})
    std::printf("%-14s %016" PRIx64 "\n", "LowRank", with(kEmptyDigest, low_rank_product(format)));
  for (bool squares : {false, true}) {
    const uint64_t digest = with(kEmptyDigest, per_sample_sums(squares));
    std::printf("%-14s %016" PRIx64 "\n", squares ? "Squares" : "Magnitudes", digest);
  }
}
