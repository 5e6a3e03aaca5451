"""The step as a PyTorch user can write it, from the usual way to the fastest that we know."""

from collections.abc import Callable
from importlib import import_module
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
_LARGEST_GRAPH = 100  # tensors of one shape; a graph of thousands takes hours to compile


def stock(problem: Problem, kind: str, **mode: Any) -> Action:
    return getattr(torch.optim, kind)(problem.params, **SETTINGS[kind], **mode).step


EIGHT_BIT = {"bitsandbytes": "bitsandbytes.optim", "torchao": "torchao.optim"}


def eight_bit(problem: Problem, library: str) -> Action:
    """With the library's defaults, which spare it our stochastic rounding."""
    kind = import_module(EIGHT_BIT[library]).AdamW8bit
    return kind(problem.params, **SETTINGS["AdamW"]).step


def in_the_loss(problem: Problem, kind: str, tasks: int) -> Action:
    """Only the penalty's own forward and backward pass are counted, and the optimizer is fused."""
    triples = list(zip(problem.params, problem.importances, problem.anchors, strict=True))
    if tasks > 1:
        triples = [(p, b / tasks, a.clone()) for _ in range(tasks) for p, b, a in triples]
    update = stock(problem, kind, fused=True)

    def step() -> None:
        loss = torch.stack([(b * (p - a) ** 2).sum() for p, b, a in triples]).sum()
        (STRENGTH * loss).backward()
        update()

    return step


def add_in_a_loop(problem: Problem) -> Action:
    scratch = problem.params[0].new_empty(max(p.numel() for p in problem.params))
    gaps = [scratch[: p.numel()].view_as(p) for p in problem.params]
    rows = list(
        zip(problem.params, problem.grads, problem.importances, problem.anchors, gaps, strict=True)
    )

    def add() -> None:
        for p, g, b, a, gap in rows:
            g.addcmul_(b, torch.sub(p, a, out=gap), value=2 * STRENGTH)

    return add


def add_with_foreach(problem: Problem) -> Action:
    """g += k * p - k * a, with k * a worked out beforehand, needs no temporary."""
    grads, offsets = problem.grads, torch._foreach_mul(problem.importances, problem.anchors)

    def add() -> None:
        torch._foreach_addcmul_(grads, problem.importances, problem.params, 2 * STRENGTH)
        torch._foreach_add_(grads, offsets, alpha=-2 * STRENGTH)

    return add


def eager(
    problem: Problem, kind: str, adder: Callable[[Problem], Action], clip: bool = False
) -> Action:
    add, update = adder(problem), stock(problem, kind, fused=True)

    @torch.no_grad()
    def step() -> None:
        if clip:
            torch.nn.utils.clip_grad_norm_(problem.params, MAX_NORM, foreach=True)
        add()
        update()

    return step


Lists = list[Tensor]


def _nesterov(p: Lists, g: Lists, m: Lists, v: Lists, t: Tensor) -> None:
    lr, mu = SETTINGS["SGD"]["lr"], SETTINGS["SGD"]["momentum"]
    torch._foreach_mul_(m, mu)
    torch._foreach_add_(m, g)
    torch._foreach_add_(p, torch._foreach_add(g, m, alpha=mu), alpha=-lr)


def _adamw(p: Lists, g: Lists, m: Lists, v: Lists, t: Tensor) -> None:
    lr, (beta1, beta2), eps, decay = SETTINGS["AdamW"].values()
    torch._foreach_mul_(p, 1 - lr * decay)
    torch._foreach_lerp_(m, g, 1 - beta1)
    torch._foreach_mul_(v, beta2)
    torch._foreach_addcmul_(v, g, g, 1 - beta2)
    scale = torch._foreach_add(torch._foreach_mul(torch._foreach_sqrt(v), t[1]), eps)
    torch._foreach_sub_(p, torch._foreach_mul(torch._foreach_div(m, scale), t[0]))


def compiled(problem: Problem, kind: str, foreach: bool) -> Action:
    """The whole step, compiled. On a GPU, foreach ops make Inductor share launches."""
    rule = _nesterov if kind == "SGD" else _adamw
    params, grads = [p.detach() for p in problem.params], problem.grads
    first = [torch.zeros_like(p) for p in params]
    second = [torch.zeros_like(p) for p in params] if kind == "AdamW" else []
    b, a = problem.importances, problem.anchors
    factors = torch.ones(2, device=problem.device)
    count = 0

    @torch.compile(fullgraph=True, dynamic=False)
    def graph(params: Lists, grads: Lists, first: Lists, second: Lists, b: Lists, a: Lists) -> None:
        if foreach:
            pulls = torch._foreach_mul(b, torch._foreach_sub(params, a))
            total = list(torch._foreach_add(grads, pulls, alpha=2 * STRENGTH))
            rule(params, total, first, second, factors)
            return
        for i, p in enumerate(params):
            g = grads[i] + 2 * STRENGTH * b[i] * (p - a[i])
            _PER_TENSOR[kind](p, g, first[i], second[i] if second else p, factors)

    size = _LARGEST_GRAPH if len(set(problem.shapes)) == 1 else len(params)
    parts = [
        [tensors[start : start + size] for tensors in (params, grads, first, second, b, a)]
        for start in range(0, len(params), size)
    ]

    def step() -> None:
        nonlocal count
        if kind == "AdamW":
            count += 1
            lr, (beta1, beta2) = SETTINGS[kind]["lr"], SETTINGS[kind]["betas"]
            factors[0].fill_(lr / (1 - beta1**count))
            factors[1].fill_((1 - beta2**count) ** -0.5)
        for part in parts:
            graph(*part)

    return step


def _nesterov_one(p: Tensor, g: Tensor, m: Tensor, v: Tensor, t: Tensor) -> None:
    lr, mu = SETTINGS["SGD"]["lr"], SETTINGS["SGD"]["momentum"]
    p -= lr * (g + mu * m.mul_(mu).add_(g))


def _adamw_one(p: Tensor, g: Tensor, m: Tensor, v: Tensor, t: Tensor) -> None:
    lr, (beta1, beta2), eps, decay = SETTINGS["AdamW"].values()
    m.lerp_(g, 1 - beta1)
    v.mul_(beta2).add_((1 - beta2) * g * g)
    p.mul_(1 - lr * decay).sub_(t[0] * m / (v.sqrt() * t[1] + eps))


_PER_TENSOR = {"SGD": _nesterov_one, "AdamW": _adamw_one}
