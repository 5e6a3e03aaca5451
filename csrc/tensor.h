// Tensors through torch's stable C interface, which is the same in every release since 2.10.
//
// torch::stable::Tensor allocates a shared_ptr per tensor. With a thousand tensors in a call that
// is a third of the host time, so lists are kept as raw handles.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

namespace lk {

using torch::stable::Tensor;
using Handle = AtenTensorHandle;

// Calls one of the stable ABI's getters, and returns its result or throws.
template <class T, class Subject>
T query(AOTITorchError (*getter)(Subject, T*), Subject subject) {
  T value;
  TORCH_ERROR_CODE_CHECK(getter(subject, &value));
  return value;
}

struct Device {
  int32_t type, index;

  static Device of(Handle tensor) {
    return {query(aoti_torch_get_device_type, tensor), query(aoti_torch_get_device_index, tensor)};
  }
  bool is_cpu() const { return type == aoti_torch_device_type_cpu(); }
  bool is_cuda() const { return type == aoti_torch_device_type_cuda(); }
  bool operator==(const Device& other) const {
    return type == other.type && (index == other.index || is_cpu());
  }
};

using Dims = std::span<const int64_t>;

// std::ranges::equal calls memcmp, which costs more than a tensor's few dimensions.
inline bool same_dims(Dims a, Dims b) {
  return std::ranges::equal(a, b, [](int64_t x, int64_t y) { return x == y; });
}

inline Tensor empty(Dims sizes, Dims strides, int32_t dtype, Device device) {
  Handle handle;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype, device.type,
                               device.index, &handle)) {
    throw std::runtime_error("could not allocate scratch memory: the device is out of memory");
  }
  return Tensor(handle);
}

inline Tensor empty(int64_t count, int32_t dtype, Device device) {
  const int64_t stride = 1;
  return empty({&count, 1}, {&stride, 1}, dtype, device);
}

// Owns the handles of a Tensor[] argument.
class TensorList {
 public:
  explicit TensorList(StableListHandle list) : handles_(query(torch_list_size, list)) {
    for (size_t i = 0; i < handles_.size(); ++i) {
      StableIValue item;
      TORCH_ERROR_CODE_CHECK(torch_list_get_item(list, i, &item));
      handles_[i] = reinterpret_cast<Handle>(item);
    }
    torch_delete_list(list);
  }
  TensorList() = default;
  TensorList& operator=(TensorList other) noexcept { return handles_.swap(other.handles_), *this; }
  TensorList(TensorList&& other) noexcept : handles_(std::exchange(other.handles_, {})) {}
  ~TensorList() {
    for (Handle handle : handles_) aoti_torch_delete_tensor_object(handle);
  }

  size_t size() const { return handles_.size(); }
  Handle operator[](size_t i) const { return handles_[i]; }

 private:
  std::vector<Handle> handles_;
};

}  // namespace lk

// Teaches TORCH_BOX to unbox a TensorList.
template <>
struct torch::stable::detail::ToImpl<lk::TensorList> {
  static lk::TensorList call(StableIValue value, uint64_t, bool) {
    return lk::TensorList(reinterpret_cast<StableListHandle>(value));
  }
};
