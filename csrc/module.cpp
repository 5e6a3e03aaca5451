// lifelong_kernels._C: the table, and facts about the build. Importing it also registers the ops.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <cstddef>
#include <map>

#include "backends.h"
#include "cpu/walker.h"
#include "table/table.h"

#ifndef LK_CUDA_ARCHITECTURES
#define LK_CUDA_ARCHITECTURES ""
#endif

namespace {

// Fewer TLB misses while streaming. It is advice: the kernel may decline, and then nothing changes.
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
      .def("gather", &Table::gather, py::arg("groups"), py::arg("stores"),
           py::arg("prepare") = py::none(), py::arg("uses") = py::none(),
           py::arg("grads") = py::none())
      .def_readwrite("ids", &Table::ids);
  py::class_<Work>(m, "Work")
      .def("run", &Work::run, py::arg("rule"), py::arg("settings"), py::arg("strength"),
           py::arg("backend"), py::arg("grad_scale") = py::none(),
           py::arg("found_inf") = py::none(), py::arg("stochastic") = false,
           py::arg("each") = false)
      .def_readonly("gradless", &Work::gradless);
  py::class_<Watch>(m, "Watch").def(py::init()).def("changed", &Watch::changed);

  py::dict settings, writes;
  for (const RuleInfo& rule : all_rules()) {
    py::list names;
    for (const Setting& setting : rule.settings) names.append(setting.name);
    settings[rule.name] = py::tuple(names);
    writes[rule.name] = rule.writes;
  }
  m.attr("settings") = settings;
  m.attr("writes") = writes;
  m.attr("streams") = stream_names();
  m.attr("group") = kGroup;
  m.attr("max_strength") = kMaxStrength;
  m.attr("layout_flags") = py::make_tuple(Layout::kStochastic, Layout::kMisaligned);

  m.def("cuda_obstacle", cuda_obstacle);
  m.attr("cuda_architectures") = LK_CUDA_ARCHITECTURES;
  m.def("instruction_sets", cpu::instruction_sets);
  m.def("instruction_set", cpu::instruction_set);
  m.def("use_instruction_set", cpu::use_instruction_set);
  m.def("advise_huge_pages", advise_huge_pages);
  // Triton reads the same structs, as rows of 8-byte words.
  m.attr("words") = std::map<std::string, size_t>{
      {"Call", sizeof(Call) / 8},
      {"Call.fixed_strength", offsetof(Call, fixed_strength) / 8},
      {"Call.live_strength", offsetof(Call, live_strength) / 8},
      {"Call.grad_scale", offsetof(Call, grad_scale) / 8},
      {"Call.found_inf", offsetof(Call, found_inf) / 8},
      {"Span", sizeof(Span) / 8},
      {"Span.size", offsetof(Span, size) / 8},
      {"Span.row", offsetof(Span, row) / 8},
      {"Span.first_chunk", offsetof(Span, first_chunk) / 8},
      {"Span.step", offsetof(Span, step) / 8},
      {"Span.lr", offsetof(Span, lr) / 8},
      {"Span.seed", offsetof(Span, seed) / 8},
      {"Span.settings", offsetof(Span, settings) / 8},
  };
}
