#include "triton.h"

#include <pybind11/pybind11.h>

#include <string>

#include "launches.h"

namespace py = pybind11;

namespace lk::triton {

void walk(const char* rule, std::span<Span> spans, const Call& call, int device,
          const std::function<double*(int64_t)>& partial_sums) {
  py::gil_scoped_acquire gil;
  try {
    const py::module_ walker = py::module_::import("lifelong_kernels.triton");
    const bool sums = static_cast<bool>(partial_sums);
    const auto cut =
        launches_for(spans, walker.attr(sums ? "SUM_CHUNK" : "CHUNK").cast<int>(), sums);
    double* out = sums ? partial_sums(total_blocks(cut)) : nullptr;
    py::list launches;
    for (const Launch& launch : cut) {
      const auto address = sums ? reinterpret_cast<uintptr_t>(out + launch.first_block) : 0;
      launches.append(py::make_tuple(launch.layout.bits, launch.first_span, launch.spans,
                                     launch.chunks, launch.blocks, address));
    }
    std::string table(reinterpret_cast<const char*>(&call), sizeof call);
    table.append(reinterpret_cast<const char*>(spans.data()), spans.size_bytes());
    walker.attr("walk")(rule, py::bytearray(table), launches, device);
  } catch (const py::error_already_set& error) {
    // torch has its own pybind11, whose exception of this name may be laid out differently.
    throw std::runtime_error(error.what());
  }
}

}  // namespace lk::triton
