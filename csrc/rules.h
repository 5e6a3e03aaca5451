// The mathematics of one element, once, for the CPU and for CUDA. docs/mathematics.md derives it.
//
// A rule's constructor runs once per span, in double precision. Its call operator runs per element
// in T, with no fused multiply-add: the order of operations below fixes every bit of the result.
// A stream that a span lacks reads as zero. A rule that returns a value is summed over elements.
#pragma once

#include <cfloat>

#include "span.h"

namespace lk {

// A rule's settings, in the one place that orders them. The ops, the table, Python and Triton all
// find them by these names.
#define LK_SETTINGS(...)            \
  struct Settings {                 \
    __VA_OPT__(double __VA_ARGS__;) \
  };                                \
  static constexpr const char* kSettings = #__VA_ARGS__

// Beyond this stiffness a weight is pinned as tightly as a float can show, so a step stops there.
// The square of its pull then stays finite.
constexpr float kStiffest = 0x1p50f;
constexpr float kLargest = 0x1p126f;  // where a sum or product saturates, short of overflow

template <class V>
struct Element {
  V values[kValues];
  bool penalized;  // whether it has an importance and an anchor

  LK_INLINE V& operator[](int stream) { return values[stream]; }
};

// State that decays under a zero gradient would stick at a subnormal, which many CPUs handle a
// hundred times slower.
template <class T, class V>
LK_INLINE V flush_subnormal(V x) {
  constexpr T tiny = sizeof(T) == 4 ? FLT_MIN : DBL_MIN;
  return magnitude(x) < tiny ? V{} : x;
}

// By squaring, because pow() differs in the last bit between platforms.
LK_INLINE double power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent >>= 1, base *= base) {
    if (exponent & 1) result *= base;
  }
  return result;
}

// The task's gradient as an optimizer sees it: unscaled, then with coupled weight decay.
template <class T>
struct TaskGradient {
  T unscale, weight_decay;
  bool decays;

  LK_INLINE TaskGradient(const Call& call, bool maximize, double weight_decay)
      : unscale((maximize ? -1 : 1) / call.grad_scale.value_or(1)),
        weight_decay(weight_decay),
        decays(this->weight_decay != 0) {}

  template <class V>
  LK_INLINE V operator()(Element<V>& e) const {
    const V g = e[kGrad] * unscale;
    return decays ? g + e[kWeight] * weight_decay : g;
  }
};

// TensorFlow's ApplyMomentum, with the gradient of strength * importance * (theta - anchor)^2.
template <class T>
struct Momentum {
  LK_SETTINGS(lr, momentum, dampening, weight_decay, nesterov, maximize);
  static constexpr unsigned kWrites = stream_set(kWeight, kMomentum, kCorrection);
  static constexpr unsigned kReads = kWrites | stream_set(kGrad, kImportance, kAnchor);

  TaskGradient<T> task_gradient;
  T lr, mu, undamped, two_lambda;
  T lr_c, lr_d;  // one step moves theta by -(lr_c * g + lr_d * v)
  bool nesterov;

  LK_INLINE Momentum(const Settings& s, const Span& span, const Call& call)
      : task_gradient(call, s.maximize, s.weight_decay) {
    const double rate = span.lr.value_or(s.lr);
    // As in torch.optim.SGD, the first gradient enters undamped.
    const double share = s.momentum == 0 || span.steps() == 1 ? 1 : 1 - s.dampening;
    lr = rate;
    mu = s.momentum;
    undamped = share;
    two_lambda = 2 * call.strength();
    nesterov = s.nesterov;
    lr_c = rate * (nesterov ? 1 + s.momentum * share : share);
    lr_d = rate * (nesterov ? s.momentum * s.momentum : s.momentum);
  }

  template <class V>
  LK_INLINE void operator()(Element<V>& e) const {
    V &theta = e[kWeight], &v = e[kMomentum];
    V g = task_gradient(e);
    if (e.penalized) {
      const V k = at_most(e[kImportance] * two_lambda, T(kStiffest)), gap = theta - e[kAnchor];
      const auto soft = k * lr <= T(0.5);
      if (all_lanes(soft)) {  // the usual case needs no division
        g += k * gap;
      } else {
        // A stiff weight would overshoot and diverge, so its penalty is taken at the new weight.
        // A rigid one also drops its momentum, which a lower rate may have let grow without bound.
        v = soft ? v : k * lr_c > T(4) ? V{} : v;
        g = soft ? g + k * gap : (g + k * (gap - v * lr_d)) / (k * lr_c + T(1));
      }
    }
    v = flush_subnormal<T>(v * mu + g * undamped);
    theta -= nesterov ? g * lr + (v * mu) * lr : v * lr;
  }
};

// Adam and AdamW. The penalty's gradient joins the task's before the moments.
template <class T>
struct Adam {
  LK_SETTINGS(lr, beta1, beta2, eps, weight_decay, decoupled, maximize);
  static constexpr unsigned kWrites = stream_set(kWeight, kMomentum, kVariance, kCorrection);
  static constexpr unsigned kReads = kWrites | stream_set(kGrad, kImportance, kAnchor);

  TaskGradient<T> task_gradient;
  T step_size, shrink, rest1, beta2, rest2, debias2, eps, two_lambda;

  LK_INLINE Adam(const Settings& s, const Span& span, const Call& call)
      : task_gradient(call, s.maximize, s.decoupled ? 0 : s.weight_decay) {
    const double rate = span.lr.value_or(s.lr);
    const auto t = static_cast<int64_t>(fmin(span.steps(), 1e15));
    step_size = rate / (1 - power(s.beta1, t));
    shrink = s.decoupled ? 1 - rate * s.weight_decay : 1;
    rest1 = 1 - s.beta1;
    beta2 = s.beta2;
    rest2 = 1 - s.beta2;
    debias2 = 1 / sqrt(1 - power(s.beta2, t));
    eps = s.eps;
    two_lambda = 2 * call.strength();
  }

  template <class V>
  LK_INLINE void operator()(Element<V>& e) const {
    V &theta = e[kWeight], &m = e[kMomentum], &v = e[kVariance];
    const V k = e.penalized ? at_most(e[kImportance] * two_lambda, T(kStiffest)) : V{};
    V g = task_gradient(e);
    if (e.penalized) g += k * (theta - e[kAnchor]);
    if (!all_lanes(v <= T(0x1p40))) {
      // Moments a million times larger than anything that acts on the weight now are those of a
      // pull that has ended. They would hold it still for good, so it starts afresh.
      const V bound = (magnitude(g) + k + T(1)) * T(0x1p20);
      m = v > bound * bound ? V{} : m;
      v = v > bound * bound ? V{} : v;
    }
    m = flush_subnormal<T>(m + (g - m) * rest1);
    v = flush_subnormal<T>(v * beta2 + g * rest2 * g);
    theta = theta * shrink - m * step_size / (square_root(v) * debias2 + eps);
  }
};

// Adds the penalty's gradient, at the scale of the gradients that are already there.
template <class T>
struct PenaltyGrad {
  LK_SETTINGS(maximize);
  static constexpr unsigned kWrites = stream_set(kGrad);
  static constexpr unsigned kReads = kWrites | stream_set(kWeight, kImportance, kAnchor);

  T two_lambda, scale, limit;

  LK_INLINE PenaltyGrad(const Settings& s, const Span& span, const Call& call)
      : two_lambda(2 * call.strength()),
        scale((s.maximize ? -1 : 1) * call.grad_scale.value_or(1)),
        limit(span.layout.format(kGrad) == kFloat16 ? 0x1p15f : kLargest) {}

  template <class V>
  LK_INLINE void operator()(Element<V>& e) const {
    const V k = at_most(e[kImportance] * two_lambda, T(kLargest));
    e[kGrad] += at_least(at_most(k * (e[kWeight] - e[kAnchor]) * scale, limit), -limit);
  }
};

template <class T>
struct PenaltyValue {
  LK_SETTINGS();
  static constexpr unsigned kWrites = 0;
  static constexpr unsigned kReads = stream_set(kWeight, kImportance, kAnchor);

  T lambda;

  LK_INLINE PenaltyValue(const Settings&, const Span&, const Call& call)
      : lambda(call.strength()) {}

  template <class V>
  LK_INLINE V operator()(Element<V>& e) const {
    const V gap = e[kWeight] - e[kAnchor];
    return at_most(at_most(e[kImportance] * lambda, T(kLargest)) * gap * gap, T(kLargest));
  }
};

template <class T>
struct SquaredNorm {
  LK_SETTINGS();
  static constexpr unsigned kWrites = 0;
  static constexpr unsigned kReads = stream_set(kGrad);

  T unscale;  // first, because the square of a scaled gradient may overflow

  LK_INLINE SquaredNorm(const Settings&, const Span&, const Call& call)
      : unscale(1 / call.grad_scale.value_or(1)) {}

  template <class V>
  LK_INLINE V operator()(Element<V>& e) const {
    const V x = e[kGrad] * unscale;
    return x * x;
  }
};

// Whether a task may be folded. The sum is NaN if a weight is not finite, and otherwise the number
// of importances, in the gradient's stream, that are negative or no finite float32.
template <class T>
struct Faults {
  LK_SETTINGS();
  static constexpr unsigned kWrites = 0;
  static constexpr unsigned kReads = stream_set(kWeight, kGrad);

  LK_INLINE Faults(const Settings&, const Span&, const Call&) {}

  template <class V>
  LK_INLINE V operator()(Element<V>& e) const {
    const V b = e[kGrad], zero = e[kWeight] * T(0);
    return b >= T(0) ? (b <= T(FLT_MAX) ? zero : zero + T(1)) : zero + T(1);
  }
};

// Folds a new task, anchored at the current weights, into the pair (importance, anchor). Its
// importance is `uniform` plus the gradient's stream. Returns what completing the square leaves
// over.
template <class T>
struct Fold {
  LK_SETTINGS(decay, online, uniform);
  static constexpr unsigned kWrites = stream_set(kImportance, kAnchor);
  static constexpr unsigned kReads = kWrites | stream_set(kWeight, kGrad);

  T decay, uniform;
  bool online;

  LK_INLINE Fold(const Settings& s, const Span&, const Call&)
      : decay(s.decay), uniform(s.uniform), online(s.online) {}

  template <class V>
  LK_INLINE V operator()(Element<V>& e) const {
    const V kept = at_most(e[kImportance] * decay, T(kLargest));
    const V added = at_most(e[kGrad] + uniform, T(kLargest)), gap = e[kWeight] - e[kAnchor];
    const V pull = online ? V{} : kept;  // what holds the anchor back
    e[kImportance] = kept + added;
    const V share = pull > 0 ? added / e[kImportance] : V{};
    e[kAnchor] = pull > 0 ? e[kAnchor] + share * gap : e[kWeight];
    return at_most(pull * share * gap * gap, T(kLargest));
  }
};

// These two move numbers between the gradient's stream and the one stream of codes that a span has.
template <class T>
struct Encode {
  LK_SETTINGS();
  static constexpr unsigned kWrites = kCodable;
  static constexpr unsigned kReads = kCodable | stream_set(kGrad);

  LK_INLINE Encode(const Settings&, const Span&, const Call&) {}

  template <class V>
  LK_INLINE void operator()(Element<V>& e) const {
    e[kMomentum] = e[kVariance] = e[kImportance] = e[kGrad];
  }
};

template <class T>
struct Decode {
  LK_SETTINGS();
  static constexpr unsigned kWrites = stream_set(kGrad);
  static constexpr unsigned kReads = kCodable | kWrites;

  LK_INLINE Decode(const Settings&, const Span&, const Call&) {}

  template <class V>
  LK_INLINE void operator()(Element<V>& e) const {
    e[kGrad] = e[kMomentum] + e[kVariance] + e[kImportance];
  }
};

#define LK_FOR_EACH_RULE(X) \
  X(Momentum)               \
  X(Adam) X(PenaltyGrad) X(PenaltyValue) X(SquaredNorm) X(Faults) X(Fold) X(Encode) X(Decode)

template <class Rule>
constexpr bool kSums = false;
template <template <class> class Rule, class T>
constexpr bool kSums<Rule<T>> = std::is_same_v<std::invoke_result_t<Rule<T>, Element<T>&>, T>;

}  // namespace lk
