"""The kernels as stateless functions, for custom optimizers and compiled training steps.

Each function is also registered under `torch.ops.lifelong_kernels`. All of them share these rules:

- A tensor argument is one tensor (such as a flat buffer) or a list of tensors, all on one device.
- Elements pair by index, whatever the strides.
- `None` in an optional list leaves that entry out. A missing gradient reads as zero, and a
  parameter with no importance and no anchor has no penalty.
- Every argument is checked before any tensor is written.
- `backend` is "native" (C++ or CUDA), "triton", or "auto". "auto" means native, except on a GPU
  for which this build has no usable CUDA code.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._native import extension

__all__ = [
    "add_penalty_grad_",
    "apply_adam_",
    "apply_momentum_",
    "fold_",
    "penalty_value",
    "squared_norm",
]

Tensors = Tensor | Sequence[Tensor | None]
_Op = Callable[..., Any]

# A registered op's Tensor[] argument cannot hold None, so this tensor stands for it.
ABSENT = torch.empty(0, dtype=torch.bool, device="cpu")
_SETTINGS = extension._C.rule_settings


def check_backend(backend: str) -> str:
    """Returns `backend`, or raises ValueError if it names no back end."""
    if backend not in ("auto", "native", "triton"):
        raise ValueError(f"backend must be 'auto', 'native' or 'triton', not {backend!r}")
    return backend


def _as_list(tensors: Tensors | None) -> list[Tensor]:
    if tensors is None:
        return []
    if isinstance(tensors, Tensor):
        return [tensors]
    return [ABSENT if tensor is None else tensor for tensor in tensors]


def _mark_changed(tensors: Sequence[Tensor]) -> None:
    """Lets autograd notice that tensors which it saved have been overwritten."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(tensors)


def _step(op: _Op, rule: str, tensors: tuple, settings: dict[str, Any], options: tuple) -> None:
    """Calls an optimizer's op. `tensors` and `options` are in the order of its schema."""
    lists = [_as_list(argument) for argument in tensors]
    lrs = [settings["lr"]] if isinstance(settings["lr"], Tensor) else []
    values = [0.0 if lrs and name == "lr" else float(settings[name]) for name in _SETTINGS[rule]]
    if any(lists):
        op(*lists, lrs, values, [], *options)
        _mark_changed(lists[0])


def apply_momentum_(
    params: Tensors,
    grads: Tensors,
    accums: Tensors | None,
    *,
    lr: float | Tensor,
    momentum: float,
    nesterov: bool = False,
    importances: Tensors | None = None,
    anchors: Tensors | None = None,
    strength: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    maximize: bool = False,
    corrections: Tensors | None = None,
    steps: Tensors | None = None,
    stochastic: bool = False,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    backend: str = "auto",
) -> None:
    """Takes one step of SGD with momentum and the penalty, in place and in one pass over memory.

    Without a penalty, this is TensorFlow's ApplyMomentum:

        g      = grad / grad_scale + weight_decay * param
                 + 2 * strength * importance * (param - anchor)
        accum  = accum * momentum + g * (1 - dampening)
        param -= g * lr + accum * momentum * lr   if nesterov else   accum * lr

    Where `2 * strength * importance * lr > 0.5`, the penalty's gradient is taken at the new weight
    (an implicit step), which is stable at any strength.

    Args:
        params: The weights, which are updated.
        grads: The gradients of the task's loss.
        accums: The momentum buffers, which are updated. May be None if `momentum` is 0.
        lr: The learning rate. Pass a tensor to change it in a compiled or captured graph.
        momentum: The momentum factor.
        nesterov: Use Nesterov momentum.
        importances: The importance of each weight. None means no penalty.
        anchors: The values that the penalty pulls the weights toward.
        strength: The penalty's overall factor.
        dampening: As in `torch.optim.SGD`. Needs `steps`, because the first step is not dampened.
        weight_decay: The coupled (L2) weight decay.
        maximize: Negate `grads`. The penalty is still minimized.
        corrections: For 16-bit `params`, int16 tensors that start at zero and keep the weights' low
            bits, so that small updates add up. Without them, results are rounded to 16 bits.
        steps: One float64 step count for each parameter, which starts at zero and is incremented.
        stochastic: Round 16-bit results stochastically instead of to nearest. Needs `steps`.
        grad_scale: GradScaler's scale, which `grads` are divided by.
        found_inf: GradScaler's flag. If it is nonzero, nothing changes.
        backend: "auto", "native" or "triton".

    Raises:
        RuntimeError: An argument has the wrong length, shape, dtype, device or range, or a tensor
            that would be written shares memory with another. Nothing has changed in that case.

    Example:
        >>> param, grad, accum = torch.ones(2), torch.tensor([1.0, 2.0]), torch.zeros(2)
        >>> lk.ops.apply_momentum_(param, grad, accum, lr=0.25, momentum=0.9)
        >>> param.tolist()
        [0.75, 0.5]
    """
    tensors = params, grads, accums, importances, anchors, corrections, steps
    settings = {"lr": lr, "momentum": momentum, "dampening": dampening}
    settings |= {"weight_decay": weight_decay, "nesterov": nesterov, "maximize": maximize}
    options = strength, grad_scale, found_inf, stochastic, backend
    _step(extension.apply_momentum_, "Momentum", tensors, settings, options)


def apply_adam_(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    steps: Tensors,
    *,
    lr: float | Tensor,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled: bool = False,
    maximize: bool = False,
    importances: Tensors | None = None,
    anchors: Tensors | None = None,
    strength: float = 0.0,
    corrections: Tensors | None = None,
    stochastic: bool = False,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    backend: str = "auto",
) -> None:
    """Takes one step of Adam or AdamW with the penalty, in place and in one pass over memory.

    The penalty's gradient, `2 * strength * importance * (param - anchor)`, is added to the task's
    gradient before the moments are updated.

    Args:
        params: The weights, which are updated.
        grads: The gradients of the task's loss.
        exp_avgs: The first moments, which start at zero and are updated.
        exp_avg_sqs: The second moments, which start at zero and are updated.
        steps: One float64 step count for each parameter, which starts at zero and is incremented.
        lr: The learning rate. Pass a tensor to change it in a compiled or captured graph.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
        weight_decay: The weight decay.
        decoupled: Apply the weight decay as AdamW does, instead of adding it to the gradient.
        maximize, importances, anchors, strength, corrections, stochastic, grad_scale, found_inf,
            backend: As in `apply_momentum_`.

    Raises:
        RuntimeError: An argument has the wrong length, shape, dtype, device or range, or a tensor
            that would be written shares memory with another. Nothing has changed in that case.

    Example:
        >>> param, grad = torch.ones(2), torch.tensor([3.0, -3.0])
        >>> exp_avg, exp_avg_sq = torch.zeros(2), torch.zeros(2)
        >>> step = torch.zeros((), dtype=torch.float64)
        >>> lk.ops.apply_adam_(param, grad, exp_avg, exp_avg_sq, step, lr=0.1)
        >>> param
        tensor([0.9000, 1.1000])
    """
    tensors = params, grads, exp_avgs, exp_avg_sqs, importances, anchors, corrections, steps
    settings = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "eps": eps}
    settings |= {"weight_decay": weight_decay, "decoupled": decoupled, "maximize": maximize}
    options = strength, grad_scale, found_inf, stochastic, backend
    _step(extension.apply_adam_, "Adam", tensors, settings, options)


def add_penalty_grad_(
    params: Tensors,
    grads: Tensors,
    importances: Tensors,
    anchors: Tensors,
    *,
    strength: float,
    grad_scale: Tensor | None = None,
    backend: str = "auto",
) -> None:
    """Adds the penalty's gradient to `grads` in place, so that any optimizer can apply it.

        grad += grad_scale * 2 * strength * importance * (param - anchor)

    Args:
        params: The weights.
        grads: The gradients, which are updated.
        importances: The importance of each weight.
        anchors: The values that the penalty pulls the weights toward.
        strength: The penalty's overall factor.
        grad_scale: GradScaler's scale, if `grads` are still scaled.
        backend: "auto", "native" or "triton".

    Raises:
        RuntimeError: An argument has the wrong length, shape, dtype, device or range, or a tensor
            that would be written shares memory with another. Nothing has changed in that case.

    Example:
        >>> param, grad = torch.ones(2), torch.zeros(2)
        >>> importance, anchor = torch.tensor([1.0, 3.0]), torch.zeros(2)
        >>> lk.ops.add_penalty_grad_(param, grad, importance, anchor, strength=0.5)
        >>> grad.tolist()
        [1.0, 3.0]
    """
    lists = [_as_list(argument) for argument in (params, grads, importances, anchors)]
    if any(lists):
        extension.add_penalty_grad_(*lists, strength, grad_scale, backend)
        _mark_changed(lists[1])


def _sum(op: _Op, tensors: tuple[Tensors | None, ...], *options: Any) -> Tensor:
    """Calls an op that returns a sum. The sum over no tensors is zero."""
    lists = [_as_list(argument) for argument in tensors]
    return (
        op(*lists, *options) if any(lists) else torch.zeros((), dtype=torch.float64, device="cpu")
    )


def penalty_value(
    params: Tensors,
    importances: Tensors,
    anchors: Tensors,
    *,
    strength: float,
    backend: str = "auto",
) -> Tensor:
    """Computes the penalty, `strength * sum(importance * (param - anchor)**2)`.

    Args:
        params: The weights.
        importances: The importance of each weight.
        anchors: The values that the penalty pulls the weights toward.
        strength: The penalty's overall factor.
        backend: "auto", "native" or "triton".

    Returns:
        A 0-dim float64 tensor on the inputs' device, outside autograd. The order of summation is
        fixed, so the result is reproducible.

    Raises:
        RuntimeError: An argument has the wrong length, shape, dtype, device or range.

    Example:
        >>> param, importance, anchor = torch.ones(2), torch.tensor([1.0, 3.0]), torch.zeros(2)
        >>> lk.ops.penalty_value(param, importance, anchor, strength=0.5).item()
        2.0
    """
    return _sum(extension.penalty_value, (params, importances, anchors), strength, backend)


def squared_norm(
    tensors: Tensors, *, grad_scale: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """Computes `sum((tensor / grad_scale)**2)` over all tensors, as gradient clipping needs.

    Args:
        tensors: Usually the gradients.
        grad_scale: GradScaler's scale, if the tensors are still scaled.
        backend: "auto", "native" or "triton".

    Returns:
        A 0-dim float64 tensor on the inputs' device, outside autograd. The order of summation is
        fixed, so the result is reproducible.

    Raises:
        RuntimeError: A tensor has an unsupported dtype, or the tensors are on several devices.

    Example:
        >>> lk.ops.squared_norm([torch.tensor([3.0]), torch.tensor([4.0])]).item()
        25.0
    """
    return _sum(extension.squared_norm, (tensors,), grad_scale, backend)


def fold_(
    params: Tensors,
    additions: Tensors | None,
    importances: Tensors,
    anchors: Tensors,
    *,
    decay: float = 1.0,
    online: bool = False,
    steps: Tensors | None = None,
    backend: str = "auto",
) -> Tensor:
    """Merges a new task's penalty, anchored at `params`, into `importances` and `anchors` in place.

    The sum of two quadratic penalties is one quadratic penalty plus a constant, so memory does not
    grow with the number of tasks. For any weight x:

        decay * importance * (x - anchor)**2 + addition * (x - param)**2
            == new_importance * (x - new_anchor)**2 + constant

    Args:
        params: The weights at the end of the new task.
        additions: The new task's importance. None means zero.
        importances: The earlier tasks' importance, which is updated.
        anchors: The earlier tasks' anchors, which are updated.
        decay: Multiplies the earlier tasks' importance.
        online: First move the anchors to `params`, as online EWC does. The constant is then zero.
        steps: One float64 count for each parameter, which is incremented. If given, 16-bit results
            are rounded stochastically, with noise that depends on the count.
        backend: "auto", "native" or "triton".

    Returns:
        The sum of `constant` over all elements, as a 0-dim float64 tensor.

    Raises:
        RuntimeError: An argument has the wrong length, shape, dtype, device or range, or a tensor
            that would be written shares memory with another. Nothing has changed in that case.

    Example:
        >>> importance, anchor = torch.ones(1), torch.zeros(1)
        >>> constant = lk.ops.fold_(torch.tensor([2.0]), torch.ones(1), importance, anchor)
        >>> importance.item(), anchor.item(), constant.item()
        (2.0, 1.0, 2.0)
    """
    tensors = params, additions, importances, anchors, steps
    return _sum(extension.fold_, tensors, decay, online, backend)
