// Just enough of the CUDA runtime to compile csrc/cuda for the host. A launch runs its warps one
// after another, which is faithful because the kernels have no barrier or shared memory.
#pragma once

#include <cstdint>

#include "warp.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

// The alignment lets UBSan see a 16-byte access that would fault on a GPU.
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
template <class T>
T __ldca(const T* from) {
  return *from;
}
template <class T>
void __stwb(T* to, T value) {
  *to = value;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

inline unsigned __shfl_xor_sync(unsigned members, unsigned value, int bits) {
  if (members != ~0u) std::abort();
  return Warp::shuffle(value, bits);
}

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorNoKernelImageForDevice };
inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidConfiguration ? "invalid configuration" : "no kernel image";
}
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

// Device 0 runs the kernels, and any other is a card that they were not compiled for.
inline int current_device;
inline cudaError_t cudaSetDevice(int device) { return current_device = device, cudaSuccess; }
struct cudaFuncAttributes {};
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) {
  return current_device ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 32764);
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  if (gridDim.x == 0 || gridDim.x > INT32_MAX || blockDim.x > 1024 || blockDim.x % Warp::kLanes) {
    return cudaErrorInvalidConfiguration;
  }
  const std::function<void()> thread = [&] { kernel(arguments...); };
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (unsigned first = 0; first < blockDim.x; first += Warp::kLanes) Warp::run(first, thread);
  }
  return cudaSuccess;
}
