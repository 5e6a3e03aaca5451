#include "backends.h"

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <map>
#include <mutex>
#include <numeric>

#include "triton.h"
#include "view.h"

namespace lk {
namespace {

// Looked up at run time: a CPU build of torch has no libtorch_cuda to link against.
void* current_cuda_stream(int32_t device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = reinterpret_cast<Getter>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  if (!getter) throw std::runtime_error("this torch has no CUDA runtime; use backend='triton'");
  return query(getter, device);
}

std::optional<Tensor> walk_cpu(const RuleInfo& rule, std::span<Span> spans, const Call& call,
                               Place place, Sum sum) {
  if (!rule.sums) return rule.on_cpu(spans, call), std::nullopt;
  const int32_t dtype = aoti_torch_dtype_float64();
  Tensor result =
      sum == Sum::kEach ? empty(spans.size(), dtype, place) : empty({}, {}, dtype, place);
  const std::vector<double> sums = rule.on_cpu(spans, call);
  auto* out = static_cast<double*>(result.data_ptr());
  if (sum == Sum::kEach) {
    std::ranges::copy(sums, out);
  } else {
    *out = std::accumulate(sums.begin(), sums.end(), 0.0);
  }
  return result;
}

// CUDA or Triton. Returns the partial sums of the blocks, if the rule sums.
std::optional<Tensor> launch(const RuleInfo& rule, std::span<Span> spans, const Call& call,
                             Place place, bool triton) {
  std::optional<Tensor> scratch, partials;
  const auto allocate_scratch = [&](int64_t bytes) {
    return scratch.emplace(empty(bytes, aoti_torch_dtype_uint8(), place)).data_ptr();
  };
  const auto allocate_sums = [&](int64_t count) {
    partials = empty(count, aoti_torch_dtype_float64(), place);
    return static_cast<double*>(partials->data_ptr());
  };
  if (triton) {
    triton::walk(rule.name, spans, call, place.is_cuda() ? place.index : -1,
                 rule.sums ? std::function(allocate_sums) : nullptr);
  } else {
    rule.on_cuda(spans, call,
                 {place.index, current_cuda_stream(place.index), allocate_scratch, allocate_sums});
  }
  return partials;
}

}  // namespace

std::string cuda_obstacle([[maybe_unused]] int device) {
#ifdef LK_CUDA_ARCHITECTURES
  static std::mutex mutex;
  static std::map<int, std::string> known;
  const std::lock_guard lock(mutex);
  if (!known.contains(device)) known[device] = cuda::obstacle(device);
  return known[device];
#else
  return "this build has no CUDA code";
#endif
}

bool uses_triton(std::string_view backend, Place place) {
  if (backend == "triton") return true;
  if (backend != "auto" && backend != "native") {
    refuse("backend must be 'auto', 'native' or 'triton', not '", backend, "'");
  }
  if (place.is_cpu()) return false;
  const torch::stable::accelerator::DeviceGuard guard(place.index);
  const std::string obstacle = cuda_obstacle(place.index);
  if (!obstacle.empty() && backend == "native") {
    refuse("backend='native' cannot run on ", place, ": ", obstacle,
           "; use backend='auto', or reinstall with an nvcc that suits this card and driver");
  }
  return !obstacle.empty();
}

std::optional<Tensor> walk(const RuleInfo& rule, std::span<Span> spans, const Call& call,
                           Place place, std::string_view backend, Sum sum) {
  const bool triton = uses_triton(backend, place);
  if (place.is_cpu() && !triton) return walk_cpu(rule, spans, call, place, sum);

  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  if (place.is_cuda()) guard.emplace(place.index);
  if (sum == Sum::kTotal) {
    const std::optional<Tensor> partials = launch(rule, spans, call, place, triton);
    return partials ? std::optional(torch::stable::sum(*partials)) : std::nullopt;
  }
  // A block's sum may cover several spans, so each span gets a launch of its own.
  Tensor result = empty(spans.size(), aoti_torch_dtype_float64(), place);
  for (size_t i = 0; i < spans.size(); ++i) {
    Tensor own = torch::stable::narrow(result, 0, i, 1);
    const Tensor partials = *launch(rule, spans.subspan(i, 1), call, place, triton);
    if (rule.writes) spans[i].size = 0;  // should a later one fail, a retry leaves it alone
    torch::stable::sum_out(own, partials, std::nullopt, /*keepdim=*/true);
  }
  return result;
}

}  // namespace lk
