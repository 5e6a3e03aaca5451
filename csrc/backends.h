// Takes a checked request to the walker for its device and back end.
#pragma once

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <optional>
#include <string>

#include "cpu/walker.h"
#include "cuda/walker.h"
#include "rules.h"
#include "spans.h"
#include "triton.h"

namespace lk {

#ifdef LK_CUDA_ARCHITECTURES
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

template <template <class> class Rule>
constexpr const char* kRuleName = nullptr;
#define LK_NAME_RULE(Rule) \
  template <>              \
  constexpr inline const char* kRuleName<Rule> = #Rule;
LK_FOR_EACH_RULE(LK_NAME_RULE)

inline bool uses_triton(const std::string& backend, Place place) {
  const bool native = place.is_cpu() || kHasCuda;
  if (backend == "triton") return true;
  if (backend == "auto") return !native;
  if (backend != "native")
    refuse("backend must be 'auto', 'native' or 'triton', not '", backend, "'");
  if (!native) {
    refuse("backend='native' needs CUDA code, and this build has none; use backend='auto', or ",
           "reinstall with nvcc on PATH");
  }
  return false;
}

// Looked up at run time: a CPU build of torch has no libtorch_cuda to link against.
inline void* current_cuda_stream(int32_t device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = reinterpret_cast<Getter>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  if (!getter) throw std::runtime_error("this torch has no CUDA runtime; use backend='triton'");
  return query(getter, device);
}

// Runs a rule. Returns its sum as a 0-dim float64 tensor, if it has one.
template <template <class> class Rule>
auto run(const Request& request, const std::string& backend) {
  constexpr bool sums = kSums<Rule<float>>;
  Spans spans(request, Rule<float>::kWrites);
  const Place place = spans.place;
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  if (place.is_cuda()) guard.emplace(place.index);

  std::optional<Tensor> scratch, partials;
  const auto allocate_scratch = [&](int64_t bytes) {
    return scratch.emplace(empty(bytes, aoti_torch_dtype_uint8(), place)).data_ptr();
  };
  const auto allocate_sums = [&](int64_t count) {
    partials = empty(count, aoti_torch_dtype_float64(), place);
    return static_cast<double*>(partials->data_ptr());
  };

  if (uses_triton(backend, place)) {
    triton::walk(kRuleName<Rule>, spans.list, spans.call, place.is_cuda() ? place.index : -1,
                 sums ? std::function(allocate_sums) : nullptr);
  } else if (place.is_cpu()) {
    const double sum = cpu::walk<Rule>(spans.list, spans.call);
    if (sums) *allocate_sums(1) = sum;
  } else if constexpr (kHasCuda) {
    cuda::walk<Rule>(
        spans.list, spans.call,
        {place.index, current_cuda_stream(place.index), allocate_scratch, allocate_sums});
  }
  spans.finish();
  if constexpr (sums) return torch::stable::sum(*partials);
}

}  // namespace lk
