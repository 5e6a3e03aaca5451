// Passes tensors between Python and the stable ABI, which in torch 2.11 has no conversion for that.
#pragma once

#include <pybind11/pybind11.h>

#include "../tensor.h"

namespace lk {

namespace py = pybind11;

// Stable-ABI handles for Python tensors, obtained through the dispatcher. A lazily negated or
// conjugated tensor arrives as a resolved copy.
TensorList handles_of(const py::list& tensors);
TensorList handle_of(py::handle tensor);
py::object to_python(Tensor tensor);
bool is_tensor(py::handle object);

// A Python tensor's metadata, read through DLPack. This takes half the time of `handles_of`, and
// holds no reference to the tensor.
struct TensorMeta {
  // All fields stay zero for a tensor that DLPack cannot describe, such as a sparse one.
  explicit TensorMeta(py::handle tensor);

  const char* data = nullptr;
  uint64_t dtype_and_device = 0;  // packed, for comparison only
  Dims sizes, strides;
};

// Looks up a function in lifelong_kernels/_native/table.py, for work that needs torch's Python API.
py::object python_callback(const char* function);

}  // namespace lk
