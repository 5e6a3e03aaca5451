"""The documented mathematics in plain float64 PyTorch, and ways to compare with it."""

import torch

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def as_float64(tensor):
    return tensor.detach().cpu().double()


def momentum(theta, grad, v, b, anchor, *, lr, momentum, nesterov, strength, weight_decay=0.0):
    theta, grad, v, b, anchor = map(as_float64, (theta, grad, v, b, anchor))
    g, k = grad + weight_decay * theta, 2 * strength * b
    c, d = (1 + momentum, momentum**2) if nesterov else (1, momentum)
    v = torch.where((lr * k > 0.5) & (lr * c * k > 4), 0, v)
    implicit = (g + k * (theta - anchor - lr * d * v)) / (1 + lr * c * k)
    g = torch.where(lr * k <= 0.5, g + k * (theta - anchor), implicit)
    v = momentum * v + g
    return theta - lr * (g + momentum * v if nesterov else v), v


def adamw(theta, grad, m, v, b, anchor, *, t, lr, betas, eps, weight_decay, strength):
    theta, grad, m, v, b, anchor = map(as_float64, (theta, grad, m, v, b, anchor))
    g = grad + 2 * strength * b * (theta - anchor)
    m = betas[0] * m + (1 - betas[0]) * g
    v = betas[1] * v + (1 - betas[1]) * g * g
    update = m / (1 - betas[0] ** t) / ((v / (1 - betas[1] ** t)).sqrt() + eps)
    return theta * (1 - lr * weight_decay) - lr * update, m, v


def assert_near(actual, expected):
    """Within one rounding to a 16-bit dtype, or a few float32 or float64 operations."""
    eps = torch.finfo(actual.dtype).eps
    rtol, atol = (eps, 1e-5) if actual.element_size() == 2 else (32 * eps, 64 * eps)
    torch.testing.assert_close(as_float64(actual), as_float64(expected), rtol=rtol, atol=atol)


def assert_same(actual, expected):
    """Equal values, NaN for NaN, in tensors or any nesting of them."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)
