// The checked metadata of one tensor, and error messages that name the tensor.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "span.h"
#include "tensor.h"

namespace lk {

// Prints as `argument[index]`.
struct ArgumentName {
  const char* argument;
  int64_t index = -1;
};

std::ostream& operator<<(std::ostream& out, ArgumentName name);
std::ostream& operator<<(std::ostream& out, Device device);
std::ostream& operator<<(std::ostream& out, Dims dims);

// Throws a message made of `parts`. Python sees a RuntimeError, as from torch's own ops; recent
// torch releases turn every other exception type into one anyway.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... components) {
  std::ostringstream message;
  (message << ... << components);
  throw std::runtime_error(message.str());
}

// A Tensor[] argument cannot hold None, so an empty bool tensor stands for a missing entry.
bool is_absent(Handle tensor);
bool is_strided(Handle tensor);

// Does not own the tensor: `handle`, `sizes`, `strides` and `data` are valid only while it lives.
struct TensorView {
  TensorView() = default;
  // Throws if the kernels do not support the tensor's dtype, layout or device, or if the tensor
  // reaches past its storage.
  TensorView(Handle tensor, ArgumentName name);

  // Whether two elements certainly share an address, as in an expanded tensor.
  bool overlaps_itself() const;
  bool has_strides(Dims other) const;
  // Throws unless `data` is aligned for the dtype. Streams on the CPU skip this check, because
  // memory-mapped weights may start at any byte.
  void check_alignment() const;
  const char* dtype_name() const;

  Handle handle;
  ArgumentName name;
  int32_t dtype;
  Format format;
  int components;  // 2 for complex numbers, which kernels treat as pairs of reals
  Device device;
  Dims sizes, strides;
  int64_t count = 1;     // elements
  bool dense = true;     // no gaps or overlaps, in any order of the dimensions
  char* data = nullptr;  // null for an empty tensor
};

}  // namespace lk
