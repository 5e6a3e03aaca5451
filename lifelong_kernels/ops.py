"""The kernels as stateless functions. Each is also registered under `torch.ops.lifelong_kernels`.

A tensor argument is one tensor (a flat buffer, say) or a list, all on one device. Elements pair by
index whatever the strides. `None` in a list leaves that entry out: no gradient reads as zero, and
no importance and anchor as no penalty. Every argument is checked before the first write.

`backend` is "native" (C++ or CUDA), "triton", or "auto": native, unless the tensors are on a GPU
that the build's CUDA code cannot run on, or it has none.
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

# What the registered ops take for None in a list.
ABSENT = torch.empty(0, dtype=torch.bool, device="cpu")
_SETTINGS = extension._C.rule_settings


def check_backend(backend: str) -> str:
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


def _step(
    op: Callable[..., None],
    rule: str,
    tensors: tuple[Tensors | None, ...],
    options: tuple[Any, ...],
    **settings: Any,
) -> None:
    lists = [_as_list(argument) for argument in tensors]
    lrs = [settings["lr"]] if isinstance(settings["lr"], Tensor) else []
    row = [0.0 if lrs and name == "lr" else float(settings[name]) for name in _SETTINGS[rule]]
    if any(lists):
        op(*lists, lrs, row, [], *options)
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
    """TensorFlow's ApplyMomentum and the penalty's gradient, in one pass.

        g      = grad / grad_scale + weight_decay * param
                 + 2 * strength * importance * (param - anchor)
        accum  = accum * momentum + g * (1 - dampening)
        param -= g * lr + accum * momentum * lr   if nesterov else   accum * lr

    Where `2 * strength * importance * lr > 0.5`, the penalty's gradient is taken at the new weight,
    which is stable at any strength.

    Args:
        lr: A tensor is read when the kernel runs, so it can change in a compiled or captured graph.
        corrections: int16, for 16-bit `params`: the low bits that make small updates add up.
            Without them, 16-bit results are rounded to nearest.
        steps: One float64 count for each tensor, which the op increments. Dampening needs them.
        stochastic: Round 16-bit results at random, without bias. Needs `steps`.
        found_inf: If it is not zero, nothing changes.
    """
    _step(
        extension.apply_momentum_,
        "Momentum",
        (params, grads, accums, importances, anchors, corrections, steps),
        (strength, grad_scale, found_inf, stochastic, backend),
        lr=lr,
        momentum=momentum,
        dampening=dampening,
        weight_decay=weight_decay,
        nesterov=nesterov,
        maximize=maximize,
    )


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
    """One step of Adam, or AdamW if `decoupled`, with the penalty's gradient added to `grads`'.

    The other arguments are those of `apply_momentum_`. `steps` start at zero.
    """
    _step(
        extension.apply_adam_,
        "Adam",
        (params, grads, exp_avgs, exp_avg_sqs, importances, anchors, corrections, steps),
        (strength, grad_scale, found_inf, stochastic, backend),
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        eps=eps,
        weight_decay=weight_decay,
        decoupled=decoupled,
        maximize=maximize,
    )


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
    """`grad += grad_scale * 2 * strength * importance * (param - anchor)`"""
    lists = [_as_list(argument) for argument in (params, grads, importances, anchors)]
    if any(lists):
        extension.add_penalty_grad_(*lists, strength, grad_scale, backend)
        _mark_changed(lists[1])


def _sum(op: Callable[..., Tensor], tensors: tuple[Tensors | None, ...], *options: Any) -> Tensor:
    lists = [_as_list(argument) for argument in tensors]
    return op(*lists, *options) if any(lists) else torch.zeros((), dtype=torch.float64)


def penalty_value(
    params: Tensors,
    importances: Tensors,
    anchors: Tensors,
    *,
    strength: float,
    backend: str = "auto",
) -> Tensor:
    """`strength * sum(importance * (param - anchor)**2)`, summed in float64 in a fixed order."""
    return _sum(extension.penalty_value, (params, importances, anchors), strength, backend)


def squared_norm(
    tensors: Tensors, *, grad_scale: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """`sum((tensor / grad_scale)**2)` over all tensors, summed in float64 in a fixed order."""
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
    """Folds a task of importance `additions`, anchored at `params`, into (importances, anchors).

    Returns the constant `c` for which, at any x,

        decay * b * (x - anchor)**2 + addition * (x - param)**2 == new_b * (x - new_anchor)**2 + c

    summed over the elements. `online` first moves the anchors to `params`, so `c` is zero.
    With `steps`, as `apply_momentum_` takes them, 16-bit results are rounded stochastically.
    """
    return _sum(
        extension.fold_, (params, additions, importances, anchors, steps), decay, online, backend
    )
