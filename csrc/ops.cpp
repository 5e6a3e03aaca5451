// The stateless torch ops: their schemas, and which argument feeds which stream of which rule.
// lifelong_kernels/ops.py documents them, and _native/extension.py registers their fake kernels.
#include "op_arguments.h"
#include "rule_info.h"
#include "rules.h"

namespace lk {
namespace {

using List = const TensorList&;
using MaybeTensor = const std::optional<Tensor>&;
constexpr bool kOptional = true;

OpArguments penalty_arguments(List params, List importances, List anchors, double strength,
                              bool optional = false) {
  OpArguments args{.strength = strength};
  args.lists[kWeight] = {"params", &params};
  args.lists[kImportance] = {"importances", &importances, optional};
  args.lists[kAnchor] = {"anchors", &anchors, optional};
  return args;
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

OpArguments step_arguments(List params, List grads, LK_STEP_PARAMETERS) {
  OpArguments args = penalty_arguments(params, importances, anchors, strength, kOptional);
  // Single gradients may be absent, but an empty list is a mistake.
  args.lists[kGrad] = {"grads", &grads, /*optional=*/grads.size() != 0};
  args.lists[kCorrection] = {"corrections", &corrections, kOptional};
  args.lists[kStep] = {"steps", &steps, kOptional};
  args.lrs = &lrs;
  args.settings = settings;
  args.group_sizes = group_sizes;
  args.grad_scale = grad_scale;
  args.found_inf = found_inf;
  args.stochastic = stochastic;
  return args;
}

void apply_momentum(List params, List grads, List accums, LK_STEP_PARAMETERS,
                    const std::string& backend) {
  OpArguments args = step_arguments(params, grads, LK_STEP_ARGUMENTS);
  args.lists[kMomentum] = {"accums", &accums, kOptional};
  args.check_span = [](const Span& span, int64_t index) {
    const auto s = span.settings_as<Momentum<float>::Settings>();
    if (s.momentum && !span.layout.has(kMomentum))
      fail("momentum needs ", ArgumentName{"accums", index});
    if (s.momentum && s.dampening && !span.step)
      fail("dampening needs ", ArgumentName{"steps", index});
  };
  args.run("Momentum", backend);
}

void apply_adam(List params, List grads, List exp_avgs, List exp_avg_sqs, LK_STEP_PARAMETERS,
                const std::string& backend) {
  OpArguments args = step_arguments(params, grads, LK_STEP_ARGUMENTS);
  args.lists[kMomentum] = {"exp_avgs", &exp_avgs};
  args.lists[kVariance] = {"exp_avg_sqs", &exp_avg_sqs};
  args.lists[kStep].optional = false;
  args.run("Adam", backend);
}

void add_penalty_grad(List params, List grads, List importances, List anchors, double strength,
                      MaybeTensor grad_scale, const std::string& backend) {
  OpArguments args = penalty_arguments(params, importances, anchors, strength);
  args.lists[kGrad] = {"grads", &grads};
  args.grad_scale = grad_scale;
  args.set_settings(PenaltyGrad<float>::Settings{.maximize = false});
  args.run("PenaltyGrad", backend);
}

Tensor penalty_value(List params, List importances, List anchors, double strength,
                     const std::string& backend) {
  return *penalty_arguments(params, importances, anchors, strength).run("PenaltyValue", backend);
}

Tensor fold(List params, List additions, List importances, List anchors, List steps, double decay,
            bool online, const std::string& backend) {
  OpArguments args = penalty_arguments(params, importances, anchors, 0);
  args.lists[kGrad] = {"additions", &additions, kOptional};
  args.lists[kStep] = {"steps", &steps, kOptional};
  args.stochastic = steps.size() != 0;
  args.set_settings(Fold<float>::Settings{.decay = decay, .online = double(online), .uniform = 0});
  return *args.run("Fold", backend);
}

// Runs Encode or Decode. `stream` names the stream whose 8-bit code is used.
void convert_codes(const char* rule, List values, List codes, List scales,
                   const std::string& stream, const std::string& backend) {
  const int s = std::ranges::find(stream_names(), stream) - stream_names().begin();
  if (!(kQuantizable >> s & 1))
    fail("stream must be 'momentum', 'variance' or 'importance', not '", stream, "'");
  OpArguments args;
  args.lists[kGrad] = {"values", &values};
  args.lists[s] = {"codes", &codes};
  args.lists[scale_stream(s)] = {"scales", &scales};
  args.check_span = [](const Span& span, int64_t index) {
    if (!span.layout.has_quantized()) fail(ArgumentName{"codes", index}, " must be uint8");
  };
  args.run(rule, backend);
}

void encode(List values, List codes, List scales, const std::string& stream,
            const std::string& backend) {
  convert_codes("Encode", values, codes, scales, stream, backend);
}

void decode(List values, List codes, List scales, const std::string& stream,
            const std::string& backend) {
  convert_codes("Decode", values, codes, scales, stream, backend);
}

Tensor squared_norm(List tensors, MaybeTensor grad_scale, const std::string& backend) {
  OpArguments args{.grad_scale = grad_scale};
  args.lists[kGrad] = {"tensors", &tensors};
  return *args.run("SquaredNorm", backend);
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
