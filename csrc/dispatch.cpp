#include "dispatch.h"

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <map>
#include <mutex>
#include <numeric>

#include "stand_in.h"
#include "tensor_view.h"
#include "triton.h"

namespace lk {
namespace {

bool has_host_memory(Device device) { return device.is_cpu() || is_stand_in(device); }

// Looked up at run time: a CPU build of torch has no libtorch_cuda to link against.
void* current_cuda_stream(int32_t device_index) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = reinterpret_cast<Getter>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  if (!getter) throw std::runtime_error("this torch has no CUDA runtime; use backend='triton'");
  return query(getter, device_index);
}

std::optional<Tensor> run_on_cpu(const RuleInfo& rule, std::span<Span> spans,
                                 const CallScalars& call, Device device, Sum sum) {
  if (!rule.is_reduction) return rule.on_cpu(spans, call), std::nullopt;
  const int32_t dtype = aoti_torch_dtype_float64();
  Tensor result =
      sum == Sum::kPerSpan ? empty(spans.size(), dtype, device) : empty({}, {}, dtype, device);
  const std::vector<double> sums = rule.on_cpu(spans, call);
  auto* out = static_cast<double*>(result.data_ptr());
  if (sum == Sum::kPerSpan) {
    std::ranges::copy(sums, out);
  } else {
    *out = std::accumulate(sums.begin(), sums.end(), 0.0);
  }
  return result;
}

// Runs a rule with CUDA or Triton. For a reduction, returns the blocks' partial sums.
std::optional<Tensor> launch_on_gpu(const RuleInfo& rule, std::span<Span> spans,
                                    const CallScalars& call, Device device, bool triton) {
  std::optional<Tensor> scratch, partials;
  const auto allocate_scratch = [&](int64_t bytes) {
    return scratch.emplace(empty(bytes, aoti_torch_dtype_uint8(), device)).data_ptr();
  };
  const auto allocate_sums = [&](int64_t count) {
    partials = empty(count, aoti_torch_dtype_float64(), device);
    return static_cast<double*>(partials->data_ptr());
  };
  if (triton) {
    triton::run_rule(rule.name, spans, call, device.is_cuda() ? device.index : -1,
                     rule.is_reduction ? std::function(allocate_sums) : nullptr);
  } else {
    rule.on_cuda(
        spans, call,
        {device.index, current_cuda_stream(device.index), allocate_scratch, allocate_sums});
  }
  return partials;
}

}  // namespace

std::string cuda_unavailable_reason([[maybe_unused]] int device_index) {
#ifdef LK_CUDA_ARCHITECTURES
  static std::mutex mutex;
  static std::map<int, std::string> known;
  const std::lock_guard lock(mutex);
  if (!known.contains(device_index)) known[device_index] = cuda::unavailable_reason(device_index);
  return known[device_index];
#else
  return "this build has no CUDA code";
#endif
}

bool uses_triton(std::string_view backend, Device device) {
  if (backend == "triton") return true;
  if (backend != "auto" && backend != "native") {
    fail("backend must be 'auto', 'native' or 'triton', not '", backend, "'");
  }
  if (has_host_memory(device)) return false;
  const torch::stable::accelerator::DeviceGuard guard(device.index);
  const std::string reason = cuda_unavailable_reason(device.index);
  if (!reason.empty() && backend == "native") {
    fail("backend='native' cannot run on ", device, ": ", reason,
         "; use backend='auto', or reinstall with an nvcc that supports this GPU and driver");
  }
  return !reason.empty();
}

std::optional<Tensor> run_rule(const RuleInfo& rule, std::span<Span> spans, const CallScalars& call,
                               Device device, std::string_view backend, Sum sum) {
  const bool triton = uses_triton(backend, device);
  if (has_host_memory(device) && !triton) return run_on_cpu(rule, spans, call, device, sum);

  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  if (device.is_cuda()) guard.emplace(device.index);
  if (sum == Sum::kTotal) {
    const std::optional<Tensor> partials = launch_on_gpu(rule, spans, call, device, triton);
    return partials ? std::optional(torch::stable::sum(*partials)) : std::nullopt;
  }
  // A block's partial sum may cover several spans, so per-span sums need one launch per span.
  Tensor result = empty(spans.size(), aoti_torch_dtype_float64(), device);
  for (size_t i = 0; i < spans.size(); ++i) {
    Tensor span_sum = torch::stable::narrow(result, 0, i, 1);
    const Tensor partials = *launch_on_gpu(rule, spans.subspan(i, 1), call, device, triton);
    // Mark the span as done, so that a retry after a later launch fails does not update it twice.
    if (rule.writes) spans[i].size = 0;
    torch::stable::sum_out(span_sum, partials, std::nullopt, /*keepdim=*/true);
  }
  return result;
}

}  // namespace lk
