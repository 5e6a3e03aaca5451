// The spans of one call, gathered from a table and ready to run.
#pragma once

#include <deque>

#include "../catalog.h"
#include "../spans.h"
#include "python.h"

namespace lk {

// It points into its tensors, so it is run before anything else touches them.
struct Work {
  // The spans on one device, whose sums are shared by the same ranks.
  struct Part {
    Spans spans;
    py::object ranks;
    std::vector<uint32_t> positions = {}, groups = {};  // of each span's row
    bool written = false;
    std::optional<Tensor> sum = {};

    void reserve(size_t count) {
      spans.list.reserve(count), positions.reserve(count), groups.reserve(count);
    }
  };

  // See lifelong_kernels/_C.pyi.
  py::list run(std::string_view rule, const py::list& settings, py::handle strength,
               std::string_view backend, py::handle grad_scale, py::handle found_inf,
               bool stochastic, bool each);

  const RuleInfo* own;  // the table's rule, which alone may write
  std::deque<Part> parts = {};
  py::list written{};   // tensors whose version a write advances
  py::list gradless{};  // parameters that were given a gradient
  py::object stores = {};
  std::vector<TensorList> borrowed = {};
};

}  // namespace lk
