#include "backend.h"

#include <string>

#include "../launches.h"
#include "kernels.cuh"

namespace lk::cuda {
namespace {

// Kernel arguments may take 32,764 bytes from CUDA 12.1 on. A launch copies the whole argument
// struct, so calls with few spans use a smaller one.
constexpr int kSmallCapacity = 16,
              kLargeCapacity = (32764 - 16 - sizeof(CallScalars)) / sizeof(Span);

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
  }
}

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), int64_t blocks, int threads,
                   const LaunchContext& context, const Arguments&... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(context.cuda_stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <int kCapacity, class Rule>
void launch_prepare(std::span<const Span> spans, const CallScalars& call,
                    PreparedSpan<Rule>* prepared, const LaunchContext& context) {
  PrepareArguments<kCapacity> arguments;
  arguments.call = call;
  for (size_t first = 0; first < spans.size(); first += kCapacity) {
    const int count = std::min<size_t>(kCapacity, spans.size() - first);
    std::copy_n(&spans[first], count, arguments.spans);
    launch_kernel(prepare<Rule, kCapacity>, (count + kWarp - 1) / kWarp, kWarp, context, arguments,
                  count, prepared + first);
  }
}

__global__ void probe() {}

}  // namespace

std::string unavailable_reason(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, probe);
  if (status == cudaSuccess) return {};
  cudaGetLastError();  // clears the error
  return cudaGetErrorString(status);
}

template <template <class> class Rule>
void run_rule(std::span<Span> spans, const CallScalars& call, const LaunchContext& context) {
  constexpr bool is_reduction = kIsReduction<Rule<float>>;
  const std::vector<Launch> launches = plan_launches(spans, is_reduction);
  check(cudaSetDevice(context.device_index));
  // Sized for float64 coefficients, which take the most room.
  auto* scratch = static_cast<PreparedSpan<Rule<double>>*>(
      context.allocate_scratch(spans.size() * sizeof(PreparedSpan<Rule<double>>)));
  double* partial_sums =
      is_reduction ? context.allocate_partial_sums(total_blocks(launches) * kThreads) : nullptr;

  for (const Launch& launch : launches) {
    with_layout<Rule>(launch.layout, [&]<class L>(L layout) {
      using Typed = Rule<typename L::T>;
      auto* prepared = reinterpret_cast<PreparedSpan<Typed>*>(scratch + launch.first_span);
      const auto launch_spans = spans.subspan(launch.first_span, launch.spans);
      if (launch.spans <= kSmallCapacity) {
        launch_prepare<kSmallCapacity>(launch_spans, call, prepared, context);
      } else {
        launch_prepare<kLargeCapacity>(launch_spans, call, prepared, context);
      }
      if (launch.blocks == 0) return;
      const auto launch_update = [&]<class Known>(Known known) {
        launch_kernel(update<Typed, Known>, launch.blocks, kThreads, context, prepared,
                      launch.spans, known, chunk_size(layout, is_reduction), launch.chunks,
                      is_reduction ? partial_sums + launch.first_block * kThreads : nullptr);
      };
      // Only these layouts have so few bytes for each instruction that more kernels pay.
      if constexpr (std::is_same_v<L, FixedLayout<kBFloat16, kBFloat16>> ||
                    std::is_same_v<L, FixedLayout<kBFloat16, kQuantized8>>) {
        with_known_streams<Typed>(layout, launch_update);
      } else {
        launch_update(layout);
      }
    });
  }
}

#define LK_INSTANTIATE(Rule) \
  template void run_rule<Rule>(std::span<Span>, const CallScalars&, const LaunchContext&);
LK_FOR_EACH_RULE(LK_INSTANTIATE)

}  // namespace lk::cuda
