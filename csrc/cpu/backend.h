// The CPU back end: runs a rule over spans, in one parallel region of torch's thread pool.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernel.h"

namespace lk::cpu {

// For a reduction, returns each span's sum. The sums depend on neither the thread count nor the
// instruction set.
template <template <class> class Rule>
std::vector<double> run_rule(std::span<const Span> spans, const CallScalars& call);

// The instruction sets that this processor runs, from the baseline up. The last is the default.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);
Isa chosen_isa();

// Returns `body.operator()<isa>()` for the instruction set that is in use.
template <class Body>
auto with_chosen_isa(Body body) {
#ifdef __x86_64__
  if (chosen_isa() == Isa::kAvx512) return body.template operator()<Isa::kAvx512>();
  if (chosen_isa() == Isa::kAvx2) return body.template operator()<Isa::kAvx2>();
#endif
  return body.template operator()<Isa::kBaseline>();
}

template <template <class> class Rule>
Kernel chosen_kernel() {
  return with_chosen_isa([]<Isa isa> { return kernel<isa, Rule>; });
}

}  // namespace lk::cpu
