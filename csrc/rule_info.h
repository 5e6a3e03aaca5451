// Run-time descriptions of the rules, for code that looks a rule up by name.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernel.h"
#include "cuda/backend.h"

namespace lk {

// A rule's hyperparameter and its valid range.
struct Setting {
  std::string name;
  double minimum, limit;  // minimum <= value < limit

  double checked(double value) const;  // returns `value`, or throws if it is out of range
};

struct RuleInfo {
  const char* name;
  std::vector<Setting> settings;
  unsigned reads, writes;  // sets of streams
  bool is_reduction;
  cpu::Kernel (*cpu_kernel)();  // for the instruction set that is in use
  std::vector<double> (*on_cpu)(std::span<const Span>, const CallScalars&);
  void (*on_cuda)(std::span<Span>, const CallScalars&,
                  const cuda::LaunchContext&);  // null without CUDA code
};

const std::vector<RuleInfo>& all_rules();
const RuleInfo& find_rule(std::string_view name);

// "weight", "grad" and so on, in the order of enum Stream.
const std::vector<std::string>& stream_names();

constexpr double kMaxStrength = 1e38;  // twice the strength must fit in a float32

// Returns `value`, or throws unless it is finite and in [0, limit).
double checked_non_negative(const char* name, double value, double limit = INFINITY);

}  // namespace lk
