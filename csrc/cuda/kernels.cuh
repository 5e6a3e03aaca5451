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

// The functions of a pack on its group, which the threads that hold kSize elements each share.
template <int kSize>
struct GroupThreads {
  static constexpr int kThreadsInGroup = kGroupSize / kSize;

  // Every thread of the warp must call this, because it shuffles.
  template <class Get>
  __device__ __forceinline__ static uint32_t largest_in_groups(Get get) {
    uint32_t x = get(0);
    LK_UNROLL
    for (int step = 1; step < kSize / 2; ++step) x = larger_halves(x, get(step));
    LK_UNROLL
    for (int bit = 1; bit < kThreadsInGroup; bit *= 2)
      x = larger_halves(x, __shfl_xor_sync(~0u, x, bit));
    return x;
  }
  __device__ __forceinline__ static uint32_t read_exponents(const uint8_t* from, int count) {
    return count ? __ldca(from) : 0;
  }
  __device__ __forceinline__ static void write_exponents(uint8_t* to, int count, uint32_t x) {
    if (count && threadIdx.x % kThreadsInGroup == 0) __stwb(to, static_cast<uint8_t>(x));
  }
};

// One step per thread, for misaligned spans and for the last elements of a span.
template <class T, int kWays>
struct TailPack : ScalarPack<T, kWays>, GroupThreads<kWays> {};

// A thread's pack (see visit.h): kSize consecutive elements of one stream, moved 16 bytes at a
// time, or 8 bytes for 8-bit codes. The pack must be complete.
//
// __ldca and __stwb are plain global-memory accesses. They are spelled out because the compiler
// cannot infer the address space of a pointer that was read from memory.
template <class T, int kSize, int kWays>
struct VectorPack : ScalarLanes<T, kSize / kWays, kWays>, GroupThreads<kSize> {
  uint32_t words[kSize * sizeof(T) / 4] = {};

  template <class Number>
  using Access = std::conditional_t<sizeof(Number) == 1, uint2, uint4>;

  template <class Number>
  __device__ __forceinline__ void read(const Number* from, int) {
    using Part = Access<Number>;
    LK_UNROLL
    for (unsigned i = 0; i < kSize * sizeof(Number) / sizeof(Part); ++i) {
      const Part part = __ldca(reinterpret_cast<const Part*>(from) + i);
      words[4 * i] = part.x, words[4 * i + 1] = part.y;
      if constexpr (sizeof part == 16) words[4 * i + 2] = part.z, words[4 * i + 3] = part.w;
    }
  }

  template <class Number>
  __device__ __forceinline__ void write(Number* to, int) const {
    using Part = Access<Number>;
    LK_UNROLL
    for (unsigned i = 0; i < kSize * sizeof(Number) / sizeof(Part); ++i) {
      Part part;
      part.x = words[4 * i], part.y = words[4 * i + 1];
      if constexpr (sizeof part == 16) part.z = words[4 * i + 2], part.w = words[4 * i + 3];
      __stwb(reinterpret_cast<Part*>(to) + i, part);
    }
  }

  LK_INLINE Values<T, kWays> reals(int step) const {
    Values<T, kWays> x;
    memcpy(&x, words + step * sizeof x / 4, sizeof x);
    return x;
  }
  LK_INLINE void set_reals(int step, Values<T, kWays> x) {
    memcpy(words + step * sizeof x / 4, &x, sizeof x);
  }
  LK_INLINE uint32_t halves(int step) const { return words[step]; }
  LK_INLINE void set_halves(int step, uint32_t x) { words[step] = x; }

  // Each hex digit of __byte_perm's selector picks a byte of its two arguments, the lowest last.
  __device__ __forceinline__ uint32_t bytes(int step) const {
    return __byte_perm(words[step / 2], 0, step % 2 ? 0x4342 : 0x4140);
  }
  __device__ __forceinline__ void set_bytes(int step, uint32_t x) {
    words[step / 2] = step % 2 ? __byte_perm(words[step / 2], x, 0x6420) : x;
  }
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
  constexpr int kWays = L::kNarrow ? 2 : 1, N = L::kNarrow ? 8 : 16 / sizeof(T);
  constexpr int kTogether = L::kHasQuantized ? kWarp : 1;  // a shuffle needs a whole warp
  double sum = 0;
  const auto add = [&](int, T term) LK_LAMBDA { sum += term; };
  for (int64_t chunk = blockIdx.x; chunk < chunks; chunk += gridDim.x) {
    const PreparedSpan<Rule> span = find_span(prepared, count, chunk);
    const int64_t begin = (chunk - span.first_chunk) * chunk_size;
    const int size = larger<int64_t>(smaller<int64_t>(span.slots - begin, chunk_size), 0);
    const int packed = layout.aligned() ? size - size % (kTogether * N) : 0;
    for (int i = threadIdx.x * N; i < packed; i += kThreads * N)
      visit<VectorPack<T, N, kWays>>(span, layout, span.cursor_at(begin + i, N), add);
    // Threads past the end stay in this loop, with no elements, if a shuffle needs them.
    const int rest = round_up(size - packed, kTogether * kWays);
    for (int i = packed + threadIdx.x * kWays; i < packed + rest; i += kThreads * kWays) {
      const int count = larger(smaller(size - i, kWays), 0);
      const Cursor cursor = L::kHasQuantized ? span.cursor_in_row(begin + i, count)
                                             : span.cursor_at(begin + i, count);
      visit<TailPack<T, kWays>>(span, layout, cursor, add);
    }
    if constexpr (!kIsReduction<Rule>) break;  // the grid has a block for every chunk
  }
  if constexpr (kIsReduction<Rule>) partial_sums[blockIdx.x * kThreads + threadIdx.x] = sum;
}

}  // namespace lk::cuda
