// The CPU back end: runs a rule over spans, in one parallel region of torch's thread pool.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "../span.h"

namespace lk::cpu {

// For a reduction, returns each span's sum. The sums depend on neither the thread count nor the
// instruction set.
template <template <class> class Rule>
std::vector<double> run_rule(std::span<const Span> spans, const CallScalars& call);

// The instruction sets that this processor runs, from the baseline up. The last is the default.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);

}  // namespace lk::cpu
