// The CPU's inner loop. kernel.cpp is compiled once for each instruction set.
#pragma once

#include "../span.h"

namespace lk::cpu {

enum class Isa { kBaseline, kAvx2, kAvx512 };

// Runs a rule over the slots [begin, end) of a span, and returns its sum if it has one.
template <Isa isa, template <class> class Rule>
double kernel(const Span& span, const Call& call, int64_t begin, int64_t end);

}  // namespace lk::cpu
