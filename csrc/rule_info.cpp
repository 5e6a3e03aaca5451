#include "rule_info.h"

#include <algorithm>
#include <iterator>
#include <sstream>

#include "cpu/backend.h"
#include "rules.h"
#include "tensor_view.h"

namespace lk {
namespace {

std::vector<std::string> split(std::string list) {
  std::ranges::replace(list, ',', ' ');
  std::istringstream stream(list);
  return {std::istream_iterator<std::string>(stream), {}};
}

Setting with_range(const std::string& name) {
  if (name == "beta1" || name == "beta2") return {name, 0, 1};
  return {name, name == "dampening" ? -DBL_MAX : 0, INFINITY};
}

template <template <class> class Rule>
RuleInfo describe(const char* name) {
  using Typed = Rule<float>;
  RuleInfo info{name,
                {},
                Typed::kReads,
                Typed::kWrites,
                kIsReduction<Typed>,
                cpu::chosen_kernel<Rule>,
                cpu::run_rule<Rule>,
                nullptr};
  std::ranges::transform(split(Typed::kSettings), std::back_inserter(info.settings), with_range);
#ifdef LK_CUDA_ARCHITECTURES
  info.on_cuda = cuda::run_rule<Rule>;
#endif
  return info;
}

}  // namespace

double Setting::checked(double value) const {
  if (!(minimum <= value && value < limit)) {
    fail(name, " must lie in [", minimum, ", ", limit, "), not ", value);
  }
  return value;
}

double checked_non_negative(const char* name, double value, double limit) {
  if (!(std::isfinite(value) && value >= 0)) fail(name, " must be finite and >= 0, not ", value);
  if (value >= limit) fail(name, " must be below ", limit, ", not ", value);
  return value;
}

const std::vector<RuleInfo>& all_rules() {
#define LK_DESCRIBE(Rule) describe<Rule>(#Rule),
  static const std::vector<RuleInfo> rules{LK_FOR_EACH_RULE(LK_DESCRIBE)};
  return rules;
}

const RuleInfo& find_rule(std::string_view name) {
  for (const RuleInfo& rule : all_rules()) {
    if (name == rule.name) return rule;
  }
  fail("there is no rule named ", name);
}

const std::vector<std::string>& stream_names() {
#define LK_QUOTE(...) #__VA_ARGS__
#define LK_SPELL(...) LK_QUOTE(__VA_ARGS__)
  static const auto names = [] {
    auto names = split(LK_SPELL(LK_STREAMS));
    for (std::string& name : names) name = char(std::tolower(name[1])) + name.substr(2);
    return names;
  }();
  return names;
}

}  // namespace lk
