// Low-rank terms on the CPU: projecting a weight, and the step that is fused with the projection.
//
// A weight is a stack of matrices W, which has several for a mixture of experts. Its term is
// sum_i importance_i * |V W_i - anchor_i|^2 over the rows i, where the rows of V are *directions*.
#pragma once

#include <span>

#include "../cpu/backend.h"
#include "../tensor_view.h"
#include "kernel.h"

namespace lk::low_rank {

// A float32 tensor of three dimensions on the CPU.
struct Stack {
  Stack() = default;
  Stack(Handle tensor, const char* name);  // throws for any other tensor

  Matrix operator[](int64_t index) const;

  int64_t count = 0, stride = 0;
  Matrix first = {};
};

// out = weight @ directions.mT. `weight` or its transpose must be contiguous, and `out` too.
void project(Handle weight, Handle directions, Handle out);

// A span whose gradient gets `coefficients @ right` added. Without an importance, `left` holds the
// coefficients. With one, `left` is the anchor and `right` the directions, and the coefficients are
// factor * importance * (W @ right.mT - left). Each column of `importance` serves an equal share of
// the directions.
struct Step {
  Span span;
  Stack left, right, importance;
  float factor;

  void check() const;  // throws unless the shapes agree
};

// Each tile of rows is projected, gets its gradient, and is updated while it is in cache. The
// spans' gradients are not written.
void run_steps(cpu::Kernel rule, std::span<const Step> steps, const CallScalars& call);

}  // namespace lk::low_rank
