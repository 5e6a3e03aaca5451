// Use no inline library code here. This file is compiled for each instruction set, and the linker
// could keep the AVX-512 copy of a shared function for every caller.
#include "kernel.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

// An array of vectors stays in registers only if every loop over it is unrolled.
#define LK_UNROLLED _Pragma("GCC unroll 16")

namespace lk::per_sample {
namespace {

// A tile is kRows x 2 registers, which leaves a few registers for the factors.
#if defined(__AVX512F__)
constexpr cpu::Isa kIsa = cpu::Isa::kAvx512;
constexpr int kLanes = 16, kRows = 12;
#elif defined(__AVX2__)
constexpr cpu::Isa kIsa = cpu::Isa::kAvx2;
constexpr int kLanes = 8, kRows = 6;
#else
constexpr cpu::Isa kIsa = cpu::Isa::kBaseline;
constexpr int kLanes = 4, kRows = 6;
#endif
constexpr int kColumns = 2 * kLanes;
static_assert(kRowMultiple % kRows == 0 && kColumnMultiple % kColumns == 0);

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Bits = int32_t __attribute__((vector_size(4 * kLanes)));

int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

Vector load(const float* from) {
  Vector v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

void store(float* to, Vector v) { __builtin_memcpy(to, &v, sizeof v); }

// X - 0 compiles to nothing; x + 0 would change -0.
Vector broadcast(float x) { return x - Vector{}; }

Vector magnitude(Vector v) { return Vector(Bits(v) & INT32_MAX); }

Vector multiply_add(Vector a, Vector b, Vector c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// to[j * to_stride + i] = from[i * from_stride + j], for i and j below 4.
void transpose_square(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  using Four = float __attribute__((vector_size(16)));
  Four v[4];
  for (int i = 0; i < 4; ++i) __builtin_memcpy(&v[i], from + i * from_stride, sizeof(Four));
  for (int round = 0; round < 2; ++round) {
    const Four a = v[0], b = v[1], c = v[2], d = v[3];
    v[0] = __builtin_shufflevector(a, c, 0, 4, 1, 5);
    v[1] = __builtin_shufflevector(a, c, 2, 6, 3, 7);
    v[2] = __builtin_shufflevector(b, d, 0, 4, 1, 5);
    v[3] = __builtin_shufflevector(b, d, 2, 6, 3, 7);
  }
  for (int j = 0; j < 4; ++j) __builtin_memcpy(to + j * to_stride, &v[j], sizeof(Four));
}

// Copies `count` channels of one sample to panel[position][kWidth], and fills the rest with zeros.
template <int kWidth>
void pack_sample(const Factor from, const float* sample, int count, float* panel) {
  const int64_t stride = from.channel_stride;
  if (count == kWidth && stride == 1) {
    for (int64_t p = 0; p < from.positions; ++p)
      __builtin_memcpy(panel + p * kWidth, sample + from.offsets[p], kWidth * sizeof(float));
    return;
  }
  if (count < kWidth) __builtin_memset(panel, 0, from.positions * kWidth * sizeof(float));
  constexpr int64_t kPositionsPerPass = 64;  // so that this part of the panel stays in the L1 cache
  for (int64_t begin = 0; begin < from.positions; begin += kPositionsPerPass) {
    const int64_t end = smaller(begin + kPositionsPerPass, from.positions);
    const int64_t squares_end = from.contiguous ? end / 4 * 4 : begin;
    for (int c = 0; c + 4 <= count; c += 4) {
      for (int64_t p = begin; p < squares_end; p += 4)
        transpose_square(sample + c * stride + p, stride, panel + p * kWidth + c, kWidth);
    }
    for (int c = 0; c < count; ++c) {
      for (int64_t p = c < count / 4 * 4 ? squares_end : begin; p < end; ++p)
        panel[p * kWidth + c] = sample[c * stride + from.offsets[p]];
    }
  }
}

template <int kWidth>
void pack(const Factor& from, int64_t samples, int64_t channel, int count, float* panels) {
  for (int64_t n = 0; n < samples; ++n) {
    const float* sample = from.data + n * from.sample_stride + channel * from.channel_stride;
    pack_sample<kWidth>(from, sample, count, panels + n * from.positions * kWidth);
  }
}

// Forms each sample's gradient tile in registers, and adds its square or absolute value to `sums`.
template <int kHeight, int kVectors, bool kDepthwise>
void sum_powers(const Block& block, const Tap tap, const float* rows, const float* columns,
                Vector (&sums)[kHeight][kVectors]) {
  constexpr int kWidth = kVectors * kLanes, kLeftWidth = kDepthwise ? kWidth : kHeight;
  const int64_t left_step = block.left.step * kLeftWidth, right_step = block.right.step * kWidth;
  for (int64_t n = 0; n < block.samples; ++n) {
    Vector grad[kHeight][kVectors] = {};
    for (const Run* run = tap.begin; run != tap.end; ++run) {
      const float* left = rows + (n * block.left.positions + run->left) * kLeftWidth;
      const float* right = columns + (n * block.right.positions + run->right) * kWidth;
      for (int64_t p = 0; p < tap.length; ++p) {
        const float *a = left + p * left_step, *b = right + p * right_step;
        LK_UNROLLED
        for (int i = 0; i < kHeight; ++i) {
          LK_UNROLLED
          for (int j = 0; j < kVectors; ++j) {
            const Vector lhs = kDepthwise ? load(a + j * kLanes) : broadcast(a[i]);
            grad[i][j] = multiply_add(lhs, load(b + j * kLanes), grad[i][j]);
          }
        }
      }
    }
    const bool squares = block.squares;
    LK_UNROLLED
    for (int i = 0; i < kHeight; ++i) {
      LK_UNROLLED
      for (int j = 0; j < kVectors; ++j) {
        const Vector g = grad[i][j];
        sums[i][j] = squares ? multiply_add(g, g, sums[i][j]) : sums[i][j] + magnitude(g);
      }
    }
  }
}

// `total` points at the tile's top-left element. Only the first `count` columns of the tile exist.
template <int kHeight, int kVectors, bool kDepthwise>
void add_tile(const Block& block, const float* rows, const float* columns, float* total,
              int count) {
  const int64_t down = block.left.total_stride, across = block.right.total_stride;
  const float multiplier = block.multiplier;
  for (const Tap* tap = block.taps; tap != block.taps_end; ++tap) {
    float* corner = total + tap->offset;
    for (int i = 0; i < kHeight; ++i) {
      __builtin_prefetch(corner + i * down);
      __builtin_prefetch(corner + i * down + (count - 1) * across);
    }
    Vector sums[kHeight][kVectors] = {};
    sum_powers<kHeight, kVectors, kDepthwise>(block, *tap, rows, columns, sums);
    for (int i = 0; i < kHeight; ++i) {
      float* row = corner + i * down;
      if (across == 1 && count == kVectors * kLanes) {
        for (int j = 0; j < kVectors; ++j)
          store(row + j * kLanes, load(row + j * kLanes) + sums[i][j] * multiplier);
      } else {
        const float* sum = reinterpret_cast<const float*>(sums[i]);
        for (int j = 0; j < count; ++j) row[j * across] += sum[j] * multiplier;
      }
    }
  }
}

// Calls `action<height>(first row)` for each panel of rows. Only the last may have fewer than
// kRows.
template <int kHeight = kRows>
void for_each_panel(int64_t rows, auto action, int64_t row = 0) {
  for (; row + kHeight <= rows; row += kHeight) action.template operator()<kHeight>(row);
  if constexpr (kHeight > 1) for_each_panel<kHeight - 1>(rows, action, row);
}

template <int kVectors>
void add_columns(const Block& block, Scratch scratch, int64_t column, int count) {
  pack<kVectors * kLanes>(block.right, block.samples, column, count, scratch.columns);
  float* top = block.total + column * block.right.total_stride;
  if (block.depthwise) {
    pack<kVectors * kLanes>(block.left, block.samples, column, count, scratch.rows);
    return add_tile<1, kVectors, true>(block, scratch.rows, scratch.columns, top, count);
  }
  for_each_panel(block.left.channels, [&]<int kHeight>(int64_t row) {
    const float* rows = scratch.rows + row * block.samples * block.left.positions;
    float* corner = top + row * block.left.total_stride;
    add_tile<kHeight, kVectors, false>(block, rows, scratch.columns, corner, count);
  });
}

}  // namespace

template <cpu::Isa isa>
void add_block(const Block& block, Scratch scratch) {
  for_each_panel(block.depthwise ? 0 : block.left.channels, [&]<int kHeight>(int64_t row) {
    float* rows = scratch.rows + row * block.samples * block.left.positions;
    pack<kHeight>(block.left, block.samples, row, kHeight, rows);
  });
  for (int64_t column = 0; column < block.right.channels; column += kColumns) {
    const int count = smaller(block.right.channels - column, kColumns);
    (count > kLanes ? add_columns<2> : add_columns<1>)(block, scratch, column, count);
  }
}

template void add_block<kIsa>(const Block&, Scratch);

}  // namespace lk::per_sample
