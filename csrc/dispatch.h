// Sends checked spans to the CPU, CUDA or Triton back end.
#pragma once

#include <optional>
#include <string>

#include "rule_info.h"
#include "tensor.h"

namespace lk {

// Why the CUDA kernels cannot run on a device. Empty if they can.
std::string cuda_unavailable_reason(int device_index);

// Resolves the `backend` argument. Throws if it is unknown, or cannot run on `device`.
bool uses_triton(std::string_view backend, Device device);

enum class Sum { kTotal, kPerSpan };

// Runs a rule, and may reorder `spans`. For a reduction, returns a float64 tensor: 0-dim for
// kTotal, or with one element per span for kPerSpan.
std::optional<Tensor> run_rule(const RuleInfo& rule, std::span<Span> spans, const CallScalars& call,
                               Device device, std::string_view backend, Sum sum = Sum::kTotal);

}  // namespace lk
