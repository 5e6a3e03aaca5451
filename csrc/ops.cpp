// The torch ops: their schemas, and which argument feeds which stream of which rule.
// lifelong_kernels/ops.py documents them and gives them fake kernels.
#include <cfloat>

#include "backends.h"

namespace lk {
namespace {

using List = const TensorList&;
using MaybeTensor = const std::optional<Tensor>&;
constexpr bool kOptional = true;

struct Setting {
  const char* name;
  double least = 0, limit = INFINITY;  // least <= value < limit
};

template <template <class> class Rule, size_t kWidth>
void check_settings(const Request& request, const Setting (&row)[kWidth]) {
  static_assert(kWidth * sizeof(double) == sizeof(typename Rule<float>::Settings));
  if (request.settings.size() != kWidth * std::max<size_t>(request.group_sizes.size(), 1)) {
    refuse("settings needs ", kWidth, " numbers for each group");
  }
  for (size_t i = 0; i < request.settings.size(); ++i) {
    const auto [name, least, limit] = row[i % kWidth];
    if (const double value = request.settings[i]; !(least <= value && value < limit)) {
      refuse(name, " must lie in [", least, ", ", limit, "), not ", value);
    }
  }
}

// An optimizer's op takes its own state, then these arguments.
#define LK_STEP_SCHEMA                                                                      \
  "Tensor[] importances, Tensor[] anchors, Tensor(y!)[] corrections, Tensor(z!)[] steps, "  \
  "Tensor[] lrs, float[] settings, int[] group_sizes, float strength, Tensor? grad_scale, " \
  "Tensor? found_inf, bool stochastic, str backend) -> ()"

template <template <class> class Rule, void (*describe)(Request&), class... State>
void step(List params, List grads, const State&... state, List importances, List anchors,
          List corrections, List steps, List lrs, const std::vector<double>& settings,
          const std::vector<int64_t>& group_sizes, double strength, MaybeTensor grad_scale,
          MaybeTensor found_inf, bool stochastic, const std::string& backend) {
  Request request{.steps = {"steps", &steps, kOptional},
                  .lrs = &lrs,
                  .settings = settings,
                  .group_sizes = group_sizes,
                  .strength = strength,
                  .grad_scale = grad_scale,
                  .found_inf = found_inf,
                  .stochastic = stochastic};
  request.streams[kWeight] = {"params", &params};
  request.streams[kGrad] = {"grads", &grads, kOptional};
  request.streams[kImportance] = {"importances", &importances, kOptional};
  request.streams[kAnchor] = {"anchors", &anchors, kOptional};
  request.streams[kCorrection] = {"corrections", &corrections, kOptional};
  int stream = kMomentum;
  ((request.streams[stream++].tensors = &state), ...);
  if (grads.size() == 0) request.streams[kGrad].optional = false;
  describe(request);
  run<Rule>(request, backend);
}

void describe_momentum(Request& request) {
  check_settings<Momentum>(request, {{"lr"},
                                     {"momentum"},
                                     {"dampening", -DBL_MAX},
                                     {"weight_decay"},
                                     {"nesterov"},
                                     {"maximize"}});
  bool coasts = true, damped = false;  // in every group, and in any
  for (size_t row = 0; row < request.settings.size(); row += 6) {
    coasts &= request.settings[row + 1] != 0;
    damped |= request.settings[row + 2] != 0;
  }
  request.streams[kMomentum].name = "accums";
  request.streams[kMomentum].optional = !coasts;
  request.steps.optional = !(coasts && damped);
}

void describe_adam(Request& request) {
  check_settings<Adam>(request, {{"lr"},
                                 {"beta1", 0, 1},
                                 {"beta2", 0, 1},
                                 {"eps"},
                                 {"weight_decay"},
                                 {"decoupled"},
                                 {"maximize"}});
  request.streams[kMomentum].name = "exp_avgs";
  request.streams[kVariance].name = "exp_avg_sqs";
  request.steps.optional = false;
}

constexpr auto apply_momentum = step<Momentum, describe_momentum, TensorList>;
constexpr auto apply_adam = step<Adam, describe_adam, TensorList, TensorList>;

Request penalty_request(List params, List importances, List anchors, double strength) {
  Request request{.strength = strength};
  request.streams[kWeight] = {"params", &params};
  request.streams[kImportance] = {"importances", &importances};
  request.streams[kAnchor] = {"anchors", &anchors};
  return request;
}

void add_penalty_grad(List params, List grads, List importances, List anchors, double strength,
                      MaybeTensor grad_scale, const std::string& backend) {
  Request request = penalty_request(params, importances, anchors, strength);
  request.streams[kGrad] = {"grads", &grads};
  request.grad_scale = grad_scale;
  run<PenaltyGrad>(request, backend);
}

Tensor penalty_value(List params, List importances, List anchors, double strength,
                     const std::string& backend) {
  return run<PenaltyValue>(penalty_request(params, importances, anchors, strength), backend);
}

Tensor fold(List params, List additions, List importances, List anchors, double decay, bool online,
            const std::string& backend) {
  Request request = penalty_request(params, importances, anchors, 0);
  request.streams[kGrad] = {"additions", &additions, kOptional};
  const double settings[] = {decay, static_cast<double>(online)};
  request.settings = settings;
  check_settings<Fold>(request, {{"decay"}, {"online"}});
  return run<Fold>(request, backend);
}

Tensor squared_norm(List tensors, const std::string& backend) {
  Request request;
  request.streams[kWeight] = {"tensors", &tensors};
  return run<SquaredNorm>(request, backend);
}

}  // namespace

STABLE_TORCH_LIBRARY(lifelong_kernels, m) {
  m.def(
      "apply_momentum_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] accums, " LK_STEP_SCHEMA);
  m.def(
      "apply_adam_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, "
      "Tensor(c!)[] exp_avg_sqs, " LK_STEP_SCHEMA);
  m.def(
      "add_penalty_grad_(Tensor[] params, Tensor(a!)[] grads, Tensor[] importances, "
      "Tensor[] anchors, float strength, Tensor? grad_scale, str backend) -> ()");
  m.def(
      "penalty_value(Tensor[] params, Tensor[] importances, Tensor[] anchors, float strength, "
      "str backend) -> Tensor");
  m.def(
      "fold_(Tensor[] params, Tensor[] additions, Tensor(a!)[] importances, Tensor(b!)[] anchors, "
      "float decay, bool online, str backend) -> Tensor");
  m.def("squared_norm(Tensor[] tensors, str backend) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(lifelong_kernels, CompositeExplicitAutograd, m) {
  m.impl("apply_momentum_", TORCH_BOX(*apply_momentum));
  m.impl("apply_adam_", TORCH_BOX(*apply_adam));
  m.impl("add_penalty_grad_", TORCH_BOX(add_penalty_grad));
  m.impl("penalty_value", TORCH_BOX(penalty_value));
  m.impl("fold_", TORCH_BOX(fold));
  m.impl("squared_norm", TORCH_BOX(squared_norm));
}

}  // namespace lk
