// The torch ops: their schemas, and which argument feeds which stream of which rule. They keep
// nothing between calls. lifelong_kernels/ops.py documents them and gives them fake kernels.
#include "catalog.h"
#include "request.h"
#include "rules.h"

namespace lk {
namespace {

using List = const TensorList&;
using MaybeTensor = const std::optional<Tensor>&;
constexpr bool kOptional = true;

Request penalty_request(List params, List importances, List anchors, double strength,
                        bool optional = false) {
  Request request{.strength = strength};
  request.columns[kWeight] = {"params", &params};
  request.columns[kImportance] = {"importances", &importances, optional};
  request.columns[kAnchor] = {"anchors", &anchors, optional};
  return request;
}

// An optimizer's op takes params, grads and its own state, and then these arguments.
#define LK_STEP_SCHEMA                                                                      \
  "Tensor[] importances, Tensor[] anchors, Tensor(y!)[] corrections, Tensor(z!)[] steps, "  \
  "Tensor[] lrs, float[] settings, int[] group_sizes, float strength, Tensor? grad_scale, " \
  "Tensor? found_inf, bool stochastic, str backend) -> ()"
#define LK_STEP_PARAMETERS                                                                         \
  List importances, List anchors, List corrections, List steps, List lrs,                          \
      const std::vector<double>&settings, const std::vector<int64_t>&group_sizes, double strength, \
      MaybeTensor grad_scale, MaybeTensor found_inf, bool stochastic
#define LK_STEP_ARGUMENTS                                                                     \
  importances, anchors, corrections, steps, lrs, settings, group_sizes, strength, grad_scale, \
      found_inf, stochastic

Request step_request(List params, List grads, LK_STEP_PARAMETERS) {
  Request request = penalty_request(params, importances, anchors, strength, kOptional);
  // Single gradients may be absent, but an empty list is a mistake.
  request.columns[kGrad] = {"grads", &grads, /*optional=*/grads.size() != 0};
  request.columns[kCorrection] = {"corrections", &corrections, kOptional};
  request.columns[kStep] = {"steps", &steps, kOptional};
  request.lrs = &lrs;
  request.settings = settings;
  request.group_sizes = group_sizes;
  request.grad_scale = grad_scale;
  request.found_inf = found_inf;
  request.stochastic = stochastic;
  return request;
}

void apply_momentum(List params, List grads, List accums, LK_STEP_PARAMETERS,
                    const std::string& backend) {
  Request request = step_request(params, grads, LK_STEP_ARGUMENTS);
  request.columns[kMomentum] = {"accums", &accums, kOptional};
  request.check_span = [](const Span& span, int64_t index) {
    const auto s = span.settings_as<Momentum<float>::Settings>();
    if (s.momentum && !span.layout.has(kMomentum)) refuse("momentum needs ", Name{"accums", index});
    if (s.momentum && s.dampening && !span.step) refuse("dampening needs ", Name{"steps", index});
  };
  request.run("Momentum", backend);
}

void apply_adam(List params, List grads, List exp_avgs, List exp_avg_sqs, LK_STEP_PARAMETERS,
                const std::string& backend) {
  Request request = step_request(params, grads, LK_STEP_ARGUMENTS);
  request.columns[kMomentum] = {"exp_avgs", &exp_avgs};
  request.columns[kVariance] = {"exp_avg_sqs", &exp_avg_sqs};
  request.columns[kStep].optional = false;
  request.run("Adam", backend);
}

void add_penalty_grad(List params, List grads, List importances, List anchors, double strength,
                      MaybeTensor grad_scale, const std::string& backend) {
  Request request = penalty_request(params, importances, anchors, strength);
  request.columns[kGrad] = {"grads", &grads};
  request.grad_scale = grad_scale;
  request.set(PenaltyGrad<float>::Settings{.maximize = false});
  request.run("PenaltyGrad", backend);
}

Tensor penalty_value(List params, List importances, List anchors, double strength,
                     const std::string& backend) {
  return *penalty_request(params, importances, anchors, strength).run("PenaltyValue", backend);
}

Tensor fold(List params, List additions, List importances, List anchors, List steps, double decay,
            bool online, const std::string& backend) {
  Request request = penalty_request(params, importances, anchors, 0);
  request.columns[kGrad] = {"additions", &additions, kOptional};
  request.columns[kStep] = {"steps", &steps, kOptional};
  request.stochastic = steps.size() != 0;
  request.set(Fold<float>::Settings{.decay = decay, .online = double(online), .uniform = 0});
  return *request.run("Fold", backend);
}

// Between `values` and the codes of the stream of this name.
void recode(const char* rule, List values, List codes, List scales, const std::string& stream,
            const std::string& backend) {
  const int s = std::ranges::find(stream_names(), stream) - stream_names().begin();
  if (!(kCodable >> s & 1)) refuse("there is no 8-bit code for the stream '", stream, "'");
  Request request;
  request.columns[kGrad] = {"values", &values};
  request.columns[s] = {"codes", &codes};
  request.columns[scales_of(s)] = {"scales", &scales};
  request.check_span = [](const Span& span, int64_t index) {
    if (!span.layout.coded()) refuse(Name{"codes", index}, " must be uint8");
  };
  request.run(rule, backend);
}

void encode(List values, List codes, List scales, const std::string& stream,
            const std::string& backend) {
  recode("Encode", values, codes, scales, stream, backend);
}

void decode(List values, List codes, List scales, const std::string& stream,
            const std::string& backend) {
  recode("Decode", values, codes, scales, stream, backend);
}

Tensor squared_norm(List tensors, MaybeTensor grad_scale, const std::string& backend) {
  Request request{.grad_scale = grad_scale};
  request.columns[kGrad] = {"tensors", &tensors};
  return *request.run("SquaredNorm", backend);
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
      "Tensor(c!)[] steps, float decay, bool online, str backend) -> Tensor");
  m.def(
      "encode_(Tensor[] values, Tensor(a!)[] codes, Tensor(b!)[] scales, str stream, str backend) "
      "-> ()");
  m.def(
      "decode_(Tensor(a!)[] values, Tensor[] codes, Tensor[] scales, str stream, str backend) -> "
      "()");
  m.def("squared_norm(Tensor[] tensors, Tensor? grad_scale, str backend) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(lifelong_kernels, CompositeExplicitAutograd, m) {
  m.impl("apply_momentum_", TORCH_BOX(apply_momentum));
  m.impl("apply_adam_", TORCH_BOX(apply_adam));
  m.impl("add_penalty_grad_", TORCH_BOX(add_penalty_grad));
  m.impl("penalty_value", TORCH_BOX(penalty_value));
  m.impl("fold_", TORCH_BOX(fold));
  m.impl("encode_", TORCH_BOX(encode));
  m.impl("decode_", TORCH_BOX(decode));
  m.impl("squared_norm", TORCH_BOX(squared_norm));
}

}  // namespace lk
