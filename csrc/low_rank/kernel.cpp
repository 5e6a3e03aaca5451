// Use no inline library code here; see cpu/kernel.cpp.
#include "kernel.h"

#include "../cpu/registers.h"
#include "../storage.h"

namespace lk::low_rank {
namespace {

using cpu::Floats, cpu::kIsa, cpu::kWords;

// A tile of the result stays in registers: 24 of AVX-512's 32, and otherwise 12 of 16.
constexpr int kTileRows = kWords == 16 ? 12 : 6, kTileColumns = 2 * kWords;

template <class V>
LK_INLINE V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

LK_INLINE Floats multiply_add(float a, Floats b, Floats c) {
#if defined(__x86_64__) && !defined(__FMA__)
  return a * b + c;
#else
  return fused_multiply_add<Floats>(a - Floats{}, b, c);
#endif
}

// `right` points to the tile's first column, in the first row of a panel. The
// sizes in `ahead` are those for one round of the inner loop.
template <int kRows>
LK_INLINE void whole_tile(float* out, const float* addend, int64_t stride, const Matrix& left,
                          const float* right, Prefetch& ahead) {
  Floats sums[kRows][2];
  LK_UNROLL
  for (int i = 0; i < kRows; ++i) {
    sums[i][0] = addend ? load<Floats>(addend + i * stride) : Floats{};
    sums[i][1] = addend ? load<Floats>(addend + i * stride + kWords) : Floats{};
  }
  const float* column = left.data;
  for (int64_t k = 0; k < left.columns; ++k, column += left.column_stride, right += kPanel) {
    for (int i = 0; i < 2; ++i) {
      __builtin_prefetch(reinterpret_cast<void*>(ahead.address[i]), /*write=*/0, /*into L2*/ 2);
      ahead.address[i] += ahead.bytes[i];
    }
    const Floats first = load<Floats>(right), second = load<Floats>(right + kWords);
    LK_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const float factor = load<float>(column + i * left.row_stride);
      sums[i][0] = multiply_add(factor, first, sums[i][0]);
      sums[i][1] = multiply_add(factor, second, sums[i][1]);
    }
  }
  LK_UNROLL
  for (int i = 0; i < kRows; ++i) {
    const Floats first = sums[i][0], second = sums[i][1];
    memcpy(out + i * stride, &first, sizeof first);
    memcpy(out + i * stride + kWords, &second, sizeof second);
  }
}

// The first kRows rows of `multiply_add`'s result.
template <int kRows>
Prefetch row_of_tiles(float* out, const float* addend, Matrix left, Packed right, Prefetch ahead) {
  const int64_t width = right.columns;
  for (int64_t j = 0; j < width; j += kTileColumns) {
    const float* panel = right.data + j / kPanel * right.panel_stride + j % kPanel;
    if (j + kTileColumns <= width) {
      whole_tile<kRows>(out + j, addend ? addend + j : nullptr, width, left, panel, ahead);
      continue;
    }
    float padded[kRows][kTileColumns] = {};
    const size_t bytes = (width - j) * sizeof(float);
    for (int i = 0; addend && i < kRows; ++i) memcpy(padded[i], addend + i * width + j, bytes);
    whole_tile<kRows>(padded[0], padded[0], kTileColumns, left, panel, ahead);
    for (int i = 0; i < kRows; ++i) memcpy(out + i * width + j, padded[i], bytes);
  }
  return ahead;
}

template <int kRows, int... kFewer>
void in_tiles(float* out, const float* addend, Matrix left, Packed right, Prefetch ahead) {
  for (; left.rows >= kRows; left = left.row_range(kRows, left.rows - kRows)) {
    ahead = row_of_tiles<kRows>(out, addend, left, right, ahead);
    out += kRows * right.columns;
    if (addend) addend += kRows * right.columns;
  }
  if constexpr (sizeof...(kFewer) > 0) in_tiles<kFewer...>(out, addend, left, right, ahead);
}

template <Format kFormat>
LK_INLINE void widen_all(float* to, const uint16_t* from, int64_t count) {
  int64_t i = 0;
  for (; i + 2 * kWords <= count; i += 2 * kWords) {
    const Pair<Floats> by_parity = from_halves<Floats>(kFormat, load<cpu::Words>(from + i));
    const Pair<Floats> in_order = cpu::interleave(by_parity[0], by_parity[1]);
    memcpy(to + i, &in_order, sizeof in_order);
  }
  for (; i < count; ++i)
    to[i] = from_word<float>(kFormat, uint32_t{load<uint16_t>(from + i)} << 16);
}

}  // namespace

template <cpu::Isa isa>
void multiply_add(float* out, const float* addend, Matrix left, Packed right, Prefetch prefetch) {
  const int64_t tiles = round_up(left.rows, kTileRows) / kTileRows *
                        round_up(right.columns, kTileColumns) / kTileColumns;
  const int64_t rounds = larger<int64_t>(tiles * left.columns, 1);
  for (int i = 0; i < 2; ++i) {
    if (!prefetch.bytes[i]) prefetch.address[i] = reinterpret_cast<uintptr_t>(out);
    prefetch.bytes[i] = round_up(prefetch.bytes[i], rounds) / rounds;
  }
  in_tiles<kTileRows, 4, 1>(out, addend, left, right, prefetch);
}

template <cpu::Isa isa>
void widen(float* to, const void* from, Format format, int64_t count) {
  if (format == kFloat32) memcpy(to, from, count * sizeof(float));
  if (format == kBFloat16) widen_all<kBFloat16>(to, static_cast<const uint16_t*>(from), count);
  if (format == kFloat16) widen_all<kFloat16>(to, static_cast<const uint16_t*>(from), count);
}

template <cpu::Isa isa>
void narrow(void* to, const float* from, int64_t count) {
  const auto rounded = []<class Word, class Real>(Word, Real x) LK_LAMBDA {
    return round_to_even(to_word<Word>(kBFloat16, with_plain_nan<Word>(x)));
  };
  int64_t i = 0;
  for (; i + 2 * kWords <= count; i += 2 * kWords) {
    const Pair<Floats> x =
        cpu::deinterleave(load<Floats>(from + i), load<Floats>(from + i + kWords));
    const cpu::Words halves = join(rounded(cpu::Words{}, x[0]), rounded(cpu::Words{}, x[1]));
    memcpy(static_cast<char*>(to) + 2 * i, &halves, sizeof halves);
  }
  for (; i < count; ++i) {
    const uint16_t half = rounded(uint32_t{}, load<float>(from + i)) >> 16;
    memcpy(static_cast<char*>(to) + 2 * i, &half, sizeof half);
  }
}

template void multiply_add<kIsa>(float*, const float*, Matrix, Packed, Prefetch);
template void narrow<kIsa>(void*, const float*, int64_t);
template void widen<kIsa>(float*, const void*, Format, int64_t);

}  // namespace lk::low_rank
