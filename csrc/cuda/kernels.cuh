// The two CUDA kernels. They use no barrier or shared memory, and only one kind of shuffle, so that
// the tests can run this source on the host under sanitizers.
#pragma once

#include <cuda_runtime.h>

#include <new>

#include "../visit.h"

namespace lk::cuda {

constexpr int kThreads = 128, kWarp = 32;

// Without this bound, ptxas spills registers for AnyLayout to fit a fifth block on a
// multiprocessor.
template <class L>
constexpr int kMinBlocks = L::kFixed ? 0 : 4;

// Spans are passed as kernel arguments, which needs no pinned memory and lets a CUDA graph keep a
// copy of them.
template <int kCapacity>
struct PrepareArguments {
  CallScalars call;
  Span spans[kCapacity];
};

// One thread per span increments the step count and computes the rule's coefficients.
template <class Rule, int kCapacity>
__global__ void prepare(const __grid_constant__ PrepareArguments<kCapacity> arguments, int count,
                        PreparedSpan<Rule>* prepared) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const Span& span = arguments.spans[i];
  const bool skipped = arguments.call.skipped();
  if (span.step && !skipped) *span.step += 1;
  PreparedSpan<Rule> result(span, arguments.call);
  if (skipped) result.slots = 0;
  prepared[i] = result;
}

// The threads that share one quantization group, when each thread holds N of its elements.
template <int N>
struct GroupThreads {
  static constexpr int kSize = kGroupSize / N;

  // Every thread of the warp must call this, because it shuffles.
  __device__ __forceinline__ static uint32_t largest_in_groups(const uint32_t (&lanes)[N]) {
    uint32_t x = lanes[0];
    LK_UNROLL
    for (int i = 1; i < N; ++i) x = larger(x, lanes[i]);
    LK_UNROLL
    for (int bit = 1; bit < kSize; bit *= 2) x = larger(x, __shfl_xor_sync(~0u, x, bit));
    return x;
  }
  LK_INLINE static uint32_t of_group(uint32_t x, int) { return x; }
  __device__ __forceinline__ static void write_scales(uint8_t* to, uint32_t scale) {
    if (threadIdx.x % kSize == 0) *to = scale;
  }
};

// One element per thread, for misaligned spans and for the last elements of a span.
template <class T>
struct TailPack : ScalarPack<T>, GroupThreads<1> {};

// A thread's pack (see visit.h): N consecutive elements of one stream, moved 16 bytes at a time, or
// 8 bytes for 8-bit codes. `count` must be N or 0.
//
// __ldca and __stwb are plain global-memory accesses. They are spelled out because the compiler
// cannot infer the address space of a pointer that was read from memory.
template <class T, int N>
struct VectorPack : GroupThreads<N> {
  using Real = T;
  using Word = uint32_t;
  static constexpr int kLanes = N, kGroups = 1;

  uint32_t words[N * sizeof(T) / 4];

  template <class Number>
  using Access = std::conditional_t<sizeof(Number) == 1, uint2, uint4>;

  template <class Number>
  __device__ __forceinline__ void read(const Number* from, int count) {
    using Part = Access<Number>;
    if (!count) return;
    LK_UNROLL
    for (unsigned i = 0; i < N * sizeof(Number) / sizeof(Part); ++i) {
      const Part part = __ldca(reinterpret_cast<const Part*>(from) + i);
      words[4 * i] = part.x, words[4 * i + 1] = part.y;
      if constexpr (sizeof part == 16) words[4 * i + 2] = part.z, words[4 * i + 3] = part.w;
    }
  }

  template <class Number>
  __device__ __forceinline__ void write(Number* to, int count) const {
    using Part = Access<Number>;
    if (!count) return;
    LK_UNROLL
    for (unsigned i = 0; i < N * sizeof(Number) / sizeof(Part); ++i) {
      Part part;
      part.x = words[4 * i], part.y = words[4 * i + 1];
      if constexpr (sizeof part == 16) part.z = words[4 * i + 2], part.w = words[4 * i + 3];
      __stwb(reinterpret_cast<Part*>(to) + i, part);
    }
  }

  LK_INLINE Real wide(int lane) const {
    Real value;
    memcpy(&value, words + lane * sizeof(T) / 4, sizeof value);
    return value;
  }
  LK_INLINE Word half(int lane) const { return words[lane / 2] >> 16 * (lane % 2) << 16; }
  LK_INLINE Word byte(int lane) const { return words[lane / 4] >> 8 * (lane % 4) & 0xFF; }
  LK_INLINE void set_wide(int lane, Real value) {
    memcpy(words + lane * sizeof(T) / 4, &value, sizeof value);
  }
  LK_INLINE void set_half(int lane, Word word) { words[lane / 2] |= word >> 16 << 16 * (lane % 2); }
  LK_INLINE void set_byte(int lane, Word code) { words[lane / 4] |= code << 8 * (lane % 4); }
  LK_INLINE static Word offset(int lane) { return lane; }
};

// The last span that starts at or before `chunk`, which skips empty spans.
template <class Rule>
__device__ const PreparedSpan<Rule>& find_span(const PreparedSpan<Rule>* prepared, int count,
                                               int64_t chunk) {
  while (count > 1) {
    const int half = count / 2;
    if (prepared[half].first_chunk <= chunk) prepared += half;
    count -= half;
  }
  return *prepared;
}

// Applies the rule to one chunk per block. For a reduction, blocks stride over the chunks and each
// thread writes one partial sum.
template <class Rule, class L>
__global__ void __launch_bounds__(kThreads, kMinBlocks<L>)
    update(const PreparedSpan<Rule>* __restrict__ prepared, int count, L layout, int chunk_size,
           int64_t chunks, double* partial_sums) {
  using T = typename L::T;
  constexpr int N = L::kNarrow ? 8 : 16 / sizeof(T);
  double sum = 0;
  const auto add = [&](int, T term) LK_LAMBDA { sum += term; };
  for (int64_t chunk = blockIdx.x; chunk < chunks; chunk += gridDim.x) {
    const PreparedSpan<Rule> span = find_span(prepared, count, chunk);
    const int64_t begin = (chunk - span.first_chunk) * chunk_size;
    const int64_t left = span.slots - begin;
    const int size = left < 0 ? 0 : left < chunk_size ? left : chunk_size;
    const int packed = layout.aligned() ? size - size % N : 0;
    // A shuffle needs whole warps, so threads past the end stay in the loop with no elements.
    const int end = L::kHasQuantized ? round_up(packed, kWarp * N) : packed;
    for (int i = threadIdx.x * N; i < end; i += kThreads * N) {
      visit<VectorPack<T, N>>(
          span, layout, span.cursor_at(begin + i, !L::kHasQuantized || i < packed ? N : 0), add);
    }
    const int rest = L::kHasQuantized ? round_up(size - packed, kWarp) : size - packed;
    for (int i = packed + threadIdx.x; i < packed + rest; i += kThreads) {
      const Cursor cursor =
          L::kHasQuantized ? span.cursor_in_row(begin + i, i < size) : span.cursor_at(begin + i, 1);
      visit<TailPack<T>>(span, layout, cursor, add);
    }
    if constexpr (!kIsReduction<Rule>) break;  // the grid has a block for every chunk
  }
  if constexpr (kIsReduction<Rule>) partial_sums[blockIdx.x * kThreads + threadIdx.x] = sum;
}

}  // namespace lk::cuda
