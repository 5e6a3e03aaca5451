// The rules: the mathematics of one element, shared by the CPU and CUDA. docs/mathematics.md
// derives the formulas.
//
// A rule's constructor runs once per span, and computes coefficients in double precision. Its call
// operator runs per element in T. The compiler fuses nothing, so the order of operations below
// fixes every bit of the result. A stream that a span lacks reads as zero. If the call operator
// returns a value, the rule is a reduction, and the kernel sums that value over all elements.
//
// Notation: theta is the weight, lambda the penalty's strength, and gap = theta - anchor. The
// *stiffness* k = 2 * lambda * importance is the second derivative of the penalty.
#pragma once

#include <cfloat>

#include "span.h"

namespace lk {

// Declares a rule's settings (its hyperparameters). This is the only place that fixes their order:
// the ops, the table, Python and Triton all look them up by name.
#define LK_SETTINGS(...)            \
  struct Settings {                 \
    __VA_OPT__(double __VA_ARGS__;) \
  };                                \
  static constexpr const char* kSettings = #__VA_ARGS__

// Optimizer steps clamp the stiffness to this value, which already holds a weight at its anchor to
// float32 precision. The clamp keeps the square of the penalty's gradient finite.
constexpr float kMaxStiffness = 0x1p50f;
constexpr float kSaturation = 0x1p126f;  // sums and products are clamped here, to avoid overflow

// The values of all streams at one position, or at one vector register's worth of positions.
template <class V>
struct Element {
  V values[kNumValues];
  bool penalized;  // whether the span has an importance and an anchor
  bool compact;    // whether the momentum is about to be rounded stochastically

  LK_INLINE V& operator[](int stream) { return values[stream]; }

  // a * b + c. A step on compact state is short of instructions, so it fuses the two operations.
  // Any other step rounds twice, as TensorFlow does.
  template <class B, class C>
  LK_INLINE V multiply_add(V a, B b, C c) const {
    return compact ? fused_multiply_add<V>(a, b - V{}, c - V{}) : a * b + c;
  }

  // Without this, state that decays under a zero gradient would get stuck at a subnormal value,
  // which many CPUs handle a hundred times slower. Stochastic rounding reaches zero by itself.
  LK_INLINE V flush_subnormal(V x) const {
    constexpr LaneOf<V> smallest_normal = sizeof(LaneOf<V>) == 4 ? FLT_MIN : DBL_MIN;
    return compact ? x : magnitude(x) < smallest_normal ? V{} : x;
  }
};

// Exponentiation by squaring, because pow() differs in the last bit between platforms.
LK_INLINE double power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent >>= 1, base *= base) {
    if (exponent & 1) result *= base;
  }
  return result;
}

// The gradient of the task's loss, unscaled and with coupled (L2) weight decay added.
template <class T>
struct TaskGradient {
  T unscale, weight_decay;
  bool decays;

  LK_INLINE TaskGradient(const CallScalars& call, bool maximize, double weight_decay)
      : unscale((maximize ? -1 : 1) / call.grad_scale.value_or(1)),
        weight_decay(weight_decay),
        decays(this->weight_decay != 0) {}

  template <class V>
  LK_INLINE V operator()(Element<V>& e) const {
    const V g = e[kGrad] * unscale;
    return decays ? e.multiply_add(e[kWeight], weight_decay, g) : g;
  }
};

// TensorFlow's ApplyMomentum, with the gradient of strength * importance * (theta - anchor)^2.
template <class T>
struct Momentum {
  LK_SETTINGS(lr, momentum, dampening, weight_decay, nesterov, maximize);
  static constexpr unsigned kWrites = stream_set(kWeight, kMomentum, kCorrection);
  static constexpr unsigned kReads = kWrites | stream_set(kGrad, kImportance, kAnchor);

  TaskGradient<T> task_gradient;
  T lr, mu, grad_factor, two_lambda;
  T lr_c, lr_d;   // one step moves theta by -(lr_c * g + lr_d * v)
  T surely_soft;  // a stiffness up to this one needs neither the clamp nor an implicit step
  bool nesterov;

  LK_INLINE Momentum(const Settings& s, const Span& span, const CallScalars& call)
      : task_gradient(call, s.maximize, s.weight_decay) {
    const double rate = span.lr.value_or(s.lr);
    // As in torch.optim.SGD, the first gradient enters undamped.
    const double undamped = s.momentum == 0 || span.steps() == 1 ? 1 : 1 - s.dampening;
    lr = rate;
    mu = s.momentum;
    grad_factor = undamped;
    two_lambda = 2 * call.strength();
    nesterov = s.nesterov;
    lr_c = rate * (nesterov ? 1 + s.momentum * undamped : undamped);
    lr_d = rate * (nesterov ? s.momentum * s.momentum : s.momentum);
    surely_soft = smaller<double>(kMaxStiffness, 0.49 / fabs(rate));
  }

  template <class V>
  LK_INLINE void operator()(Element<V>& e) const {
    V &theta = e[kWeight], &v = e[kMomentum];
    V g = task_gradient(e);
    if (e.penalized) {
      const V stiffness = e[kImportance] * two_lambda, gap = theta - e[kAnchor];
      if (all_at_most(stiffness, surely_soft)) [[likely]] {
        g = e.multiply_add(stiffness, gap, g);
      } else {
        const V k = at_most(stiffness, T(kMaxStiffness));
        const auto soft = k * lr <= T(0.5);
        // An explicit step would make a stiff weight overshoot and diverge, so take the penalty's
        // gradient at the new weight (an implicit step). A very stiff weight also drops its
        // momentum, which may have grown without bound while the learning rate was lower.
        v = soft ? v : k * lr_c > T(4) ? V{} : v;
        g = soft ? e.multiply_add(k, gap, g) : (g + k * (gap - v * lr_d)) / (k * lr_c + T(1));
      }
    }
    v = e.flush_subnormal(e.multiply_add(v, mu, g * grad_factor));
    if (nesterov && !e.compact) {
      theta -= g * lr + (v * mu) * lr;  // TensorFlow's order, which takes an operation more
    } else {
      theta = e.multiply_add(nesterov ? e.multiply_add(v, mu, g) : v, -lr, theta);
    }
  }
};

// Adam and AdamW. The penalty's gradient is added to the task's before the moments are updated.
template <class T>
struct Adam {
  LK_SETTINGS(lr, beta1, beta2, eps, weight_decay, decoupled, maximize);
  static constexpr unsigned kWrites = stream_set(kWeight, kMomentum, kVariance, kCorrection);
  static constexpr unsigned kReads = kWrites | stream_set(kGrad, kImportance, kAnchor);

  TaskGradient<T> task_gradient;
  T step_size, decay_factor, one_minus_beta1, beta2, one_minus_beta2, bias_correction2, eps,
      two_lambda;

  LK_INLINE Adam(const Settings& s, const Span& span, const CallScalars& call)
      : task_gradient(call, s.maximize, s.decoupled ? 0 : s.weight_decay) {
    const double rate = span.lr.value_or(s.lr);
    const auto t = static_cast<int64_t>(fmin(span.steps(), 1e15));
    step_size = rate / (1 - power(s.beta1, t));
    decay_factor = s.decoupled ? 1 - rate * s.weight_decay : 1;
    one_minus_beta1 = 1 - s.beta1;
    beta2 = s.beta2;
    one_minus_beta2 = 1 - s.beta2;
    bias_correction2 = 1 / sqrt(1 - power(s.beta2, t));
    eps = s.eps;
    two_lambda = 2 * call.strength();
  }

  template <class V>
  LK_INLINE void operator()(Element<V>& e) const {
    V &theta = e[kWeight], &m = e[kMomentum], &v = e[kVariance];
    const V k = e.penalized ? at_most(e[kImportance] * two_lambda, T(kMaxStiffness)) : V{};
    V g = task_gradient(e);
    if (e.penalized) g = e.multiply_add(k, theta - e[kAnchor], g);
    if (!all_at_most(v, 0x1p40)) [[unlikely]] {
      // Moments a million times larger than the current gradient and stiffness are left over from a
      // penalty that was since weakened or released. They would freeze the weight, so reset them.
      const V bound = exact_multiply_add(magnitude(g) + k, T(0x1p20), T(0x1p20));
      m = v > bound * bound ? V{} : m;
      v = v > bound * bound ? V{} : v;
    }
    // A compact variance would take thousands of steps to decay through the subnormals. Adding the
    // smallest normal number keeps it above them, and costs no instruction. Adding -0 does nothing.
    const V square = e.multiply_add(g * one_minus_beta2, g, e.compact ? T(FLT_MIN) : -T(0));
    m = e.flush_subnormal(e.multiply_add(g - m, one_minus_beta1, m));
    v = e.flush_subnormal(e.multiply_add(v, beta2, square));
    const V update = m * step_size / e.multiply_add(square_root(v), bias_correction2, eps);
    theta = e.multiply_add(theta, decay_factor, -update);
  }
};

// Adds the penalty's gradient to the gradient stream, multiplied by GradScaler's scale if any.
template <class T>
struct PenaltyGrad {
  LK_SETTINGS(maximize);
  static constexpr unsigned kWrites = stream_set(kGrad);
  static constexpr unsigned kReads = kWrites | stream_set(kWeight, kImportance, kAnchor);

  T two_lambda, scale, limit;

  LK_INLINE PenaltyGrad(const Settings& s, const Span& span, const CallScalars& call)
      : two_lambda(2 * call.strength()),
        scale((s.maximize ? -1 : 1) * call.grad_scale.value_or(1)),
        limit(span.layout.format(kGrad) == kFloat16 ? 0x1p15f : kSaturation) {}

  template <class V>
  LK_INLINE void operator()(Element<V>& e) const {
    const V k = at_most(e[kImportance] * two_lambda, T(kSaturation));
    e[kGrad] += at_least(at_most(k * (e[kWeight] - e[kAnchor]) * scale, limit), -limit);
  }
};

// Sums lambda * importance * gap^2.
template <class T>
struct PenaltyValue {
  LK_SETTINGS();
  static constexpr unsigned kWrites = 0;
  static constexpr unsigned kReads = stream_set(kWeight, kImportance, kAnchor);

  T lambda;

  LK_INLINE PenaltyValue(const Settings&, const Span&, const CallScalars& call)
      : lambda(call.strength()) {}

  template <class V>
  LK_INLINE V operator()(Element<V>& e) const {
    const V gap = e[kWeight] - e[kAnchor];
    return at_most(at_most(e[kImportance] * lambda, T(kSaturation)) * gap * gap, T(kSaturation));
  }
};

// Sums the squares of the unscaled gradient, for gradient clipping.
template <class T>
struct SquaredNorm {
  LK_SETTINGS();
  static constexpr unsigned kWrites = 0;
  static constexpr unsigned kReads = stream_set(kGrad);

  T unscale;  // applied before squaring, because the square of a scaled gradient may overflow

  LK_INLINE SquaredNorm(const Settings&, const Span&, const CallScalars& call)
      : unscale(1 / call.grad_scale.value_or(1)) {}

  template <class V>
  LK_INLINE V operator()(Element<V>& e) const {
    const V x = e[kGrad] * unscale;
    return x * x;
  }
};

// Validates the input of Fold, with the new task's importance in the gradient stream. The sum is
// NaN if a weight is not finite. Otherwise it counts the importances that are negative, NaN, or too
// large for float32.
template <class T>
struct CountInvalid {
  LK_SETTINGS();
  static constexpr unsigned kWrites = 0;
  static constexpr unsigned kReads = stream_set(kWeight, kGrad);

  LK_INLINE CountInvalid(const Settings&, const Span&, const CallScalars&) {}

  template <class V>
  LK_INLINE V operator()(Element<V>& e) const {
    const V b = e[kGrad], zero = e[kWeight] * T(0);
    return b >= T(0) ? (b <= T(FLT_MAX) ? zero : zero + T(1)) : zero + T(1);
  }
};

// Merges a new task's quadratic penalty, anchored at the current weights, into the stored pair
// (importance, anchor) by completing the square. The new task's importance is `uniform` plus the
// gradient stream. Sums the constant that completing the square leaves over.
template <class T>
struct Fold {
  LK_SETTINGS(decay, online, uniform);
  static constexpr unsigned kWrites = stream_set(kImportance, kAnchor);
  static constexpr unsigned kReads = kWrites | stream_set(kWeight, kGrad);

  T decay, uniform;
  bool online;

  LK_INLINE Fold(const Settings& s, const Span&, const CallScalars&)
      : decay(s.decay), uniform(s.uniform), online(s.online) {}

  template <class V>
  LK_INLINE V operator()(Element<V>& e) const {
    const V kept = at_most(e[kImportance] * decay, T(kSaturation));
    const V added = at_most(e[kGrad] + uniform, T(kSaturation)), gap = e[kWeight] - e[kAnchor];
    const V anchored = online ? V{} : kept;  // the importance that stays with the old anchor
    e[kImportance] = kept + added;
    const V fraction = anchored > 0 ? added / e[kImportance] : V{};
    e[kAnchor] = anchored > 0 ? e[kAnchor] + fraction * gap : e[kWeight];
    return at_most(anchored * fraction * gap * gap, T(kSaturation));
  }
};

// Encode quantizes the gradient stream into the span's only quantized stream. Decode is its
// inverse. Both just copy, because the codecs convert and absent streams read as zero.
template <class T>
struct Encode {
  LK_SETTINGS();
  static constexpr unsigned kWrites = kQuantizable;
  static constexpr unsigned kReads = kQuantizable | stream_set(kGrad);

  LK_INLINE Encode(const Settings&, const Span&, const CallScalars&) {}

  template <class V>
  LK_INLINE void operator()(Element<V>& e) const {
    e[kMomentum] = e[kGrad];
    e[kVariance] = e[kImportance] = magnitude(e[kGrad]);
  }
};

template <class T>
struct Decode {
  LK_SETTINGS();
  static constexpr unsigned kWrites = stream_set(kGrad);
  static constexpr unsigned kReads = kQuantizable | kWrites;

  LK_INLINE Decode(const Settings&, const Span&, const CallScalars&) {}

  template <class V>
  LK_INLINE void operator()(Element<V>& e) const {
    e[kGrad] = e[kMomentum] + e[kVariance] + e[kImportance];
  }
};

#define LK_FOR_EACH_RULE(X) \
  X(Momentum)               \
  X(Adam) X(PenaltyGrad) X(PenaltyValue) X(SquaredNorm) X(CountInvalid) X(Fold) X(Encode) X(Decode)

// Whether a rule is an optimizer's step.
template <class Rule>
constexpr bool kIsStep = Rule::kWrites >> kWeight & 1;

// Whether a rule returns a value to be summed.
template <class Rule>
constexpr bool kIsReduction = false;
template <template <class> class Rule, class T>
constexpr bool kIsReduction<Rule<T>> =
    std::is_same_v<std::invoke_result_t<Rule<T>, Element<T>&>, T>;

}  // namespace lk
