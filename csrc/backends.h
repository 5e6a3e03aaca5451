// Takes checked spans to the walker for their device and back end.
#pragma once

#include <optional>
#include <string>

#include "catalog.h"
#include "tensor.h"

namespace lk {

// Why the CUDA kernels cannot run on a device. Empty if they can.
std::string cuda_obstacle(int device);

// Refuses a back end that is unknown, or that cannot run there.
bool uses_triton(std::string_view backend, Place place);

enum class Sum { kTotal, kEach };

// Runs a rule, and may reorder `spans`. If the rule sums, returns a float64 tensor: 0-dim for the
// total, or with an element for each span.
std::optional<Tensor> walk(const RuleInfo& rule, std::span<Span> spans, const Call& call,
                           Place place, std::string_view backend, Sum sum = Sum::kTotal);

}  // namespace lk
