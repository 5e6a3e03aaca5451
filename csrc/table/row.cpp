#include "row.h"

namespace lk {
namespace {

using SharedLease = std::shared_ptr<Lease>;

void end_lease(void* pointer) {
  const std::unique_ptr<SharedLease> lease(static_cast<SharedLease*>(pointer));
  (*lease)->ended = true;
  (*lease)->owned = {};
}

}  // namespace

std::shared_ptr<const Lease> Lease::on(py::handle entry, const Keys& keys) {
  if (const py::object held = entry.attr("lease"); !held.is_none()) {
    return *py::capsule(held).get_pointer<SharedLease>();
  }
  const auto lease = std::make_shared<Lease>();
  const py::object local = host("local");
  py::list tensors;
  std::vector<int> operands;
  const auto take = [&](int s, PyObject* value) {
    if (value && is_tensor(value)) tensors.append(local(py::handle(value))), operands.push_back(s);
  };
  for (int s = 0; s < kOperands; ++s) {
    PyObject* value =
        keys[s].empty() ? nullptr : PyDict_GetItemString(entry.ptr(), keys[s].c_str());
    if (value && PyDict_Check(value) && (kCodable >> s & 1)) {
      take(s, PyDict_GetItemString(value, "codes"));
      take(scales_of(s), PyDict_GetItemString(value, "scales"));
    } else {
      take(s, value);
    }
  }
  lease->owned = borrow(tensors);
  for (size_t i = 0; i < operands.size(); ++i) lease->operands[operands[i]] = lease->owned[i];
  entry.attr("lease") = py::capsule(new SharedLease(lease), end_lease);
  return lease;
}

TensorList Row::set(Spans& spans, py::handle weight, std::span<const Keys> keys, int64_t position) {
  ready = false;
  TensorList borrowed = borrow_one(weight);
  Operand operands[kOperands] = {{borrowed[0], {"params", position}}};
  for (size_t k = 0; k < keys.size(); ++k) {
    leases_[k] = entries[k] ? Lease::on(entries[k], keys[k]) : nullptr;
    for (int s = 0; leases_[k] && s < kOperands; ++s) {
      const Handle tensor = leases_[k]->operands[s];
      if (!tensor || keys[k][s].empty() || !(uses >> s & 1)) continue;
      operands[s] = {tensor, {keys[k][s].c_str(), position}};
      if (kCodable >> s & 1)
        operands[scales_of(s)] = {leases_[k]->operands[scales_of(s)], operands[s].name};
    }
  }
  const size_t staged = spans.staged();
  claims.clear();
  span = spans.describe(operands, claims);

  lead = spans.view_of(kWeight, operands[kWeight]);
  dims_.assign(lead.sizes.begin(), lead.sizes.end());
  dims_.insert(dims_.end(), lead.strides.begin(), lead.strides.end());
  lead.sizes = Dims(dims_).first(lead.sizes.size());
  lead.strides = Dims(dims_).last(lead.sizes.size());
  if (spans.staged() != staged) return borrowed;

  kind_ = Glance(weight).kind;
  marked_ = 0;
  for (int s = kGrad + 1; s < kOperands; ++s) {
    if (const Handle tensor = operands[s].tensor) {
      marks_[marked_++] = {tensor, query(aoti_torch_get_data_ptr, tensor),
                           query(aoti_torch_get_dtype, tensor)};
    }
  }
  ready = true;
  return borrowed;
}

// Resizing a storage moves it, so an address stands for the storage's size too.
bool Row::entries_hold() const {
  for (const auto& lease : leases_) {
    if (lease && lease->ended) return false;
  }
  return std::all_of(marks_, marks_ + marked_, [](const Mark& mark) {
    void* data;
    return !aoti_torch_get_data_ptr(mark.tensor, &data) && data == mark.data &&
           query(aoti_torch_get_dtype, mark.tensor) == mark.dtype;
  });
}

// The row has no reference to the weight: torch.utils.swap_tensors refuses a tensor that has one.
bool Row::weight_holds(py::handle weight) const {
  const Glance now(weight);
  return (now.data == lead.data || lead.count == 0) && now.kind == kind_ &&
         same_dims(now.sizes, lead.sizes) && lead.has_strides(now.strides);
}

}  // namespace lk
