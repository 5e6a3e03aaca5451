// What the kernels need to know of one tensor, read once, and the errors that name it.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "span.h"
#include "tensor.h"

namespace lk {

// Prints as `argument[index]`.
struct Name {
  const char* argument;
  int64_t index = -1;
};

std::ostream& operator<<(std::ostream& out, Name name);
std::ostream& operator<<(std::ostream& out, Place place);
std::ostream& operator<<(std::ostream& out, Dims dims);

// A RuntimeError in Python, as from torch's own ops. Recent releases turn any other type into one.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

// A list cannot hold None, so an empty bool tensor stands for a missing entry.
bool is_absent(Handle tensor);
bool is_strided(Handle tensor);

struct View {
  View() = default;
  // Refuses a tensor of a dtype that no stream takes, or one that reaches past its storage.
  View(Handle tensor, Name name);

  // Whether two elements certainly share an address, as in an expanded tensor.
  bool repeats() const;
  bool has_strides(Dims other) const;
  // The CPU's streams need none, since weights that are mapped from a file may start anywhere.
  void check_alignment() const;
  const char* dtype_name() const;

  Handle handle;
  Name name;
  int32_t dtype;
  Format format;
  int parts;  // 2 for complex numbers, which are walked as pairs of reals
  Place place;
  Dims sizes, strides;
  int64_t count = 1;     // elements
  bool dense = true;     // they fill a block of memory, in any order of the dimensions
  char* data = nullptr;  // null if there are none
};

}  // namespace lk
