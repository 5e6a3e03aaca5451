// The float32 matrix product behind low-rank terms. kernel.cpp is compiled once for each
// instruction set.
//
// BLAS is not used. Its rounding depends on shapes and threads, whereas a projection must give the
// same bits at every call: only then is the penalty's gradient exactly zero at the anchor. Here
// each element is one chain of multiply-adds, in the order of the inner index.
#pragma once

#include "../cpu/kernel.h"

namespace lk::low_rank {

constexpr int64_t kPanel = 32;        // the columns in one panel of a packed matrix
constexpr int64_t kRowMultiple = 12;  // the height of every instruction set's tile divides this

// Strides count elements.
struct Matrix {
  const float* data;
  int64_t rows, columns, row_stride, column_stride;

  LK_INLINE Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  LK_INLINE Matrix row_range(int64_t first, int64_t count) const {
    return {data + first * row_stride, count, columns, row_stride, column_stride};
  }
};

// A matrix as [panel][row][kPanel], with zeros after its last column.
struct Packed {
  const float* data;
  int64_t columns, panel_stride;

  LK_INLINE Packed from_row(int64_t first) const {
    return {data + first * kPanel, columns, panel_stride};
  }
};

// Two ranges of memory that a product fetches into the cache, evenly over its run. Without that, a
// step's arithmetic and its memory traffic would take turns.
struct Prefetch {
  uintptr_t address[2] = {};
  int64_t bytes[2] = {};
};

// out = addend + left @ right. `out` and `addend` are contiguous, and may be the same memory.
// A null `addend` stands for zeros.
template <cpu::Isa isa>
void multiply_add(float* out, const float* addend, Matrix left, Packed right, Prefetch prefetch);

// Copies float32, bfloat16 or float16 numbers as float32.
template <cpu::Isa isa>
void widen(float* to, const void* from, Format format, int64_t count);

// Rounds to the nearest bfloat16. `to` may be `from`.
template <cpu::Isa isa>
void narrow(void* to, const float* from, int64_t count);

}  // namespace lk::low_rank
