#include "work.h"

#include <pybind11/stl.h>

#include <csignal>

#include "../dispatch.h"
#include "../low_rank/backend.h"

namespace lk {
namespace {

// A parameter group's settings, for spans with a task gradient and for spans without one.
struct GroupSettings {
  Span with_grad{}, without_grad{};

  GroupSettings(const RuleInfo& rule, py::handle group, SpanBuilder& builder,
                std::vector<TensorList>& keep_alive) {
    for (size_t i = 0; i < rule.settings.size(); ++i) {
      const Setting& setting = rule.settings[i];
      const py::object value = group[setting.name.c_str()];
      if (setting.name == "lr" && is_tensor(value)) {
        builder.set_lr(with_grad, keep_alive.emplace_back(handle_of(value))[0]);
      } else {
        with_grad.settings[i] = setting.checked(py::float_(value));
      }
      // As in torch.optim, weight decay skips a parameter that has no gradient.
      without_grad.settings[i] = setting.name == "weight_decay" ? 0 : with_grad.settings[i];
    }
    without_grad.lr = with_grad.lr;
  }
};

// Copies of the spans with only `streams` and no step count, for running a read-only rule on them.
std::vector<Span> restricted_to(std::vector<Span> spans, unsigned streams) {
  const uint64_t mask = Layout::mask(streams), formats = mask ^ Layout::mask(0);
  for (Span& span : spans) {
    span.layout.bits &= mask;
    span.step = nullptr;
    if (!span.layout.has_quantized()) span.row_length = 0;
    if (!(span.layout.bits & formats)) span.size = 0;
  }
  return spans;
}

// Defers Ctrl-C until the end of a scope. The Triton back end and low-rank steps run Python code,
// where an interrupt between two launches would leave a step half applied.
class DeferredInterrupt {
 public:
  DeferredInterrupt() {
    struct sigaction note = {};
    note.sa_handler = [](int) { pending_ = true; };
    note.sa_flags = SA_RESTART;
    if (holders_++ == 0) sigaction(SIGINT, &note, &previous_);
  }
  ~DeferredInterrupt() {
    if (--holders_) return;
    sigaction(SIGINT, &previous_, nullptr);
    if (std::exchange(pending_, false)) raise(SIGINT);
  }

 private:
  static inline int holders_;  // guarded by the GIL
  static inline struct sigaction previous_;
  static inline volatile std::sig_atomic_t pending_;
};

// The spans that have a low-rank term, which do not take the ordinary kernel.
struct LowRankWork {
  std::vector<low_rank::Step> fused;
  std::vector<py::object> callbacks;

  // Takes the spans whose parameters are in `steps`, and leaves them empty in `part`.
  void take_from(Work::Part& part, const py::dict& steps, std::vector<TensorList>& keep_alive) {
    for (size_t i = 0; i < part.params.size(); ++i) {
      const py::handle step = PyDict_GetItem(steps.ptr(), part.params[i].ptr());
      if (!step) continue;
      Span& span = part.builder.spans[i];
      if (PyCallable_Check(step.ptr())) {
        callbacks.push_back(py::reinterpret_borrow<py::object>(step));
      } else {
        if (!part.builder.device.is_cpu()) fail("a fused low-rank step takes a weight on the CPU");
        const auto stack = [&](const char* name) {
          const py::object tensor = step.attr(name);
          if (tensor.is_none()) return low_rank::Stack();
          return low_rank::Stack(keep_alive.emplace_back(handle_of(tensor))[0], name);
        };
        fused.push_back({span, stack("left"), stack("right"), stack("importance"),
                         step.attr("factor").cast<float>()});
        fused.back().check();
      }
      span.size = 0, span.step = nullptr;
    }
  }
};

}  // namespace

py::list Work::run(std::string_view name, const py::list& settings, py::handle strength,
                   std::string_view backend, py::handle grad_scale, py::handle found_inf,
                   bool stochastic, bool per_row, py::handle low_rank_steps) {
  const RuleInfo& rule = find_rule(name);
  if (rule.writes && &rule != table_rule)
    fail("the rule ", name, " writes, so it needs work from a table for that rule, not for ",
         table_rule->name);

  // Every part is checked before the first is written.
  const double fixed = is_tensor(strength) ? 0 : strength.cast<double>();
  std::vector<CallScalars> calls(parts.size(),
                                 {checked_non_negative("strength", fixed, kMaxStrength)});
  std::optional<DeferredInterrupt> deferred;
  std::vector<LowRankWork> low_rank_work(parts.size());
  for (size_t p = 0; p < parts.size(); ++p) {
    Part& part = parts[p];
    if (part.builder.spans.empty()) continue;
    const bool runs_python = uses_triton(backend, part.builder.device) || !low_rank_steps.is_none();
    if (runs_python && rule.writes && !deferred) deferred.emplace();
    const auto device_scalar = [&](py::handle number, const char* name) {
      // GradScaler passes a plain 0 if there are no gradients.
      if (!is_tensor(number)) return DeviceScalar{};
      return part.builder.device_scalar({keep_alive.emplace_back(handle_of(number))[0], {name}});
    };
    calls[p].device_strength = device_scalar(strength, "strength");
    calls[p].grad_scale = device_scalar(grad_scale, "grad_scale");
    calls[p].found_inf = device_scalar(found_inf, "found_inf");
    std::optional<GroupSettings> group;
    for (size_t i = 0; i < part.groups.size() && !rule.settings.empty(); ++i) {
      if (i == 0 || part.groups[i] != part.groups[i - 1]) {
        group.emplace(rule, settings[part.groups[i]], part.builder, keep_alive);
      }
      Span& span = part.builder.spans[i];
      span.copy_settings(span.layout.has(kGrad) ? group->with_grad : group->without_grad);
      if (stochastic) span.layout.bits |= Layout::kStochastic;
    }
    if (!low_rank_steps.is_none())
      low_rank_work[p].take_from(part, low_rank_steps.cast<py::dict>(), keep_alive);
  }

  for (size_t p = 0; p < parts.size(); ++p) {
    Part& part = parts[p];
    if (part.builder.spans.empty()) continue;
    const py::gil_scoped_release unlocked;
    const Sum sum = per_row ? Sum::kPerSpan : Sum::kTotal;
    if (!rule.writes) {
      std::vector<Span> read_only = restricted_to(part.builder.spans, rule.reads);
      part.sum = run_rule(rule, read_only, calls[p], part.builder.device, backend, sum);
      continue;
    }
    low_rank::run_steps(rule.cpu_kernel(), low_rank_work[p].fused, calls[p]);
    if (!part.done)
      part.sum = run_rule(rule, part.builder.spans, calls[p], part.builder.device, backend, sum);
    part.done = true;
    part.builder.copy_back();
  }
  for (const LowRankWork& work : low_rank_work) {
    for (const py::object& callback : work.callbacks) callback();
  }
  if (rule.writes && !written.empty()) python_callback("increment_version")(written);

  py::list results;
  for (const Part& part : parts) {
    if (!part.sum) continue;
    const py::object positions = per_row ? py::cast(part.positions) : py::none();
    results.append(py::make_tuple(to_python(*part.sum), part.shard_group, positions));
  }
  return results;
}

}  // namespace lk
