// The CUDA walker: any rule over any spans, with no host sync.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "../span.h"

namespace lk::cuda {

struct Device {
  int index;
  void* stream;
  // Both return device memory that stays valid for the work queued on `stream`.
  std::function<void*(int64_t bytes)> scratch;
  std::function<double*(int64_t count)> partial_sums;  // the caller adds them up
};

// Why these kernels cannot run on a device, such as a driver older than their runtime or a card
// that they were not compiled for. Empty if they can.
std::string obstacle(int device);

template <template <class> class Rule>
void walk(std::span<Span> spans, const Call& call, const Device& device);

}  // namespace lk::cuda
