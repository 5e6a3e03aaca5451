#include "backend.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "../rules.h"

namespace lk::cpu {
namespace {

// To balance the threads, the spans are treated as one concatenated array, which is cut into equal
// *shares* regardless of where spans end. A *piece* is the part of one span inside one share.
constexpr int64_t kCutAlignment = 64;  // elements: no two threads write one cache line
constexpr int64_t kSpanCost = 128;     // the overhead of starting a span, in elements
constexpr int64_t kMinShare = 16384;   // elements: less is not worth waking a thread
constexpr int64_t kMaxShares = 1024;

std::atomic<Isa>& isa_setting() {
  static std::atomic<Isa> isa{static_cast<Isa>(instruction_sets().size() - 1)};
  return isa;
}

}  // namespace

template <template <class> class Rule>
std::vector<double> run_rule(std::span<const Span> spans, const CallScalars& call) {
  constexpr bool is_reduction = kIsReduction<Rule<float>>;
  std::vector<double> sums(is_reduction ? spans.size() : 0);
  if (call.skipped()) return sums;
  std::vector<int64_t> starts(spans.size() + 1);
  for (size_t i = 0; i < spans.size(); ++i) {
    if (spans[i].step) *spans[i].step += 1;
    starts[i + 1] = starts[i] + round_up(spans[i].slots(), kCutAlignment) + kSpanCost;
  }
  const int64_t shares = std::clamp<int64_t>(starts.back() / kMinShare, 1, kMaxShares);
  const int64_t share = round_up((starts.back() + shares - 1) / shares, kCutAlignment);

  // Calls `body(span, begin, end)` for the pieces of share k, in order.
  const auto for_each_piece = [&](int64_t k, auto body) {
    const int64_t begin = k * share, end = begin + share;
    size_t i = std::ranges::upper_bound(starts, begin) - starts.begin() - 1;
    for (; i < spans.size() && starts[i] < end; ++i) {
      body(i, std::max<int64_t>(begin - starts[i], 0), std::min(end - starts[i], spans[i].slots()));
    }
  };
  const auto run = chosen_kernel<Rule>();
  std::vector<double> pieces(is_reduction ? shares + spans.size()
                                          : 0);  // indexed by k + i, which is unique to a piece
  const auto run_shares = [&](int64_t first, int64_t last) {
    for (int64_t k = first; k < last; ++k) {
      for_each_piece(k, [&](size_t i, int64_t begin, int64_t end) {
        const double sum = run(spans[i], call, begin, end);
        if (is_reduction) pieces[k + i] = sum;
      });
    }
  };
  torch::stable::parallel_for(0, shares, 1, run_shares);
  for (int64_t k = 0; is_reduction && k < shares; ++k) {
    for_each_piece(k, [&](size_t i, int64_t, int64_t) { sums[i] += pieces[k + i]; });
  }
  return sums;
}

#define LK_INSTANTIATE(Rule) \
  template std::vector<double> run_rule<Rule>(std::span<const Span>, const CallScalars&);
LK_FOR_EACH_RULE(LK_INSTANTIATE)

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names{"baseline"};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
  }
#endif
  return names;
}

Isa chosen_isa() { return isa_setting(); }

std::string instruction_set() { return instruction_sets()[static_cast<int>(chosen_isa())]; }

void use_instruction_set(const std::string& name) {
  const auto names = instruction_sets();
  const auto found = std::ranges::find(names, name);
  if (found == names.end())
    throw std::invalid_argument("this CPU does not support the instruction set " + name);
  isa_setting() = static_cast<Isa>(found - names.begin());
}

}  // namespace lk::cpu
