// CPU tensors that share the memory of one op's device tensors, so that a CPU kernel can run it.
#pragma once

#include "runtime.h"

namespace stand_in {

// `value` with `change` applied to each tensor in it.
template <class Change>
IValue map_tensors(const IValue& value, Change change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

// Kernels compare their arguments by identity, so each tensor and each storage has only one alias.
class Aliases {
 public:
  explicit Aliases(Device device) : device_(device) {}

  Storage on_host(const Storage& storage) {
    for (const auto& [original, alias] : storages_) {
      if (original.is_alias_of(storage)) return alias;
    }
    const Storage alias({}, storage.nbytes(), borrowed(storage), c10::GetCPUAllocator(),
                        storage.resizable());
    return storages_.emplace_back(storage, alias).second;
  }

  Tensor on_host(const Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
    for (const auto& [original, alias] : tensors_) {
      if (original.is_same(tensor)) return alias;
    }
    const Tensor alias = view_of(on_host(tensor.storage()), DispatchKey::CPU, tensor);
    return tensors_.emplace_back(tensor, alias).second;
  }

  // A kernel's result as a device tensor.
  Tensor on_device(const Tensor& result) {
    if (!result.defined()) return result;
    for (const auto& [original, alias] : tensors_) {
      if (alias.is_same(result)) return original;
    }
    return view_of(on_device(result.storage()), kKey, result);
  }

  // Repeats on the device tensors what `resize_`, `set_` or `out=` has done to their aliases.
  void write_back() {
    for (const auto& [original, alias] : storages_) {
      if (original.data() != alias.data()) take_memory(original, alias);
    }
    for (const auto& [original, alias] : tensors_) {
      const Storage storage = on_device(alias.storage());
      if (!storage.is_alias_of(original.storage())) {
        original.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      }
      if (original.sizes() != alias.sizes() || original.strides() != alias.strides() ||
          original.storage_offset() != alias.storage_offset()) {
        copy_geometry(original, alias);
      }
    }
  }

 private:
  static DataPtr borrowed(const Storage& owner) { return {const_cast<void*>(owner.data()), kCPU}; }

  static void copy_geometry(const Tensor& target, const Tensor& like) {
    target.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                        like.storage_offset());
  }

  static Tensor view_of(Storage storage, DispatchKey key, const Tensor& like) {
    const Tensor view =
        at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
    copy_geometry(view, like);
    view._set_conj(like.is_conj());
    view._set_neg(like.is_neg());
    return view;
  }

  // Makes `owner` the owner of the memory that a kernel has allocated for `alias`.
  static void take_memory(const Storage& owner, const Storage& alias) {
    DataPtr data = alias.set_data_ptr(borrowed(alias));
    data.unsafe_set_device(owner.device());
    owner.set_data_ptr_noswap(std::move(data));
    owner.set_nbytes(alias.nbytes());
  }

  Storage on_device(const Storage& result) {
    for (const auto& [original, alias] : storages_) {
      if (alias.is_alias_of(result)) return original;
    }
    const Storage owner({}, 0, DataPtr(nullptr, device_), &allocator, /*resizable=*/true);
    take_memory(owner, result);
    return storages_.emplace_back(owner, result).first;
  }

  Device device_;
  std::vector<std::pair<Storage, Storage>> storages_;  // each on the device, and its alias
  std::vector<std::pair<Tensor, Tensor>> tensors_;
};

}  // namespace stand_in
