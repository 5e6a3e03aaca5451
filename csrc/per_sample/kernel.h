// Accumulates squared or absolute per-sample weight gradients, for one block of one weight:
//
//   total[i, j, tap] += multiplier * sum_n |sum_p left[n, i, p] * right[n, j, p']| ** power
//
// `left` and `right` are the factors of the gradient: a layer's output gradient and its input, in
// either order. A *tap* is one position in a convolution's filter, and pairs each position p with
// its own p'. A linear layer has one tap, with p' = p.
//
// This is a blocked matrix product in the usual style: factors are packed into contiguous panels,
// and each tile of `total` is formed in registers. kernel.cpp is compiled once for each instruction
// set.
#pragma once

#include <cstdint>

#include "../cpu/kernel.h"

namespace lk::per_sample {

// The tile height and width of every instruction set divide these.
constexpr int64_t kRowMultiple = 12, kColumnMultiple = 32;

// Indexed by [sample, channel, position]. Strides and offsets count floats.
struct Factor {
  const float* data;
  int64_t channels, positions;
  int64_t sample_stride, channel_stride;
  const int64_t* offsets;  // of each position
  bool contiguous;         // whether the offsets are 0, 1, 2 and so on
  int64_t step;            // in positions, from one pair of a run to the next
  int64_t total_stride;    // of the dimension of `total` that these channels index
};

// A *run* is the evenly spaced pairs (p, p') in one line of an image. This is its first pair.
struct Run {
  int64_t left, right;
};

// The runs of one tap. Pairs that would read padding are left out, so they cost nothing.
struct Tap {
  const Run *begin, *end;
  int64_t length;  // of every run, in pairs: at least 1
  int64_t offset;  // in `total`
};

struct Block {
  float* total;
  Factor left, right;
  int64_t samples;
  const Tap *taps, *taps_end;
  bool depthwise;  // `total` has one row, and its column j takes channel j of both operands
  bool squares;    // true for power 2, false for power 1
  float multiplier;
};

// Memory for packed panels. `columns` holds kColumnMultiple channels of `right`. `rows` holds all
// of `left`, or, if the block is depthwise, as many channels as `columns`.
struct Scratch {
  float *rows, *columns;
};

// Adds a block to `total`. An element's result does not depend on its position in the block.
template <cpu::Isa isa>
void add_block(const Block& block, Scratch scratch);

}  // namespace lk::per_sample
