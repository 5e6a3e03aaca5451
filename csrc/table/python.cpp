#include "python.h"

// DLPack is a C standard with a stable layout, but torch guards every header outside its own ABI.
#pragma push_macro("TORCH_TARGET_VERSION")
#undef TORCH_TARGET_VERSION
#include <ATen/dlpack.h>
#pragma pop_macro("TORCH_TARGET_VERSION")

#include <optional>

#include "../view.h"

namespace lk {
namespace {

// What is on its way through one of the two ops below.
thread_local std::optional<TensorList> lent;
thread_local std::optional<Tensor> offered;

void lend(StableIValue* stack, uint64_t, uint64_t) {
  lent.emplace(reinterpret_cast<StableListHandle>(stack[0]));
}

Tensor take() {
  if (!offered) refuse("this op is internal");
  return *std::exchange(offered, std::nullopt);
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
  m.impl("_lend", lend);
  m.impl("_take", TORCH_BOX(take));
}

// The statics here are set under the GIL. A guarded initializer that lets go of it could deadlock.

TensorList borrow(const py::list& tensors) {
  if (tensors.empty()) return {};
  static py::handle call;
  if (!call) call = op("_lend");
  lent.reset();
  call(tensors);
  if (!lent) refuse("these tensors have no memory of their own, as fake or wrapped ones do not");
  return *std::exchange(lent, std::nullopt);
}

TensorList borrow_one(py::handle tensor) {
  py::list list;
  list.append(tensor);
  return borrow(list);
}

py::object to_python(Tensor tensor) {
  static py::handle call;
  if (!call) call = op("_take");
  offered = std::move(tensor);
  return call();
}

bool is_tensor(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type().ptr()));
}

Glance::Glance(py::handle tensor) {
  static const DLPackExchangeAPI* api;
  if (!api) api = py::capsule(tensor_type().attr("__dlpack_c_exchange_api__"));
  DLTensor seen;
  if (api->dltensor_from_py_object_no_sync(tensor.ptr(), &seen)) {
    PyErr_Clear();
    return;
  }
  data = static_cast<const char*>(seen.data) + seen.byte_offset;
  kind = uint64_t(seen.device.device_id) << 32 | seen.device.device_type << 16 |
         seen.dtype.code << 8 | seen.dtype.bits;
  sizes = {seen.shape, size_t(seen.ndim)};
  strides = {seen.strides, size_t(seen.ndim)};
}

py::object host(const char* function) {
  static py::handle module;
  if (!module) module = py::module_::import("lifelong_kernels._native.table").release();
  return module.attr(function);
}

}  // namespace lk
