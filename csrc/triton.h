// The way from an op to the Triton walker, which is Python: lifelong_kernels/triton.
#pragma once

#include <functional>
#include <span>

#include "span.h"

namespace lk::triton {

// `device` is a CUDA index, or -1 for the CPU under Triton's interpreter. `partial_sums` is empty
// for a rule that has no sum.
void walk(const char* rule, std::span<Span> spans, const Call& call, int device,
          const std::function<double*(int64_t count)>& partial_sums);

}  // namespace lk::triton
