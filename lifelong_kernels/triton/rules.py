"""csrc/rules.h in Triton, operation for operation, so that the bits agree.

Each rule is two functions; csrc/rules.h explains the mathematics. The first function computes the
float64 coefficients `c` from the step count, the strength, the gradient scale and the rule's
settings. The second maps an element `e` to the new element and, for a reduction, the value to sum.
An element is (theta, g, m, v, b, anchor): weight, gradient, momentum, variance, importance, anchor.
"""

from collections import namedtuple
from typing import Any

import triton
import triton.language as tl

from .._native.extension import _C
from .storage import (
    ABSENT,
    ANCHOR,
    FLOAT16,
    GRAD,
    IMPORTANCE,
    INTERPRETED,
    WEIGHT,
    format_of,
    is_compact,
)

MAX_STIFFNESS, SATURATION = tl.constexpr(2.0**50), tl.constexpr(2.0**126)
FLT_MIN, FLT_MAX = tl.constexpr(2.0**-126), tl.constexpr((2 - 2.0**-23) * 2.0**127)


def _inputs_type(rule: str) -> Any:
    """Names the inputs of a coefficient function, so that only csrc orders the rule's settings."""
    return namedtuple("Inputs", ("steps", "strength", "grad_scale", *_C.rule_settings[rule]))


MomentumInputs, AdamInputs = _inputs_type("Momentum"), _inputs_type("Adam")
PenaltyGradInputs, FoldInputs = _inputs_type("PenaltyGrad"), _inputs_type("Fold")


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a * b`, protected from being fused with a following addition.

    On Blackwell, Triton 3.6 pairs up float32 operations, and its ptxas fuses a paired multiply and
    add even with fusion disabled.
    """
    if INTERPRETED or a.dtype != tl.float32:
        return a * b
    else:
        return tl.inline_asm_elementwise(
            "mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1
        )


@triton.jit
def _emulated_fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """For the interpreter, whose `fma` rounds twice.

    The product is exact in float64. The sum is rounded to odd, so that it cannot pass for a tie.
    """
    product = a.to(tl.float64) * b
    total = product + c
    error = (product - (total - (total - product))) + (c - (total - product))  # Knuth's TwoSum
    toward_exact = tl.where(error * total > 0, 1, tl.where(error * total < 0, -1, 0))
    bits = total.to(tl.int64, bitcast=True)
    odd = tl.where(bits & 1 == 0, bits + toward_exact, bits)
    return odd.to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def _multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """`a * b + c`, rounded once for compact state and otherwise twice."""
    if not is_compact(LAYOUT):
        return _times(a, b) + c
    elif INTERPRETED:
        return _emulated_fma(a, b, c)
    else:  # not tl.fma, so that any paired fma in Blackwell's code shows an unwanted fusion
        ASM: tl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(ASM, "=f,f,f,f", [a, b, c], tl.float32, True, 1)


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded division. Triton's `/`, like its `sqrt`, is approximate in float32."""
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def _square_root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def _flush_subnormal(x: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    SMALLEST_NORMAL: tl.constexpr = FLT_MIN if x.dtype == tl.float32 else 2.0**-1022
    is_subnormal = tl.abs(x) < tl.full((), SMALLEST_NORMAL, x.dtype)
    return x if is_compact(LAYOUT) else tl.where(is_subnormal, 0, x)


@triton.jit
def _at_most(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.minimum(x, tl.full((), LIMIT, x.dtype), tl.PropagateNan.ALL)


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    result = tl.full((), 1, tl.float64)
    while exponent > 0:
        result = tl.where(exponent & 1 == 1, result * base, result)
        exponent >>= 1
        base *= base
    return result


@triton.jit
def _task_gradient(
    e: tl.tuple, unscale: tl.tensor, weight_decay: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    g = _times(e[GRAD], unscale)
    return tl.where(weight_decay != 0, _multiply_add(e[WEIGHT], weight_decay, g, LAYOUT), g)


@triton.jit
def momentum_coefficients(inputs: tl.tuple) -> tl.tuple:
    s = MomentumInputs(*inputs)
    lr, mu, nesterov = s.lr, s.momentum, s.nesterov
    grad_factor = tl.where((mu == 0) | (s.steps == 1), 1, 1 - s.dampening)
    lr_c = lr * tl.where(nesterov != 0, 1 + mu * grad_factor, grad_factor)
    lr_d = lr * tl.where(nesterov != 0, mu * mu, mu)
    unscale = tl.where(s.maximize != 0, -1 / s.grad_scale, 1 / s.grad_scale)
    return unscale, s.weight_decay, lr, mu, grad_factor, 2 * s.strength, lr_c, lr_d, nesterov


@triton.jit
def apply_momentum(c: tl.tuple, e: tl.tuple, LAYOUT: tl.constexpr) -> tl.tuple:
    unscale, weight_decay, lr, mu, grad_factor, two_lambda, lr_c, lr_d, nesterov = c
    theta, _, v, variance, b, anchor = e
    g = _task_gradient(e, unscale, weight_decay, LAYOUT)
    if format_of(LAYOUT, IMPORTANCE) != ABSENT:
        k, gap = _at_most(b * two_lambda, MAX_STIFFNESS), theta - anchor
        soft = k * lr <= 0.5
        v = tl.where(soft, v, tl.where(k * lr_c > 4, 0, v))
        # Unused lanes get the numerator 1: a zero would send the warp down division's slow path.
        numerator = tl.where(soft, 1, g + _times(k, gap - _times(v, lr_d)))
        stiff = _divide(numerator, _times(k, lr_c) + 1)
        g = tl.where(soft, _multiply_add(k, gap, g, LAYOUT), stiff)
    v = _flush_subnormal(_multiply_add(v, mu, _times(g, grad_factor), LAYOUT), LAYOUT)
    if is_compact(LAYOUT):
        direction = tl.where(nesterov != 0, _multiply_add(v, mu, g, LAYOUT), v)
        theta = _multiply_add(direction, -lr, theta, LAYOUT)
    else:
        theta -= tl.where(nesterov != 0, _times(g, lr) + _times(v * mu, lr), _times(v, lr))
    return (theta, g, v, variance, b, anchor), 0


@triton.jit
def adam_coefficients(inputs: tl.tuple) -> tl.tuple:
    s = AdamInputs(*inputs)
    t = tl.minimum(s.steps, 1e15).to(tl.int64)
    unscale = tl.where(s.maximize != 0, -1 / s.grad_scale, 1 / s.grad_scale)
    coupled = tl.where(s.decoupled != 0, 0, s.weight_decay)
    step_size = s.lr / (1 - _power(s.beta1, t))
    decay_factor = tl.where(s.decoupled != 0, 1 - s.lr * s.weight_decay, 1)
    bias_correction2 = 1 / tl.sqrt(1 - _power(s.beta2, t))
    for_weights = unscale, coupled, step_size, decay_factor
    for_moments = 1 - s.beta1, s.beta2, 1 - s.beta2, bias_correction2, s.eps, 2 * s.strength
    return for_weights + for_moments


@triton.jit
def apply_adam(c: tl.tuple, e: tl.tuple, LAYOUT: tl.constexpr) -> tl.tuple:
    unscale, weight_decay, step_size, decay_factor = c[:4]
    one_minus_beta1, beta2, one_minus_beta2, bias_correction2, eps, two_lambda = c[4:]
    theta, _, m, v, b, anchor = e
    g = _task_gradient(e, unscale, weight_decay, LAYOUT)
    k = b  # zeros, unless the span has an importance
    if format_of(LAYOUT, IMPORTANCE) != ABSENT:
        k = _at_most(b * two_lambda, MAX_STIFFNESS)
        g = _multiply_add(k, theta - anchor, g, LAYOUT)
    MILLION = tl.full((), 2.0**20, g.dtype)
    bound = _multiply_add(tl.abs(g) + k, MILLION, MILLION, LAYOUT)
    outdated = v > bound * bound
    m, v = tl.where(outdated, 0, m), tl.where(outdated, 0, v)
    if is_compact(LAYOUT):
        square = _multiply_add(g * one_minus_beta2, g, tl.full((), FLT_MIN, g.dtype), LAYOUT)
    else:
        square = _times(g * one_minus_beta2, g)
    m = _flush_subnormal(_multiply_add(g - m, one_minus_beta1, m, LAYOUT), LAYOUT)
    v = _flush_subnormal(_multiply_add(v, beta2, square, LAYOUT), LAYOUT)
    denominator = _multiply_add(_square_root(v), bias_correction2, eps, LAYOUT)
    theta = _multiply_add(theta, decay_factor, _divide(m * -step_size, denominator), LAYOUT)
    return (theta, g, m, v, b, anchor), 0


@triton.jit
def grad_coefficients(inputs: tl.tuple) -> tl.tuple:
    s = PenaltyGradInputs(*inputs)
    return 2 * s.strength, tl.where(s.maximize != 0, -s.grad_scale, s.grad_scale)


@triton.jit
def penalty_grad(c: tl.tuple, e: tl.tuple, LAYOUT: tl.constexpr) -> tl.tuple:
    two_lambda, scale = c
    theta, g, m, v, b, anchor = e
    LIMIT: tl.constexpr = 2.0**15 if format_of(LAYOUT, GRAD) == FLOAT16 else SATURATION
    term_grad = _at_most(_at_most(b * two_lambda, SATURATION) * (theta - anchor) * scale, LIMIT)
    return (theta, g + tl.where(term_grad < -LIMIT, -LIMIT, term_grad), m, v, b, anchor), 0


@triton.jit
def default_coefficients(inputs: tl.tuple) -> tl.tuple:
    _, strength, grad_scale = inputs
    return strength, 1 / grad_scale


@triton.jit
def penalty_value(c: tl.tuple, e: tl.tuple, LAYOUT: tl.constexpr) -> tl.tuple:
    gap = e[WEIGHT] - e[ANCHOR]
    return e, _at_most(_at_most(e[IMPORTANCE] * c[0], SATURATION) * gap * gap, SATURATION)


@triton.jit
def squared_norm(c: tl.tuple, e: tl.tuple, LAYOUT: tl.constexpr) -> tl.tuple:
    x = e[GRAD] * c[1]
    return e, x * x


@triton.jit
def count_invalid(c: tl.tuple, e: tl.tuple, LAYOUT: tl.constexpr) -> tl.tuple:
    b, zero = e[GRAD], e[WEIGHT] * 0
    return e, tl.where((b >= 0) & (b <= FLT_MAX), zero, zero + 1)


@triton.jit
def fold_coefficients(inputs: tl.tuple) -> tl.tuple:
    s = FoldInputs(*inputs)
    return s.decay, s.online, s.uniform


@triton.jit
def fold(c: tl.tuple, e: tl.tuple, LAYOUT: tl.constexpr) -> tl.tuple:
    decay, online, uniform = c
    theta, g, m, v, b, anchor = e
    kept, added = _at_most(b * decay, SATURATION), _at_most(g + uniform, SATURATION)
    gap = theta - anchor
    anchored = tl.where(online != 0, 0, kept)
    b = kept + added
    fraction = tl.where(anchored > 0, _divide(added, b), 0)
    anchor = tl.where(anchored > 0, anchor + _times(fraction, gap), theta)
    return (theta, g, m, v, b, anchor), _at_most(anchored * fraction * gap * gap, SATURATION)


@triton.jit
def encode(c: tl.tuple, e: tl.tuple, LAYOUT: tl.constexpr) -> tl.tuple:
    theta, g, _, _, _, anchor = e
    return (theta, g, g, tl.abs(g), tl.abs(g), anchor), 0


@triton.jit
def decode(c: tl.tuple, e: tl.tuple, LAYOUT: tl.constexpr) -> tl.tuple:
    theta, _, m, v, b, anchor = e
    return (theta, m + v + b, m, v, b, anchor), 0


TritonRule = namedtuple("TritonRule", ("coefficients", "coefficient_count", "apply"))
RULES = {
    "Momentum": TritonRule(momentum_coefficients, 9, apply_momentum),
    "Adam": TritonRule(adam_coefficients, 10, apply_adam),
    "PenaltyGrad": TritonRule(grad_coefficients, 2, penalty_grad),
    "PenaltyValue": TritonRule(default_coefficients, 2, penalty_value),
    "SquaredNorm": TritonRule(default_coefficients, 2, squared_norm),
    "CountInvalid": TritonRule(default_coefficients, 2, count_invalid),
    "Fold": TritonRule(fold_coefficients, 3, fold),
    "Encode": TritonRule(default_coefficients, 2, encode),
    "Decode": TritonRule(default_coefficients, 2, decode),
}
