// The CPU's inner loop. kernel.cpp is compiled once for each instruction set.
#pragma once

#include "../span.h"

namespace lk::cpu {

enum class Isa { kBaseline, kAvx2, kAvx512 };

// Runs a rule over the slots [begin, end) of a span. For a reduction, returns the sum.
template <Isa isa, template <class> class Rule>
double kernel(const Span& span, const CallScalars& call, int64_t begin, int64_t end);
using Kernel = double (*)(const Span&, const CallScalars&, int64_t, int64_t);

}  // namespace lk::cpu
