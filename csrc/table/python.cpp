#include "python.h"

// DLPack is a C standard with a stable layout, but torch guards every header outside its own ABI.
#pragma push_macro("TORCH_TARGET_VERSION")
#undef TORCH_TARGET_VERSION
#include <ATen/dlpack.h>
#pragma pop_macro("TORCH_TARGET_VERSION")

#include <optional>

#include "../tensor_view.h"

namespace lk {
namespace {

// The dispatcher converts between Python tensors and stable-ABI handles when it calls an op. Two
// internal ops exist only for that: `_lend` stores its argument in `incoming`, and `_take` returns
// `outgoing`.
thread_local std::optional<TensorList> incoming;
thread_local std::optional<Tensor> outgoing;

void receive_from_python(StableIValue* stack, uint64_t, uint64_t) {
  incoming.emplace(reinterpret_cast<StableListHandle>(stack[0]));
}

Tensor send_to_python() {
  if (!outgoing) fail("lifelong_kernels::_take is internal, and cannot be called directly");
  return *std::exchange(outgoing, std::nullopt);
}

py::handle op(const char* name) {
  const py::object ops = py::module_::import("torch").attr("ops").attr("lifelong_kernels");
  return py::object(ops.attr(name).attr("default")).release();
}

py::handle tensor_type() {
  static py::handle type;
  if (!type) type = py::object(py::module_::import("torch").attr("Tensor")).release();
  return type;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(lifelong_kernels, m) {
  m.def("_lend(Tensor[] tensors) -> ()");
  m.def("_take() -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(lifelong_kernels, CompositeExplicitAutograd, m) {
  m.impl("_lend", receive_from_python);
  m.impl("_take", TORCH_BOX(send_to_python));
}

// The function-local statics here are assigned under the GIL and have no initializer. C++ guards an
// initializer with a lock, which could deadlock if the initializer released the GIL.

TensorList handles_of(const py::list& tensors) {
  if (tensors.empty()) return {};
  static py::handle call;
  if (!call) call = op("_lend");
  incoming.reset();
  call(tensors);
  if (!incoming)
    fail(
        "the kernels cannot reach the memory of a fake tensor or a wrapper subclass; "
        "pass plain tensors or DTensors");
  return *std::exchange(incoming, std::nullopt);
}

TensorList handle_of(py::handle tensor) {
  py::list list;
  list.append(tensor);
  return handles_of(list);
}

py::object to_python(Tensor tensor) {
  static py::handle call;
  if (!call) call = op("_take");
  outgoing = std::move(tensor);
  return call();
}

bool is_tensor(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type().ptr()));
}

TensorMeta::TensorMeta(py::handle tensor) {
  static const DLPackExchangeAPI* api;
  if (!api) api = py::capsule(tensor_type().attr("__dlpack_c_exchange_api__"));
  DLTensor seen;
  if (api->dltensor_from_py_object_no_sync(tensor.ptr(), &seen)) {
    PyErr_Clear();
    return;
  }
  data = static_cast<const char*>(seen.data) + seen.byte_offset;
  dtype_and_device = uint64_t(seen.device.device_id) << 32 | seen.device.device_type << 16 |
                     seen.dtype.code << 8 | seen.dtype.bits;
  sizes = {seen.shape, size_t(seen.ndim)};
  strides = {seen.strides, size_t(seen.ndim)};
}

py::object python_callback(const char* function) {
  static py::handle module;
  if (!module) module = py::module_::import("lifelong_kernels._native.table").release();
  return module.attr(function);
}

}  // namespace lk
