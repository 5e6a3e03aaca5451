#include "row.h"

namespace lk {
namespace {

using SharedHandles = std::shared_ptr<CachedHandles>;

void invalidate(void* pointer) {
  const std::unique_ptr<SharedHandles> cache(static_cast<SharedHandles*>(pointer));
  (*cache)->invalidated = true;
  (*cache)->owned = {};
}

}  // namespace

std::shared_ptr<const CachedHandles> CachedHandles::of(py::handle entry, const Keys& keys) {
  if (const py::object existing = entry.attr("cached_handles"); !existing.is_none()) {
    return *py::capsule(existing).get_pointer<SharedHandles>();
  }
  const auto cache = std::make_shared<CachedHandles>();
  const py::object local = python_callback("local_shard");
  py::list tensors;
  std::vector<int> operands;
  const auto add_operand = [&](int s, PyObject* value) {
    if (value && is_tensor(value)) tensors.append(local(py::handle(value))), operands.push_back(s);
  };
  for (int s = 0; s < kNumOperands; ++s) {
    PyObject* value =
        keys[s].empty() ? nullptr : PyDict_GetItemString(entry.ptr(), keys[s].c_str());
    if (value && PyDict_Check(value) && (kQuantizable >> s & 1)) {
      add_operand(s, PyDict_GetItemString(value, "codes"));
      add_operand(scale_stream(s), PyDict_GetItemString(value, "scales"));
    } else {
      add_operand(s, value);
    }
  }
  cache->owned = handles_of(tensors);
  for (size_t i = 0; i < operands.size(); ++i) cache->operands[operands[i]] = cache->owned[i];
  entry.attr("cached_handles") = py::capsule(new SharedHandles(cache), invalidate);
  return cache;
}

TensorList Row::rebuild(SpanBuilder& builder, py::handle weight, std::span<const Keys> keys,
                        int64_t position) {
  valid = false;
  TensorList keep_alive = handle_of(weight);
  Operand operands[kNumOperands] = {{keep_alive[0], {"params", position}}};
  for (size_t k = 0; k < keys.size(); ++k) {
    caches_[k] = entries[k] ? CachedHandles::of(entries[k], keys[k]) : nullptr;
    for (int s = 0; caches_[k] && s < kNumOperands; ++s) {
      const Handle tensor = caches_[k]->operands[s];
      if (!tensor || keys[k][s].empty() || !(used_streams >> s & 1)) continue;
      operands[s] = {tensor, {keys[k][s].c_str(), position}};
      if (kQuantizable >> s & 1)
        operands[scale_stream(s)] = {caches_[k]->operands[scale_stream(s)], operands[s].name};
    }
  }
  const size_t staged = builder.staged_count();
  ranges.clear();
  span = builder.build(operands, ranges);

  weight_view = builder.view_of(kWeight, operands[kWeight]);
  dims_.assign(weight_view.sizes.begin(), weight_view.sizes.end());
  dims_.insert(dims_.end(), weight_view.strides.begin(), weight_view.strides.end());
  weight_view.sizes = Dims(dims_).first(weight_view.sizes.size());
  weight_view.strides = Dims(dims_).last(weight_view.sizes.size());
  if (builder.staged_count() != staged) return keep_alive;

  dtype_and_device_ = TensorMeta(weight).dtype_and_device;
  fingerprint_count_ = 0;
  for (int s = kGrad + 1; s < kNumOperands; ++s) {
    if (const Handle tensor = operands[s].tensor) {
      fingerprints_[fingerprint_count_++] = {tensor, query(aoti_torch_get_data_ptr, tensor),
                                             query(aoti_torch_get_dtype, tensor)};
    }
  }
  valid = true;
  return keep_alive;
}

// Resizing a storage moves its memory, so an unchanged address also shows an unchanged size.
bool Row::entries_unchanged() const {
  for (const auto& cache : caches_) {
    if (cache && cache->invalidated) return false;
  }
  return std::all_of(
      fingerprints_, fingerprints_ + fingerprint_count_, [](const Fingerprint& fingerprint) {
        void* data;
        return !aoti_torch_get_data_ptr(fingerprint.tensor, &data) && data == fingerprint.data &&
               query(aoti_torch_get_dtype, fingerprint.tensor) == fingerprint.dtype;
      });
}

// The row holds no reference to the weight, because torch.utils.swap_tensors refuses a tensor that
// is referenced elsewhere.
bool Row::weight_unchanged(py::handle weight) const {
  const TensorMeta now(weight);
  return (now.data == weight_view.data || weight_view.count == 0) &&
         now.dtype_and_device == dtype_and_device_ && same_dims(now.sizes, weight_view.sizes) &&
         weight_view.has_strides(now.strides);
}

}  // namespace lk
