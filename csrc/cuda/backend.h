// The CUDA back end: runs a rule over spans, with no host synchronization.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "../span.h"

namespace lk::cuda {

struct LaunchContext {
  int device_index;
  void* cuda_stream;
  // Both allocators return device memory that stays valid for the work queued on `cuda_stream`.
  std::function<void*(int64_t bytes)> allocate_scratch;
  std::function<double*(int64_t count)> allocate_partial_sums;  // summed by the caller
};

// Why these kernels cannot run on a device, such as a driver older than their runtime or a card
// that they were not compiled for. Empty if they can.
std::string unavailable_reason(int device);

template <template <class> class Rule>
void run_rule(std::span<Span> spans, const CallScalars& call, const LaunchContext& context);

}  // namespace lk::cuda
