// Autocast with CUDA's lists of ops, which differ from the CPU's.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <span>

#include "aliases.h"

namespace stand_in {

using autocast::CastPolicy;

template <CastPolicy policy>
void cast_and_run(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(DispatchKey::AutocastPrivateUse1);
  const auto& formals = op.schema().arguments();
  const std::span<IValue> args = std::span(*stack).last(formals.size());
  if (policy == CastPolicy::fp32_set_opt_dtype) {
    const bool eligible = autocast::is_eligible(args[0].toTensor(), kType);
    for (size_t i = 0; i < args.size(); ++i) {
      if (eligible && formals[i].name() == "dtype" && args[i].isNone()) args[i] = kFloat;
    }
    return op.callBoxed(stack);
  }
  ScalarType dtype = policy == CastPolicy::fp32 ? kFloat : autocast::get_autocast_dtype(kType);
  for (const IValue& arg : args) {
    if (policy == CastPolicy::promote && arg.isTensor()) {
      dtype = autocast::prioritize(dtype, arg.toTensor(), kType);
    }
  }
  for (IValue& arg : args) {
    arg = map_tensors(arg, [&](const Tensor& t) { return autocast::cached_cast(dtype, t, kType); });
  }
  op.callBoxed(stack);
}

inline void register_autocast(torch::Library& aten) {
#define CAST(policy, op, ...)                 \
  aten.impl(#op __VA_OPT__("." #__VA_ARGS__), \
            torch::CppFunction::makeFromBoxedFunction<cast_and_run<CastPolicy::policy>>());
#define LOWER_PRECISION(...) CAST(lower_precision_fp, __VA_ARGS__)
#define FLOAT32(...) CAST(fp32, __VA_ARGS__)
#define FLOAT32_BY_DEFAULT(...) CAST(fp32_set_opt_dtype, __VA_ARGS__)
#define WIDEST(...) CAST(promote, __VA_ARGS__)
  AT_FORALL_LOWER_PRECISION_FP(LOWER_PRECISION)
  AT_FORALL_FP32(FLOAT32)
  AT_FORALL_FP32_SET_OPT_DTYPE(FLOAT32_BY_DEFAULT)
  AT_FORALL_PROMOTE(WIDEST)
}

}  // namespace stand_in
