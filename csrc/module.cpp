// lifelong_kernels._C: the table, and facts about the build. Importing it also registers the ops.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <cstddef>
#include <map>

#include "cpu/backend.h"
#include "dispatch.h"
#include "launches.h"
#include "low_rank/backend.h"
#include "table/table.h"

#ifndef LK_CUDA_ARCHITECTURES
#define LK_CUDA_ARCHITECTURES ""
#endif

namespace {

// Asks Linux for transparent huge pages, to reduce TLB misses. The request may be ignored.
void advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  using namespace lk;
  py::class_<Table>(m, "Table")
      .def(py::init<std::string_view, const std::vector<std::map<std::string, std::string>>&>())
      .def("collect_work", &Table::collect_work, py::arg("groups"), py::arg("stores"),
           py::arg("prepare") = py::none(), py::arg("used_streams") = py::none(),
           py::arg("grads") = py::none())
      .def_readwrite("rounding_seeds", &Table::rounding_seeds);
  py::class_<Work>(m, "Work")
      .def("run", &Work::run, py::arg("rule"), py::arg("settings"), py::arg("strength"),
           py::arg("backend"), py::arg("grad_scale") = py::none(),
           py::arg("found_inf") = py::none(), py::arg("stochastic") = false,
           py::arg("per_row") = false, py::arg("low_rank_steps") = py::none())
      .def_readonly("params_with_new_grad", &Work::params_with_new_grad);
  py::class_<DictWatcher>(m, "DictWatcher").def(py::init()).def("changed", &DictWatcher::changed);

  py::dict settings, writes;
  for (const RuleInfo& rule : all_rules()) {
    py::list names;
    for (const Setting& setting : rule.settings) names.append(setting.name);
    settings[rule.name] = py::tuple(names);
    writes[rule.name] = rule.writes;
  }
  m.attr("rule_settings") = settings;
  m.attr("rule_writes") = writes;
  m.attr("streams") = stream_names();
  m.attr("group_size") = kGroupSize;
  m.attr("max_strength") = kMaxStrength;
  m.attr("layout_flags") = py::make_tuple(Layout::kStochastic, Layout::kMisaligned);

  m.def("project", [](py::handle weight, py::handle directions, py::handle out) {
    const TensorList handles = handles_of(py::list(py::make_tuple(weight, directions, out)));
    const py::gil_scoped_release unlocked;
    low_rank::project(handles[0], handles[1], handles[2]);
  });
  m.def("chunk_size", [](uint64_t layout, bool sums) { return chunk_size({layout}, sums); });
  m.def("cuda_unavailable_reason", cuda_unavailable_reason);
  m.attr("cuda_architectures") = LK_CUDA_ARCHITECTURES;
  m.def("instruction_sets", cpu::instruction_sets);
  m.def("instruction_set", cpu::instruction_set);
  m.def("use_instruction_set", cpu::use_instruction_set);
  m.def("advise_huge_pages", advise_huge_pages);
  // The Triton kernels read these structs as arrays of int64. Sizes and offsets are in that unit.
  m.attr("struct_layout") = std::map<std::string, size_t>{
      {"CallScalars", sizeof(CallScalars) / 8},
      {"CallScalars.fixed_strength", offsetof(CallScalars, fixed_strength) / 8},
      {"CallScalars.device_strength", offsetof(CallScalars, device_strength) / 8},
      {"CallScalars.grad_scale", offsetof(CallScalars, grad_scale) / 8},
      {"CallScalars.found_inf", offsetof(CallScalars, found_inf) / 8},
      {"Span", sizeof(Span) / 8},
      {"Span.size", offsetof(Span, size) / 8},
      {"Span.row_length", offsetof(Span, row_length) / 8},
      {"Span.first_chunk", offsetof(Span, first_chunk) / 8},
      {"Span.step", offsetof(Span, step) / 8},
      {"Span.lr", offsetof(Span, lr) / 8},
      {"Span.seed", offsetof(Span, seed) / 8},
      {"Span.settings", offsetof(Span, settings) / 8},
  };
}
