#include "catalog.h"

#include <algorithm>
#include <iterator>
#include <sstream>

#include "cpu/walker.h"
#include "rules.h"
#include "view.h"

namespace lk {
namespace {

std::vector<std::string> split(std::string list) {
  std::ranges::replace(list, ',', ' ');
  std::istringstream words(list);
  return {std::istream_iterator<std::string>(words), {}};
}

Setting with_range(const std::string& name) {
  if (name == "beta1" || name == "beta2") return {name, 0, 1};
  return {name, name == "dampening" ? -DBL_MAX : 0, INFINITY};
}

template <template <class> class Rule>
RuleInfo describe(const char* name) {
  using Typed = Rule<float>;
  RuleInfo info{name, {}, Typed::kReads, Typed::kWrites, kSums<Typed>, cpu::walk<Rule>, nullptr};
  std::ranges::transform(split(Typed::kSettings), std::back_inserter(info.settings), with_range);
#ifdef LK_CUDA_ARCHITECTURES
  info.on_cuda = cuda::walk<Rule>;
#endif
  return info;
}

}  // namespace

double Setting::checked(double value) const {
  if (!(least <= value && value < limit)) {
    refuse(name, " must lie in [", least, ", ", limit, "), not ", value);
  }
  return value;
}

double checked_size(const char* name, double value, double limit) {
  if (!(std::isfinite(value) && value >= 0)) refuse(name, " must be finite and >= 0, not ", value);
  if (value >= limit) refuse(name, " must be below ", limit, ", not ", value);
  return value;
}

const std::vector<RuleInfo>& all_rules() {
#define LK_DESCRIBE(Rule) describe<Rule>(#Rule),
  static const std::vector<RuleInfo> rules{LK_FOR_EACH_RULE(LK_DESCRIBE)};
  return rules;
}

const RuleInfo& rule_named(std::string_view name) {
  for (const RuleInfo& rule : all_rules()) {
    if (name == rule.name) return rule;
  }
  refuse("there is no rule named ", name);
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
