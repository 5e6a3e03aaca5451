// How CUDA treats a call of an op: which devices it may mix, whether it waits, and how it rounds.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>
#include <span>

#include "aliases.h"

namespace stand_in {

using Names = std::set<std::string>;

// These take indices from the host, and upload them.
const Names kIndexing{"index", "_index_put_impl_", "_unsafe_index"};
// Like pointwise ops, these take a 0-dim tensor from the host as a plain number.
const Names kTakeHostScalars{"fill_", "masked_fill_", "index_fill_", "where", "_index_put_impl_"};
// The host needs a value from the device: the result, the result's size, or an error code.
const Names kWaiting{"_local_scalar_dense",
                     "equal",
                     "nonzero",
                     "masked_select",
                     "_unique",
                     "_unique2",
                     "unique_dim",
                     "unique_consecutive",
                     "bincount",
                     "_linalg_eigh",
                     "_linalg_svd"};
const Names kProducts{"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "convolution"};

struct Call {
  Call(const c10::OperatorHandle& op, const Stack& stack)
      : op(op),
        name(op.schema().name().substr(std::strlen("aten::"))),
        formals(op.schema().arguments()),
        args(stack.end() - formals.size(), stack.end()) {}

  bool is_foreach() const { return name.starts_with("_foreach_"); }
  bool is_written(size_t i) const {
    return formals[i].alias_info() && formals[i].alias_info()->isWrite();
  }
  bool is_indices(size_t i) const {
    return kIndexing.contains(name) && formals[i].name() == "indices";
  }

  // Calls `visit(i, tensor)` for each tensor in each argument `i`.
  template <class Visit>
  void for_each_tensor(Visit visit) const {
    for (size_t i = 0; i < args.size(); ++i) {
      map_tensors(args[i], [&](const Tensor& tensor) {
        if (tensor.defined()) visit(i, tensor);
        return tensor;
      });
    }
  }

  const c10::OperatorHandle& op;
  const std::string name;
  const std::vector<c10::Argument>& formals;
  const Stack args;
};

inline bool may_be_on_host(const Call& call, size_t i, const Tensor& tensor) {
  if (call.is_indices(i)) return true;
  if (tensor.dim() || call.is_written(i)) return false;
  return call.op.hasTag(Tag::pointwise) || call.is_foreach() ||
         kTakeHostScalars.contains(call.name) || tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

// The distinct devices of the arguments that must all be on one.
inline std::vector<Device> devices_of(const Call& call) {
  std::vector<Device> devices;
  const auto add = [&](Device device) {
    if (std::ranges::find(devices, device) == devices.end()) devices.push_back(device);
  };
  for (const IValue& arg : call.args) {
    if (arg.isDevice()) add(with_index(arg.toDevice()));
    if (arg.isStorage()) add(arg.toStorage().device());
  }
  call.for_each_tensor([&](size_t i, const Tensor& tensor) {
    if (!tensor.is_cpu() || !may_be_on_host(call, i, tensor)) add(tensor.device());
  });
  return devices;
}

inline void report_transfers(const Call& call) {
  call.for_each_tensor([&](size_t i, const Tensor& tensor) {
    if (!call.is_indices(i)) return;
    if (tensor.is_cpu()) report("upload", call.name);
    // A mask is first turned into indices, whose number the host must know.
    if (tensor.is_cpu() || tensor.element_size() == 1) wait_for_device(call.name);
  });
  const bool lacks_size = call.name == "repeat_interleave" && call.args.back().isNone();
  if (lacks_size || kWaiting.contains(call.name)) wait_for_device(call.name);
}

// Whether TF32 rounds argument `i`. It spares the term that a product is added to.
inline bool is_rounded_to_tf32(const Call& call, size_t i) {
  if (!kProducts.contains(call.name)) return false;
  const size_t first_factor = call.name.find("add") != std::string::npos;
  if (i != first_factor && i != first_factor + 1) return false;
  const auto kind = call.name == "convolution" ? Float32Op::CONV : Float32Op::MATMUL;
  return call.args[i].toTensor().scalar_type() == kFloat &&
         globalContext().float32Precision(Float32Backend::CUDA, kind) == Float32Precision::TF32;
}

// Keeps 10 of the mantissa's 23 bits.
inline Tensor rounded_to_tf32(const Tensor& tensor) {
  return tensor.contiguous().view(kInt).add(0x1000).bitwise_and(~0x1FFF).view(kFloat);
}

// Whether CUDA would find this error of a CPU kernel only in its own kernel, by an assertion.
inline bool is_device_side(const Call& call, const c10::Error& error) {
  const std::string message = error.what_without_backtrace();
  return call.name == "_assert_async" || message.find("out of bounds") != std::string::npos ||
         message.find("out of range") != std::string::npos;
}

}  // namespace stand_in
