// The arguments of a stateless op: tensor lists that pair by position, and scalars.
#pragma once

#include "span_builder.h"

namespace lk {

// A Tensor[] argument. An optional one may be empty, or have absent entries.
struct ListArgument {
  const char* name = nullptr;
  const TensorList* tensors = nullptr;
  bool optional = false;
};

struct OpArguments {
  ListArgument lists[kNumOperands] = {};  // indexed by Stream, or kStep
  const TensorList* lrs = nullptr;        // empty, or one entry per parameter group
  std::vector<double> settings = {};      // the rule's settings for each group, concatenated
  Dims group_sizes = {};                  // empty if all tensors form one group
  double strength = 0;
  std::optional<Tensor> grad_scale = {}, found_inf = {};
  bool stochastic = false;
  void (*check_span)(const Span&, int64_t index) = nullptr;  // an op's extra check of each span

  template <class Settings>
  void set_settings(const Settings& values) {
    settings.resize(sizeof values / sizeof(double));
    memcpy(settings.data(), &values, sizeof values);
  }

  // Checks all arguments, and then runs the rule. Returns the sum if the rule is a reduction.
  std::optional<Tensor> run(std::string_view rule, std::string_view backend) const;
};

}  // namespace lk
