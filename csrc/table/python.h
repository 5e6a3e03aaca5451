// Tensors between Python and the stable ABI, which in torch 2.11 has no conversion of its own.
#pragma once

#include <pybind11/pybind11.h>

#include "../tensor.h"

namespace lk {

namespace py = pybind11;

// The tensors of a list, by way of the dispatcher. A lazily negated or conjugated one arrives as a
// resolved copy.
TensorList borrow(const py::list& tensors);
TensorList borrow_one(py::handle tensor);
py::object to_python(Tensor tensor);
bool is_tensor(py::handle object);

// What DLPack tells of a Python tensor. It takes half the time of `borrow`, and no reference.
struct Glance {
  // Everything is zero for a tensor that has no plain memory.
  explicit Glance(py::handle tensor);

  const char* data = nullptr;
  uint64_t kind = 0;  // the dtype and the device
  Dims sizes, strides;
};

// A function of lifelong_kernels/_native/table.py, for what only Python knows.
py::object host(const char* function);

}  // namespace lk
