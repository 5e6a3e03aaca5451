"""A penalty's value and gradient, where no optimizer fuses them into its step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops, shards
from .terms import Bound, by_home


class _Call(NamedTuple):
    home: shards.Home
    params: list[Tensor]
    parts: list[Tensor]  # of the parameters, on this rank
    importances: list[Tensor]
    anchors: list[Tensor]


def _calls(bound: Sequence[Bound]) -> list[_Call]:
    calls = []
    for home, entries in by_home(bound):
        parts, importances, anchors = ([shards.local(e[i]) for e in entries] for i in (1, 2, 3))
        calls.append(_Call(home, [entry.param for entry in entries], parts, importances, anchors))
    return calls


def _ready_grad(param: Tensor) -> Tensor:
    """The local part of `.grad`, which is first made to exist, dense, and sharded like `param`."""
    grad = param.grad
    if grad is None:
        grad = param.grad = torch.zeros_like(param)
    elif grad.is_sparse:
        grad = param.grad = grad.to_dense()
    elif not shards.same_sharding(grad, param):
        grad = param.grad = shards.sharded_like(shards.part_for(grad, param), param)
    return shards.local(grad)


class Evaluator:
    """Can be reused for as long as the parameters and the penalty's tensors stay the same."""

    def __init__(self, bound: Sequence[Bound], backend: str) -> None:
        self._all = _calls(bound)
        self._trainable = _calls([entry for entry in bound if entry.param.requires_grad])
        self._backend = backend

    def value(self, strength: float) -> Tensor:
        """Without the constants."""
        return shards.total(
            home.reduce(
                ops.penalty_value(parts, b, anchors, strength=strength, backend=self._backend)
            )
            for home, _, parts, b, anchors in self._all
        )

    def add_gradient(
        self, strength: float, scale: Tensor | None = None, negated: bool = False
    ) -> list[Tensor]:
        """Returns the parameters that had no gradient until now."""
        new: list[Tensor] = []
        for home, params, parts, b, anchors in self._trainable:
            grads: list[Any] = [param.grad for param in params]
            if any(type(grad) is not Tensor or grad.is_sparse for grad in grads):
                new += [param for param in params if param.grad is None]
                grads = [*map(_ready_grad, params)]
            factor = None if scale is None else scale.to(home.device)
            if factor is not None and any(grad.dtype == torch.float16 for grad in grads):
                raise ValueError(
                    "a scaled penalty could overflow float16 gradients after GradScaler has "
                    "checked them; use lk.SGD or lk.AdamW, which add it in float32"
                )
            if negated:
                factor = torch.full((), -1.0, device=home.device) if factor is None else -factor
            ops.add_penalty_grad_(
                parts,
                grads,
                b,
                anchors,
                strength=strength,
                grad_scale=factor,
                backend=self._backend,
            )
        return new
