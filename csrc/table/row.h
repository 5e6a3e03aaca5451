// One parameter's row of the table: a fully checked span, and a cheap test that it is still valid.
#pragma once

#include <memory>

#include "../span_builder.h"
#include "python.h"

namespace lk {

// A *store* is a Python dict from parameters to entries, such as `optimizer.state`. An entry is a
// StateEntry: a dict of the parameter's tensors. A quantized tensor is itself a dict of "codes" and
// "scales".
//
// Keys gives each operand's key in a store's entries, or "" if the store does not supply it.
using Keys = std::array<std::string, kNumOperands>;
constexpr size_t kMaxStores = 2;

// Handles of an entry's tensors. The entry owns this cache and invalidates it when the entry
// changes or dies, which releases the tensors. So a row keeps no tensor alive.
struct CachedHandles {
  // Returns the entry's cache, and creates it if necessary.
  static std::shared_ptr<const CachedHandles> of(py::handle entry, const Keys& keys);

  bool invalidated = false;
  Handle operands[kNumOperands] = {};
  TensorList owned;
};

class Row {
 public:
  // Fully checks the weight and the entries' tensors in `used_streams`, and rebuilds `span`.
  // Returns the weight's handle, which must outlive `builder`.
  TensorList rebuild(SpanBuilder& builder, py::handle weight, std::span<const Keys> keys,
                     int64_t position);

  // Whether `span` is still valid, by the few checks that memory safety needs. `entries_unchanged`
  // calls no Python, so worker threads may run it while the calling thread holds the GIL.
  bool entries_unchanged() const;
  bool weight_unchanged(py::handle weight) const;

  // Borrowed pointers. Table::sync_rows refreshes them before they are dereferenced.
  PyObject* param = nullptr;
  PyTypeObject* type = nullptr;
  PyObject* entries[kMaxStores] = {};

  uint32_t group = 0, used_streams = 0, placement = 0;  // `placement` indexes Table::placements_
  bool valid = false;      // false until `rebuild`, and always for a row with a staged tensor
  bool duplicate = false;  // the parameter also has an earlier row
  bool is_parameter = false, sharded = false;

 private:
  struct Fingerprint {
    Handle tensor;
    void* data;
    int32_t dtype;
  };

  uint64_t dtype_and_device_;
  std::shared_ptr<const CachedHandles> caches_[kMaxStores];
  int fingerprint_count_;
  Fingerprint fingerprints_[kNumOperands - 2];  // all but the weight and the gradient
  std::vector<int64_t> dims_;                   // backs the sizes and strides of `weight_view`

 public:
  TensorView weight_view;  // its handle dangles after the call that built the row
  Span span;
  std::vector<MemoryRange> ranges;
};

}  // namespace lk
