#include "work.h"

#include <pybind11/stl.h>

#include <csignal>

#include "../backends.h"

namespace lk {
namespace {

// Reads the settings of a group, for spans with a task gradient and for those with none.
struct GroupSettings {
  Span busy{}, idle{};

  GroupSettings(const RuleInfo& rule, py::handle group, Spans& spans,
                std::vector<TensorList>& borrowed) {
    for (size_t i = 0; i < rule.settings.size(); ++i) {
      const Setting& setting = rule.settings[i];
      const py::object value = group[setting.name.c_str()];
      if (setting.name == "lr" && is_tensor(value)) {
        spans.set_lr(busy, borrowed.emplace_back(borrow_one(value))[0]);
      } else {
        busy.settings[i] = setting.checked(py::float_(value));
      }
      // As in torch, decay never acts on a parameter that the task did not reach.
      idle.settings[i] = setting.name == "weight_decay" ? 0 : busy.settings[i];
    }
    idle.lr = busy.lr;
  }
};

// What a rule that only reads sees of a span.
std::vector<Span> restricted(std::vector<Span> spans, unsigned streams) {
  const uint64_t mask = Layout::mask(streams), formats = mask ^ Layout::mask(0);
  for (Span& span : spans) {
    span.layout.bits &= mask;
    span.step = nullptr;
    if (!span.layout.coded()) span.row = 0;
    if (!(span.layout.bits & formats)) span.size = 0;
  }
  return spans;
}

// Triton's walker is Python, where Ctrl-C could strike between two launches. This puts it off.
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

}  // namespace

py::list Work::run(std::string_view name, const py::list& settings, py::handle strength,
                   std::string_view backend, py::handle grad_scale, py::handle found_inf,
                   bool stochastic, bool each) {
  const RuleInfo& rule = rule_named(name);
  if (rule.writes && &rule != own) refuse("this work was not gathered for ", name);

  // Every part is checked before the first is written.
  const double fixed = is_tensor(strength) ? 0 : strength.cast<double>();
  std::vector<Call> calls(parts.size(), {checked_size("strength", fixed, kMaxStrength)});
  std::optional<DeferredInterrupt> deferred;
  for (size_t p = 0; p < parts.size(); ++p) {
    Part& part = parts[p];
    if (part.spans.list.empty()) continue;
    if (uses_triton(backend, part.spans.place) && rule.writes && !deferred) deferred.emplace();
    const auto live = [&](py::handle number, const char* name) {
      if (!is_tensor(number)) return LiveScalar{};  // with no gradients, GradScaler passes a 0
      return part.spans.live({borrowed.emplace_back(borrow_one(number))[0], {name}});
    };
    calls[p].live_strength = live(strength, "strength");
    calls[p].grad_scale = live(grad_scale, "grad_scale");
    calls[p].found_inf = live(found_inf, "found_inf");
    std::optional<GroupSettings> group;
    for (size_t i = 0; i < part.groups.size() && !rule.settings.empty(); ++i) {
      if (i == 0 || part.groups[i] != part.groups[i - 1]) {
        group.emplace(rule, settings[part.groups[i]], part.spans, borrowed);
      }
      Span& span = part.spans.list[i];
      span.take_settings(span.layout.has(kGrad) ? group->busy : group->idle);
      if (stochastic) span.layout.bits |= Layout::kStochastic;
    }
  }

  for (size_t p = 0; p < parts.size(); ++p) {
    Part& part = parts[p];
    if (part.spans.list.empty()) continue;
    const py::gil_scoped_release unlocked;
    const Sum sum = each ? Sum::kEach : Sum::kTotal;
    if (!rule.writes) {
      std::vector<Span> seen = restricted(part.spans.list, rule.reads);
      part.sum = walk(rule, seen, calls[p], part.spans.place, backend, sum);
      continue;
    }
    if (!part.written)
      part.sum = walk(rule, part.spans.list, calls[p], part.spans.place, backend, sum);
    part.written = true;
    part.spans.finish();
  }
  if (rule.writes && !written.empty()) host("increment_version")(written);

  py::list results;
  for (const Part& part : parts) {
    if (!part.sum) continue;
    const py::object positions = each ? py::cast(part.positions) : py::none();
    results.append(py::make_tuple(to_python(*part.sum), part.ranks, positions));
  }
  return results;
}

}  // namespace lk
