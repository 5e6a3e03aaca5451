"""Peers of our optimizer step: the same step in PyTorch, from the usual way to the fastest we know.

Each public function takes a `Problem` and returns a function without arguments, which is timed.
`optimizer` is "SGD" or "AdamW". The formulas use these letters: `p` is a parameter, `g` its
gradient, `b` its importance, `a` its anchor, and `m` and `v` are the first and second moment.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from lifelong_kernels.timing import Action

from .problem import STRENGTH, Problem

SETTINGS: dict[str, dict[str, Any]] = {
    "SGD": {"lr": 1e-3, "momentum": 0.9, "nesterov": True},
    "AdamW": {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01},
}
MAX_NORM = 1.0
EIGHT_BIT_OPTIMIZERS = {
    "bitsandbytes": "bitsandbytes.optim:AdamW8bit",
    "torchao": "torchao.optim:AdamW8bit",
    "flashoptim": "flashoptim:FlashAdamW",
}
# Tensors of one shape share a compiled graph of this size. A graph of thousands takes hours.
_TENSORS_PER_GRAPH = 100

Tensors = list[Tensor]


def torch_step(problem: Problem, optimizer: str, **mode: Any) -> Action:
    """The step of `torch.optim`, with no penalty. `mode` is `fused=True`, for example."""
    return getattr(torch.optim, optimizer)(problem.params, **SETTINGS[optimizer], **mode).step


def eight_bit_step(problem: Problem, library: str) -> Action:
    """The library's 8-bit AdamW with its defaults, so without the stochastic rounding of ours."""
    return resolve_name(EIGHT_BIT_OPTIMIZERS[library])(problem.params, **SETTINGS["AdamW"]).step


def deepspeed_step(problem: Problem) -> Action:
    """The AdamW of offloaded training. It is compiled for this processor at its first use."""
    optimizer_class = resolve_name("deepspeed.ops.adam:DeepSpeedCPUAdam")
    return optimizer_class(problem.params, **SETTINGS["AdamW"], adamw_mode=True).step


def penalty_in_loss_step(problem: Problem, optimizer: str, tasks: int) -> Action:
    """The forward and backward pass of the penalty alone, and then torch's fused optimizer."""
    terms = list(zip(problem.params, problem.importances, problem.anchors, strict=True))
    if tasks > 1:
        terms = [(p, b / tasks, a.clone()) for _ in range(tasks) for p, b, a in terms]
    update = torch_step(problem, optimizer, fused=True)

    def step() -> None:
        loss = torch.stack([(b * (p - a) ** 2).sum() for p, b, a in terms]).sum()
        (STRENGTH * loss).backward()
        update()

    return step


def add_penalty_in_loop(problem: Problem) -> Action:
    """Adds the penalty's gradient to the gradients, tensor by tensor, with one scratch buffer."""
    buffer = problem.params[0].new_empty(max(p.numel() for p in problem.params))
    views = [buffer[: p.numel()].view_as(p) for p in problem.params]
    rows = list(
        zip(problem.params, problem.grads, problem.importances, problem.anchors, views, strict=True)
    )

    def add() -> None:
        for p, g, b, a, scratch in rows:
            g.addcmul_(b, torch.sub(p, a, out=scratch), value=2 * STRENGTH)

    return add


def add_penalty_with_foreach(problem: Problem) -> Action:
    """Adds the penalty's gradient as `b * p - b * a`. Precomputing `b * a` avoids a temporary."""
    grads, offsets = problem.grads, torch._foreach_mul(problem.importances, problem.anchors)

    def add() -> None:
        torch._foreach_addcmul_(grads, problem.importances, problem.params, 2 * STRENGTH)
        torch._foreach_add_(grads, offsets, alpha=-2 * STRENGTH)

    return add


PENALTY_ADDERS = {"loop": add_penalty_in_loop, "foreach": add_penalty_with_foreach}


def eager_step(
    problem: Problem, optimizer: str, adder: Callable[[Problem], Action], clip: bool = False
) -> Action:
    """One of PENALTY_ADDERS, and then torch's fused optimizer."""
    add, update = adder(problem), torch_step(problem, optimizer, fused=True)

    @torch.no_grad()
    def step() -> None:
        if clip:
            torch.nn.utils.clip_grad_norm_(problem.params, MAX_NORM, foreach=True)
        add()
        update()

    return step


def compiled_step(problem: Problem, optimizer: str, foreach: bool) -> Action:
    """The penalty and the update in one graph of `torch.compile`.

    On a GPU, foreach ops let Inductor update several tensors in one kernel launch.
    """
    update_one, update_all = _UPDATES[optimizer]
    params, grads = [p.detach() for p in problem.params], problem.grads
    first_moments = [torch.zeros_like(p) for p in params]
    second_moments = [torch.zeros_like(p) for p in params] if optimizer == "AdamW" else []
    columns = params, grads, first_moments, second_moments, problem.importances, problem.anchors
    scales = torch.ones(2, device=problem.device)
    step_count = 0

    @torch.compile(fullgraph=True, dynamic=False)
    def graph(p: Tensors, g: Tensors, m: Tensors, v: Tensors, b: Tensors, a: Tensors) -> None:
        if foreach:
            penalty_grads = torch._foreach_mul(b, torch._foreach_sub(p, a))
            totals = list(torch._foreach_add(g, penalty_grads, alpha=2 * STRENGTH))
            update_all(p, totals, m, v, scales)
            return
        for i, param in enumerate(p):
            total = g[i] + 2 * STRENGTH * b[i] * (param - a[i])
            update_one(param, total, m[i], v[i] if v else param, scales)  # SGD ignores v

    size = _TENSORS_PER_GRAPH if len(set(problem.shapes)) == 1 else len(params)
    chunks = [
        [tensors[start : start + size] for tensors in columns]
        for start in range(0, len(params), size)
    ]

    def step() -> None:
        nonlocal step_count
        if optimizer == "AdamW":
            step_count += 1
            set_adamw_scales(scales, step_count)
        for chunk in chunks:
            graph(*chunk)

    return step


def set_adamw_scales(scales: Tensor, step_count: int) -> None:
    """AdamW's step size and the scale of sqrt(v), both with bias correction. Floats would make
    torch compile again at every step."""
    lr, (beta1, beta2) = SETTINGS["AdamW"]["lr"], SETTINGS["AdamW"]["betas"]
    scales[0].fill_(lr / (1 - beta1**step_count))
    scales[1].fill_((1 - beta2**step_count) ** -0.5)


def _nesterov(p: Tensor, g: Tensor, m: Tensor, v: Tensor, scales: Tensor) -> None:
    lr, momentum = SETTINGS["SGD"]["lr"], SETTINGS["SGD"]["momentum"]
    p -= lr * (g + momentum * m.mul_(momentum).add_(g))


def _nesterov_foreach(p: Tensors, g: Tensors, m: Tensors, v: Tensors, scales: Tensor) -> None:
    lr, momentum = SETTINGS["SGD"]["lr"], SETTINGS["SGD"]["momentum"]
    torch._foreach_mul_(m, momentum)
    torch._foreach_add_(m, g)
    torch._foreach_add_(p, torch._foreach_add(g, m, alpha=momentum), alpha=-lr)


def adamw_update(p: Tensor, g: Tensor, m: Tensor, v: Tensor, scales: Tensor) -> None:
    lr, (beta1, beta2), eps, decay = SETTINGS["AdamW"].values()
    m.lerp_(g, 1 - beta1)
    v.mul_(beta2).add_((1 - beta2) * g * g)
    p.mul_(1 - lr * decay).sub_(scales[0] * m / (v.sqrt() * scales[1] + eps))


def _adamw_foreach(p: Tensors, g: Tensors, m: Tensors, v: Tensors, scales: Tensor) -> None:
    lr, (beta1, beta2), eps, decay = SETTINGS["AdamW"].values()
    torch._foreach_mul_(p, 1 - lr * decay)
    torch._foreach_lerp_(m, g, 1 - beta1)
    torch._foreach_mul_(v, beta2)
    torch._foreach_addcmul_(v, g, g, 1 - beta2)
    denominators = torch._foreach_add(torch._foreach_mul(torch._foreach_sqrt(v), scales[1]), eps)
    torch._foreach_sub_(p, torch._foreach_mul(torch._foreach_div(m, denominators), scales[0]))


_UPDATES = {"SGD": (_nesterov, _nesterov_foreach), "AdamW": (adamw_update, _adamw_foreach)}
