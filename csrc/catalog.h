// The rules as run-time data, for the code that takes a rule by name.
#pragma once

#include <string>
#include <vector>

#include "cuda/walker.h"

namespace lk {

struct Setting {
  std::string name;
  double least, limit;  // least <= value < limit

  double checked(double value) const;
};

struct RuleInfo {
  const char* name;
  std::vector<Setting> settings;
  unsigned reads, writes;
  bool sums;
  std::vector<double> (*on_cpu)(std::span<const Span>, const Call&);
  void (*on_cuda)(std::span<Span>, const Call&, const cuda::Device&);  // null without CUDA code
};

const std::vector<RuleInfo>& all_rules();
const RuleInfo& rule_named(std::string_view name);

// "weight", "grad" and so on, in the order of the enum.
const std::vector<std::string>& stream_names();

constexpr double kMaxStrength = 1e38;  // twice the strength must be a float32

// For a number that is no setting of a rule.
double checked_size(const char* name, double value, double limit = INFINITY);

}  // namespace lk
