"""csrc/rules.h in Triton, operation for operation, so that the bits agree.

Each rule is two functions. The first turns a span's settings into coefficients, in float64. The
second maps an element (theta, g, m, v, b, anchor) to the new element and its term of the sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .storage import ANCHOR, GRAD, IMPORTANCE, MOMENTUM, VARIANCE, WEIGHT


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's `/` and `sqrt` are approximate in float32."""
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def _square_root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def _flush_subnormal(x: tl.tensor) -> tl.tensor:
    TINY: tl.constexpr = 2.0**-126 if x.dtype == tl.float32 else 2.0**-1022
    return tl.where(tl.abs(x) < tl.full((), TINY, x.dtype), 0, x)


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    result = tl.full((), 1, tl.float64)
    while exponent > 0:
        result = tl.where(exponent & 1 == 1, result * base, result)
        exponent >>= 1
        base *= base
    return result


@triton.jit
def _task_gradient(e: tl.tuple, unscale: tl.tensor, weight_decay: tl.tensor) -> tl.tensor:
    g = e[GRAD] * unscale
    return tl.where(weight_decay != 0, g + e[WEIGHT] * weight_decay, g)


@triton.jit
def momentum_coefficients(
    s: tl.tuple, steps: tl.tensor, strength: tl.tensor, grad_scale: tl.tensor
) -> tl.tuple:
    lr, mu, dampening, weight_decay, nesterov, maximize, _ = s
    admitted = tl.where((mu == 0) | (steps == 1), 1, 1 - dampening)
    lr_c = lr * tl.where(nesterov != 0, 1 + mu * admitted, admitted)
    lr_d = lr * tl.where(nesterov != 0, mu * mu, mu)
    unscale = tl.where(maximize != 0, -1 / grad_scale, 1 / grad_scale)
    return unscale, weight_decay, lr, mu, admitted, 2 * strength, lr_c, lr_d, nesterov


@triton.jit
def momentum(c: tl.tuple, e: tl.tuple, PENALIZED: tl.constexpr) -> tl.tuple:
    unscale, weight_decay, lr, mu, admitted, two_lambda, lr_c, lr_d, nesterov = c
    theta, _, v, variance, b, anchor = e
    g = _task_gradient(e, unscale, weight_decay)
    if PENALIZED:
        k, gap = b * two_lambda, theta - anchor
        soft = k * lr <= 0.5
        # Soft weights divide 1, because a zero would send the whole warp down the slow path.
        stiff = _divide(tl.where(soft, 1, g + k * (gap - v * lr_d)), k * lr_c + 1)
        g = tl.where(soft, g + k * gap, stiff)
    v = _flush_subnormal(v * mu + g * admitted)
    theta -= tl.where(nesterov != 0, g * lr + (v * mu) * lr, v * lr)
    return (theta, g, v, variance, b, anchor), 0


@triton.jit
def adam_coefficients(
    s: tl.tuple, steps: tl.tensor, strength: tl.tensor, grad_scale: tl.tensor
) -> tl.tuple:
    lr, beta1, beta2, eps, weight_decay, decoupled, maximize = s
    t = tl.minimum(steps, 1e15).to(tl.int64)
    unscale = tl.where(maximize != 0, -1 / grad_scale, 1 / grad_scale)
    coupled = tl.where(decoupled != 0, 0, weight_decay)
    step_size = lr / (1 - _power(beta1, t))
    shrink = tl.where(decoupled != 0, 1 - lr * weight_decay, 1)
    debias2 = 1 / tl.sqrt(1 - _power(beta2, t))
    rest1, rest2 = 1 - beta1, 1 - beta2
    return unscale, coupled, step_size, shrink, rest1, beta2, rest2, debias2, eps, 2 * strength


@triton.jit
def adam(c: tl.tuple, e: tl.tuple, PENALIZED: tl.constexpr) -> tl.tuple:
    unscale, weight_decay, step_size, shrink, rest1, beta2, rest2, debias2, eps, two_lambda = c
    theta, _, m, v, b, anchor = e
    g = _task_gradient(e, unscale, weight_decay)
    if PENALIZED:
        g += b * two_lambda * (theta - anchor)
    m = _flush_subnormal(m + (g - m) * rest1)
    v = _flush_subnormal(v * beta2 + g * rest2 * g)
    theta = theta * shrink - _divide(m * step_size, _square_root(v) * debias2 + eps)
    return (theta, g, m, v, b, anchor), 0


@triton.jit
def penalty_coefficients(
    s: tl.tuple, steps: tl.tensor, strength: tl.tensor, grad_scale: tl.tensor
) -> tl.tuple:
    return strength, 2 * strength * grad_scale, 1 / grad_scale


@triton.jit
def penalty_grad(c: tl.tuple, e: tl.tuple, PENALIZED: tl.constexpr) -> tl.tuple:
    theta, g, m, v, b, anchor = e
    return (theta, g + b * c[1] * (theta - anchor), m, v, b, anchor), 0


@triton.jit
def penalty_value(c: tl.tuple, e: tl.tuple, PENALIZED: tl.constexpr) -> tl.tuple:
    gap = e[WEIGHT] - e[ANCHOR]
    return e, e[IMPORTANCE] * c[0] * gap * gap


@triton.jit
def squared_norm(c: tl.tuple, e: tl.tuple, PENALIZED: tl.constexpr) -> tl.tuple:
    x = e[WEIGHT] * c[2]
    return e, x * x


@triton.jit
def fold_coefficients(
    s: tl.tuple, steps: tl.tensor, strength: tl.tensor, grad_scale: tl.tensor
) -> tl.tuple:
    return s[0], s[1]


@triton.jit
def fold(c: tl.tuple, e: tl.tuple, PENALIZED: tl.constexpr) -> tl.tuple:
    decay, online = c
    theta, addition, m, v, b, anchor = e
    kept, gap = b * decay, theta - anchor
    pull = tl.where(online != 0, 0, kept)
    b = kept + addition
    share = tl.where(pull > 0, _divide(addition, b), 0)
    anchor = tl.where(pull > 0, anchor + share * gap, theta)
    return (theta, addition, m, v, b, anchor), pull * share * gap * gap


class Rule(NamedTuple):
    coefficients: triton.JITFunction
    coefficient_count: int
    apply: triton.JITFunction
    writes: int  # a bit for each stream


def _streams(*streams: tl.constexpr) -> int:
    return sum(1 << stream.value for stream in streams)


RULES = {
    "Momentum": Rule(momentum_coefficients, 9, momentum, _streams(WEIGHT, MOMENTUM)),
    "Adam": Rule(adam_coefficients, 10, adam, _streams(WEIGHT, MOMENTUM, VARIANCE)),
    "PenaltyGrad": Rule(penalty_coefficients, 3, penalty_grad, _streams(GRAD)),
    "PenaltyValue": Rule(penalty_coefficients, 3, penalty_value, 0),
    "SquaredNorm": Rule(penalty_coefficients, 3, squared_norm, 0),
    "Fold": Rule(fold_coefficients, 2, fold, _streams(IMPORTANCE, ANCHOR)),
}
