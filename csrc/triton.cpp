#include "triton.h"

#include <pybind11/pybind11.h>

#include <string>

#include "launches.h"

namespace py = pybind11;

namespace lk::triton {

void run_rule(const char* rule, std::span<Span> spans, const CallScalars& call, int device,
              const std::function<double*(int64_t)>& allocate_partial_sums) {
  py::gil_scoped_acquire gil;
  try {
    const py::module_ backend = py::module_::import("lifelong_kernels.triton");
    const bool is_reduction = static_cast<bool>(allocate_partial_sums);
    const auto planned = plan_launches(spans, is_reduction);
    double* out = is_reduction ? allocate_partial_sums(total_blocks(planned)) : nullptr;
    py::list launches;
    for (const Launch& launch : planned) {
      const auto address = is_reduction ? reinterpret_cast<uintptr_t>(out + launch.first_block) : 0;
      launches.append(py::make_tuple(launch.layout.bits, launch.first_span, launch.spans,
                                     launch.chunks, launch.blocks, address));
    }
    std::string records(reinterpret_cast<const char*>(&call), sizeof call);
    records.append(reinterpret_cast<const char*>(spans.data()), spans.size_bytes());
    backend.attr("run_rule")(rule, py::bytearray(records), launches, device);
  } catch (const py::error_already_set& error) {
    // torch has its own pybind11, whose exception of this name may be laid out differently.
    throw std::runtime_error(error.what());
  }
}

}  // namespace lk::triton
