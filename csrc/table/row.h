// One parameter's row of the table: a span that was checked once, and how to tell that it holds.
#pragma once

#include <memory>

#include "../spans.h"
#include "python.h"

namespace lk {

// A store is a Python dict from parameters to entries, as an optimizer's state is. Its keys say
// what each operand is called in an entry, and are empty for those that it does not supply. An
// 8-bit stream is a dict of its "codes" and "scales".
using Keys = std::array<std::string, kOperands>;
constexpr size_t kMaxStores = 2;

// The tensors of an entry. The entry owns the lease and ends it when it changes or dies, so a row
// keeps no memory alive.
struct Lease {
  static std::shared_ptr<const Lease> on(py::handle entry, const Keys& keys);

  bool ended = false;
  Handle operands[kOperands] = {};
  TensorList owned;
};

class Row {
 public:
  // Checks the weight and the entries' tensors fully. `uses` is the set of operands to take.
  // Returns the weight, which must outlive `spans`.
  TensorList set(Spans& spans, py::handle weight, std::span<const Keys> keys, int64_t position);

  // Whether the span is still true, by the few checks that memory safety needs. The first needs no
  // GIL of its own, so other threads can run it for the one that holds it.
  bool entries_hold() const;
  bool weight_holds(py::handle weight) const;

  // These are addresses, which Table confirms before it follows them.
  PyObject* param = nullptr;
  PyTypeObject* type = nullptr;
  PyObject* entries[kMaxStores] = {};

  uint32_t group = 0, uses = 0, home = 0;
  bool ready = false;  // false from a change until `set`, and for a row that needs staging
  bool repeated = false, is_parameter = false, sharded = false;

 private:
  struct Mark {
    Handle tensor;
    void* data;
    int32_t dtype;
  };

  uint64_t kind_;
  std::shared_ptr<const Lease> leases_[kMaxStores];
  int marked_;
  Mark marks_[kOperands - 2];  // all but the weight and the gradient
  std::vector<int64_t> dims_;  // what `lead` points to

 public:
  View lead;  // the weight; its handle is not kept
  Span span;
  std::vector<Claim> claims;
};

}  // namespace lk
