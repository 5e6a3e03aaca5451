#include "walker.h"

#include <string>

#include "../launches.h"
#include "kernels.cuh"

namespace lk::cuda {
namespace {

// Elements for one block: enough to pay for finding its span, few enough to even out the last wave.
constexpr int kChunk = 4096, kSumChunk = 16384;

// Kernel arguments may take 32,764 bytes from CUDA 12.1 on. A launch copies all of them, so a few
// spans go in a small parcel.
constexpr int kSmallParcel = 16, kLargeParcel = (32764 - 16 - sizeof(Call)) / sizeof(Span);

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
  }
}

template <class... Parameters, class... Arguments>
void enqueue(void (*kernel)(Parameters...), int64_t blocks, int threads, const Device& device,
             const Arguments&... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(device.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <int kCapacity, class Rule>
void send(std::span<const Span> spans, const Call& call, Prepared<Rule>* prepared,
          const Device& device) {
  Parcel<kCapacity> parcel;
  parcel.call = call;
  for (size_t first = 0; first < spans.size(); first += kCapacity) {
    const int count = std::min<size_t>(kCapacity, spans.size() - first);
    std::copy_n(&spans[first], count, parcel.spans);
    enqueue(prepare<Rule, kCapacity>, (count + kWarp - 1) / kWarp, kWarp, device, parcel, count,
            prepared + first);
  }
}

__global__ void probe() {}

}  // namespace

std::string obstacle(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, probe);
  if (status == cudaSuccess) return {};
  cudaGetLastError();  // clears it
  return cudaGetErrorString(status);
}

template <template <class> class Rule>
void walk(std::span<Span> spans, const Call& call, const Device& device) {
  constexpr bool sums = kSums<Rule<float>>;
  const int chunk = sums ? kSumChunk : kChunk;
  const std::vector<Launch> launches = launches_for(spans, chunk, sums);
  check(cudaSetDevice(device.index));
  auto* slots = static_cast<Prepared<Rule<double>>*>(
      device.scratch(spans.size() * sizeof(Prepared<Rule<double>>)));  // the larger of the two
  double* partial_sums = sums ? device.partial_sums(total_blocks(launches) * kThreads) : nullptr;

  for (const Launch& launch : launches) {
    with_layout<Rule>(launch.layout, [&]<class L>(L layout) {
      using Typed = Rule<typename L::T>;
      auto* prepared = reinterpret_cast<Prepared<Typed>*>(slots + launch.first_span);
      const auto own = spans.subspan(launch.first_span, launch.spans);
      if (launch.spans <= kSmallParcel) {
        send<kSmallParcel>(own, call, prepared, device);
      } else {
        send<kLargeParcel>(own, call, prepared, device);
      }
      if (launch.blocks == 0) return;
      enqueue(update<Typed, L>, launch.blocks, kThreads, device, prepared, launch.spans, layout,
              chunk, launch.chunks, sums ? partial_sums + launch.first_block * kThreads : nullptr);
    });
  }
}

#define LK_INSTANTIATE(Rule) template void walk<Rule>(std::span<Span>, const Call&, const Device&);
LK_FOR_EACH_RULE(LK_INSTANTIATE)

}  // namespace lk::cuda
