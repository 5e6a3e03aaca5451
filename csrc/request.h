// An op's arguments, as lists that pair by position.
#pragma once

#include "spans.h"

namespace lk {

// A list argument. An optional one may be empty, or have absent entries.
struct Column {
  const char* name = nullptr;
  const TensorList* tensors = nullptr;
  bool optional = false;
};

struct Request {
  Column columns[kOperands] = {};
  const TensorList* lrs = nullptr;    // none, or one entry per group
  std::vector<double> settings = {};  // one row per group
  Dims group_sizes = {};              // none: all tensors are one group
  double strength = 0;
  std::optional<Tensor> grad_scale = {}, found_inf = {};
  bool stochastic = false;
  void (*check_span)(const Span&, int64_t index) = nullptr;  // for what the settings require

  template <class Settings>
  void set(const Settings& row) {
    settings.resize(sizeof row / sizeof(double));
    memcpy(settings.data(), &row, sizeof row);
  }

  // Checks everything, and then runs the rule. Returns its sum, if it has one.
  std::optional<Tensor> run(std::string_view rule, std::string_view backend) const;
};

}  // namespace lk
