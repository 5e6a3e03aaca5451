// The sum over samples of a power of their weight gradients, for one block of one weight:
//
//   total[i, j, tap] += weight * sum_n |sum_p left[n, i, p] * right[n, j, p']| ** power
//
// where each tap of a convolution has its own pairs of positions (p, p'). A linear layer has one
// tap, with p' = p. kernel.cpp is compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "../cpu/kernel.h"

namespace lk::powers {

// Every instruction set's tile divides these.
constexpr int64_t kRowMultiple = 12, kColumnMultiple = 32;

// Indexed by [sample, channel, position]. Strides and offsets count floats.
struct Operand {
  const float* data;
  int64_t channels, positions;
  int64_t sample_stride, channel_stride;
  const int64_t* offsets;  // of each position
  bool contiguous;         // whether those are 0, 1, 2 and so on
  int64_t step;            // in positions, from one pair of a run to the next
  int64_t total_stride;    // of the dimension of `total` that these channels index
};

// The first pair of positions in one line of an image.
struct Run {
  int64_t left, right;
};

// Pairs that would read padding are in no run, so they cost nothing.
struct Tap {
  const Run *begin, *end;
  int64_t length;  // of every run, in pairs: at least 1
  int64_t offset;  // in `total`
};

struct Block {
  float* total;
  Operand left, right;
  int64_t samples;
  const Tap *taps, *taps_end;
  bool depthwise;  // `total` has one row, and its column j takes channel j of both operands
  bool squares;    // or else takes absolute values
  float weight;
};

// `columns` holds kColumnMultiple channels of `right`. `rows` holds all of `left`, or, if the block
// is depthwise, as many channels as `columns`.
struct Scratch {
  float *rows, *columns;
};

// An element's arithmetic does not depend on where it lies in the block.
template <cpu::Isa isa>
void add_block(const Block& block, Scratch scratch);

}  // namespace lk::powers
