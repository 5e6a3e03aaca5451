// The CPU walker: any rule over any spans, in one parallel region of torch's thread pool.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "../span.h"

namespace lk::cpu {

// Returns each span's sum, if the rule has one. It depends on neither thread count nor instruction
// set.
template <template <class> class Rule>
std::vector<double> walk(std::span<const Span> spans, const Call& call);

// The instruction sets that this processor runs, from the baseline up. The last is the default.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);

}  // namespace lk::cpu
