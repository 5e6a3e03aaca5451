#include "op_arguments.h"

#include <numeric>

#include "dispatch.h"

namespace lk {
namespace {

void check_length(const ListArgument& list, const ListArgument& reference) {
  if (!list.tensors || (list.optional && list.tensors->size() == 0)) return;
  if (list.tensors->size() != reference.tensors->size()) {
    fail(list.name, " has ", list.tensors->size(), " tensors but ", reference.name, " has ",
         reference.tensors->size());
  }
}

Operand operand_at(const ListArgument& list, int64_t index) {
  if (!list.tensors || list.tensors->size() == 0) return {};
  const Operand operand{(*list.tensors)[index], {list.name, index}};
  if (!is_absent(operand.tensor)) return operand;
  if (!list.optional) fail(operand.name, " is missing; this list cannot hold None");
  return {};
}

void check_groups(const OpArguments& args, Dims groups, const ListArgument& reference,
                  size_t settings_per_group) {
  const int64_t count = reference.tensors->size();
  if (std::ranges::any_of(groups, [&](int64_t size) { return size < 0 || size > count; }) ||
      std::accumulate(groups.begin(), groups.end(), int64_t{0}) != count) {
    fail("group_sizes ", groups, " do not add up to the ", count, " tensors of ", reference.name);
  }
  if (args.settings.size() != settings_per_group * groups.size()) {
    fail("settings needs ", settings_per_group, " numbers for each group");
  }
  if (args.lrs && args.lrs->size() != 0 && args.lrs->size() != groups.size()) {
    fail("lrs needs one entry per group");
  }
}

}  // namespace

std::optional<Tensor> OpArguments::run(std::string_view name, std::string_view backend) const {
  const RuleInfo& rule = find_rule(name);
  const ListArgument& reference = lists[lists[kWeight].tensors ? kWeight : kGrad];
  const int64_t count = reference.tensors->size();
  if (count == 0) fail(reference.name, " is empty");
  for (const ListArgument& list : lists) check_length(list, reference);
  const Dims groups = group_sizes.empty() ? Dims(&count, 1) : group_sizes;
  const size_t settings_per_group = rule.settings.size();
  check_groups(*this, groups, reference, settings_per_group);

  SpanBuilder builder(Device::of((*reference.tensors)[0]), rule.writes);
  CallScalars call{checked_non_negative("strength", strength, kMaxStrength)};
  if (grad_scale) call.grad_scale = builder.device_scalar({grad_scale->get(), {"grad_scale"}});
  if (found_inf) call.found_inf = builder.device_scalar({found_inf->get(), {"found_inf"}});

  std::vector<MemoryRange> ranges;
  builder.spans.reserve(count);
  for (size_t g = 0; g < groups.size(); ++g) {
    Span shared{};
    for (size_t i = 0; i < settings_per_group; ++i) {
      shared.settings[i] = rule.settings[i].checked(settings[g * settings_per_group + i]);
    }
    if (const Handle lr = operand_at({"lrs", lrs, true}, g).tensor) builder.set_lr(shared, lr);
    for (int64_t k = 0; k < groups[g]; ++k) {
      const int64_t index = builder.spans.size();
      Operand operands[kNumOperands];
      for (int s = 0; s < kNumOperands; ++s) operands[s] = operand_at(lists[s], index);
      Span& span = builder.spans.emplace_back(builder.build(operands, ranges));
      span.copy_settings(shared);
      span.seed = index;
      if (stochastic && !span.step)
        fail("stochastic rounding needs ", ArgumentName{"steps", index});
      if (stochastic) span.layout.bits |= Layout::kStochastic;
      if (check_span) check_span(span, index);
    }
  }
  if (rule.writes) check_no_overlaps(ranges);

  std::optional<Tensor> sum = run_rule(rule, builder.spans, call, builder.device, backend);
  builder.copy_back();
  return sum;
}

}  // namespace lk
