// Calls the Triton back end, which is written in Python: lifelong_kernels/triton.
#pragma once

#include <functional>
#include <span>

#include "span.h"

namespace lk::triton {

// `device` is a CUDA index, or -1 for the CPU under Triton's interpreter. `allocate_partial_sums`
// is empty unless the rule is a reduction.
void run_rule(const char* rule, std::span<Span> spans, const CallScalars& call, int device,
              const std::function<double*(int64_t count)>& allocate_partial_sums);

}  // namespace lk::triton
