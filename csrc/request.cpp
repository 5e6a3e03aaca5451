#include "request.h"

#include <numeric>

#include "backends.h"

namespace lk {
namespace {

void check_length(const Column& column, const Column& lead) {
  if (!column.tensors || (column.optional && column.tensors->size() == 0)) return;
  if (column.tensors->size() != lead.tensors->size()) {
    refuse(column.name, " has ", column.tensors->size(), " tensors but ", lead.name, " has ",
           lead.tensors->size());
  }
}

Operand entry(const Column& column, int64_t index) {
  if (!column.tensors || column.tensors->size() == 0) return {};
  const Operand operand{(*column.tensors)[index], {column.name, index}};
  if (!is_absent(operand.tensor)) return operand;
  if (!column.optional) refuse(operand.name, " is missing");
  return {};
}

void check_groups(const Request& request, Dims groups, const Column& lead, size_t width) {
  const int64_t count = lead.tensors->size();
  if (std::ranges::any_of(groups, [&](int64_t size) { return size < 0 || size > count; }) ||
      std::accumulate(groups.begin(), groups.end(), int64_t{0}) != count) {
    refuse("group_sizes ", groups, " do not add up to the ", count, " tensors of ", lead.name);
  }
  if (request.settings.size() != width * groups.size()) {
    refuse("settings needs ", width, " numbers for each group");
  }
  if (request.lrs && request.lrs->size() != 0 && request.lrs->size() != groups.size()) {
    refuse("lrs needs one entry per group");
  }
}

}  // namespace

std::optional<Tensor> Request::run(std::string_view name, std::string_view backend) const {
  const RuleInfo& rule = rule_named(name);
  const Column& lead = columns[columns[kWeight].tensors ? kWeight : kGrad];
  const int64_t count = lead.tensors->size();
  if (count == 0) refuse(lead.name, " is empty");
  for (const Column& column : columns) check_length(column, lead);
  const Dims groups = group_sizes.empty() ? Dims(&count, 1) : group_sizes;
  const size_t width = rule.settings.size();
  check_groups(*this, groups, lead, width);

  Spans spans(Place::of((*lead.tensors)[0]), rule.writes);
  Call call{checked_size("strength", strength, kMaxStrength)};
  if (grad_scale) call.grad_scale = spans.live({grad_scale->get(), {"grad_scale"}});
  if (found_inf) call.found_inf = spans.live({found_inf->get(), {"found_inf"}});

  std::vector<Claim> claims;
  spans.list.reserve(count);
  for (size_t g = 0; g < groups.size(); ++g) {
    Span shared{};
    for (size_t i = 0; i < width; ++i) {
      shared.settings[i] = rule.settings[i].checked(settings[g * width + i]);
    }
    if (const Handle lr = entry({"lrs", lrs, true}, g).tensor) spans.set_lr(shared, lr);
    for (int64_t k = 0; k < groups[g]; ++k) {
      const int64_t index = spans.list.size();
      Operand operands[kOperands];
      for (int s = 0; s < kOperands; ++s) operands[s] = entry(columns[s], index);
      Span& span = spans.list.emplace_back(spans.describe(operands, claims));
      span.take_settings(shared);
      span.seed = index;
      if (stochastic && !span.step) refuse("stochastic rounding needs ", Name{"steps", index});
      if (stochastic) span.layout.bits |= Layout::kStochastic;
      if (check_span) check_span(span, index);
    }
  }
  if (rule.writes) refuse_clashes(claims);

  std::optional<Tensor> sum = walk(rule, spans.list, call, spans.place, backend);
  spans.finish();
  return sum;
}

}  // namespace lk
