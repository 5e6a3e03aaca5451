// The two CUDA kernels. They use no barrier, shuffle or shared memory, so the tests can run this
// very source on the host, one thread after another, under sanitizers.
#pragma once

#include <cuda_runtime.h>

#include <new>

#include "../visit.h"

namespace lk::cuda {

constexpr int kThreads = 128;

// Left to itself, ptxas spills the general layout to fit a fifth block on a multiprocessor.
template <class L>
constexpr int kMinBlocks = std::is_same_v<L, AnyLayout> ? 4 : 0;

// Spans travel as kernel arguments: that needs no pinned memory, and a CUDA graph keeps its own
// copy.
template <int kCapacity>
struct Parcel {
  Call call;
  Span spans[kCapacity];
};

// One thread per span counts the step and works out the coefficients, in double precision.
template <class Rule, int kCapacity>
__global__ void prepare(const __grid_constant__ Parcel<kCapacity> parcel, int count,
                        Prepared<Rule>* prepared) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const Span& span = parcel.spans[i];
  const bool skipped = parcel.call.skipped();
  if (span.step && !skipped) *span.step += 1;
  Prepared<Rule> result(span, parcel.call);
  if (skipped) result.size = 0;
  prepared[i] = result;
}

// N consecutive elements of one stream, moved 16 bytes at a time. The intrinsics are plain global
// accesses, which the compiler cannot infer for a pointer read from memory. Streaming hints lose
// 3%.
template <class T, int N>
struct Packet {
  using Real = T;
  using Word = uint32_t;
  static constexpr int kLanes = N;

  uint32_t words[N * sizeof(T) / 4];

  template <class Stored>
  __device__ __forceinline__ void read(const Stored* from) {
    LK_UNROLL
    for (unsigned i = 0; i < N * sizeof(Stored) / 16; ++i) {
      const uint4 part = __ldca(reinterpret_cast<const uint4*>(from) + i);
      words[4 * i] = part.x, words[4 * i + 1] = part.y;
      words[4 * i + 2] = part.z, words[4 * i + 3] = part.w;
    }
  }

  template <class Stored>
  __device__ __forceinline__ void write(Stored* to) const {
    LK_UNROLL
    for (unsigned i = 0; i < N * sizeof(Stored) / 16; ++i) {
      const uint4 part{words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
      __stwb(reinterpret_cast<uint4*>(to) + i, part);
    }
  }

  LK_INLINE Real wide(int lane) const {
    Real value;
    memcpy(&value, words + lane * sizeof(T) / 4, sizeof value);
    return value;
  }
  LK_INLINE void set_wide(int lane, Real value) {
    memcpy(words + lane * sizeof(T) / 4, &value, sizeof value);
  }
  LK_INLINE Word narrow(int lane) const { return words[lane / 2] >> 16 * (lane % 2) & 0xFFFF; }
  LK_INLINE void set_narrow(int lane, Word value) {
    words[lane / 2] |= (value & 0xFFFF) << 16 * (lane % 2);
  }
  LK_INLINE static Word offset(int lane) { return lane; }
};

// The last span that starts at or before `chunk`. That passes over empty ones.
template <class Rule>
__device__ const Prepared<Rule>& owner(const Prepared<Rule>* prepared, int count, int64_t chunk) {
  while (count > 1) {
    const int half = count / 2;
    if (prepared[half].first_chunk <= chunk) prepared += half;
    count -= half;
  }
  return *prepared;
}

template <class Rule, class L>
__global__ void __launch_bounds__(kThreads, kMinBlocks<L>)
    update(const Prepared<Rule>* __restrict__ prepared, int count, L layout, int chunk_size,
           int64_t chunks, double* partial_sums) {
  using T = typename L::T;
  constexpr int N = 16 / L::kNarrowest;
  double sum = 0;
  for (int64_t chunk = blockIdx.x; chunk < chunks; chunk += gridDim.x) {
    const Prepared<Rule> span = owner(prepared, count, chunk);
    const int64_t begin = (chunk - span.first_chunk) * chunk_size;
    const int64_t left = span.size - begin;
    const int size = left < 0 ? 0 : left < chunk_size ? left : chunk_size;
    const int packed = layout.aligned() ? size - size % N : 0;
    for (int i = threadIdx.x * N; i < packed; i += kThreads * N) {
      visit<Packet<T, N>>(span, layout, begin + i, sum);
    }
    for (int i = packed + threadIdx.x; i < size; i += kThreads) {
      visit<Single<T>>(span, layout, begin + i, sum);
    }
    if constexpr (!kSums<Rule>) break;  // the grid has a block for every chunk
  }
  if constexpr (kSums<Rule>) partial_sums[blockIdx.x * kThreads + threadIdx.x] = sum;
}

}  // namespace lk::cuda
