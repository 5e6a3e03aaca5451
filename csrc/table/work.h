// The spans of one call, collected from a table and ready to run.
#pragma once

#include <deque>

#include "../rule_info.h"
#include "../span_builder.h"
#include "python.h"

namespace lk {

// Holds raw pointers into tensors, so run it before anything can move or free those tensors.
struct Work {
  // The spans of one placement: one device, and one group of ranks that shard the parameters.
  struct Part {
    SpanBuilder builder;
    py::object shard_group;
    std::vector<uint32_t> positions = {}, groups = {};  // of each span's row
    std::vector<py::handle> params = {};
    bool done = false;  // the table's rule has run, so a retry must skip this part
    std::optional<Tensor> sum = {};

    void reserve(size_t count) {
      builder.spans.reserve(count), positions.reserve(count), groups.reserve(count);
      params.reserve(count);
    }
  };

  // See lifelong_kernels/_C.pyi.
  py::list run(std::string_view rule, const py::list& settings, py::handle strength,
               std::string_view backend, py::handle grad_scale, py::handle found_inf,
               bool stochastic, bool per_row, py::handle low_rank_steps);

  const RuleInfo* table_rule;  // the only rule that may write to these spans
  std::deque<Part> parts = {};
  py::list written{};               // tensors whose version counter a write must increment
  py::list params_with_new_grad{};  // parameters whose missing `.grad` was created
  py::object stores = {};           // held to keep the entries alive
  std::vector<TensorList> keep_alive = {};
};

}  // namespace lk
