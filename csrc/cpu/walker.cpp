#include "walker.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <stdexcept>

#include "../rules.h"
#include "kernel.h"

namespace lk::cpu {
namespace {

// The spans lie end to end on one line, which is cut into equal shares wherever the cuts fall.
constexpr int64_t kCutAlignment = 64;  // elements: no two threads write one cache line
constexpr int64_t kMinShare = 16384;   // elements: less is not worth waking a thread
constexpr int64_t kMaxShares = 1024;

int64_t round_up(int64_t n, int64_t multiple) { return (n + multiple - 1) / multiple * multiple; }

std::atomic<Isa>& chosen_isa() {
  static std::atomic<Isa> isa{static_cast<Isa>(instruction_sets().size() - 1)};
  return isa;
}

template <template <class> class Rule>
auto chosen_kernel() {
#ifdef __x86_64__
  if (chosen_isa() == Isa::kAvx512) return kernel<Isa::kAvx512, Rule>;
  if (chosen_isa() == Isa::kAvx2) return kernel<Isa::kAvx2, Rule>;
#endif
  return kernel<Isa::kBaseline, Rule>;
}

}  // namespace

template <template <class> class Rule>
double walk(std::span<const Span> spans, const Call& call) {
  if (call.skipped()) return 0;
  std::vector<int64_t> starts(spans.size() + 1);
  for (size_t i = 0; i < spans.size(); ++i) {
    if (spans[i].step) *spans[i].step += 1;
    starts[i + 1] = starts[i] + round_up(spans[i].size, kCutAlignment);
  }
  const int64_t shares = std::clamp<int64_t>(starts.back() / kMinShare, 1, kMaxShares);
  const int64_t share = round_up((starts.back() + shares - 1) / shares, kCutAlignment);

  const auto run = chosen_kernel<Rule>();
  std::vector<double> sums(shares);
  torch::stable::parallel_for(0, shares, 1, [&](int64_t first, int64_t last) {
    for (int64_t k = first; k < last; ++k) {
      const int64_t begin = k * share, end = begin + share;
      size_t i = std::ranges::upper_bound(starts, begin) - starts.begin() - 1;
      for (; i < spans.size() && starts[i] < end; ++i) {
        sums[k] += run(spans[i], call, std::max<int64_t>(begin - starts[i], 0),
                       std::min(end - starts[i], spans[i].size));
      }
    }
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

#define LK_INSTANTIATE(Rule) template double walk<Rule>(std::span<const Span>, const Call&);
LK_FOR_EACH_RULE(LK_INSTANTIATE)

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names{"baseline"};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2")) return names;
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
  }
#endif
  return names;
}

std::string instruction_set() { return instruction_sets()[static_cast<int>(chosen_isa().load())]; }

void use_instruction_set(const std::string& name) {
  const auto names = instruction_sets();
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) throw std::invalid_argument("this processor does not run " + name);
  chosen_isa() = static_cast<Isa>(found - names.begin());
}

}  // namespace lk::cpu
