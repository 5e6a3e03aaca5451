"""Adds a penalty's gradient to `.grad`, for optimizers that do not fuse it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import ops, shards
from .terms import Bound, by_home


class PenaltyGradient:
    """Can be reused for as long as the parameters and the penalty's tensors stay the same."""

    def __init__(self, bound: Sequence[Bound]) -> None:
        self._calls = [
            (
                home.device,
                [entry.param for entry in entries],
                [shards.local(entry.importance) for entry in entries],
                [shards.local(entry.anchor) for entry in entries],
            )
            for home, entries in by_home([entry for entry in bound if entry.param.requires_grad])
        ]

    def add(
        self, strength: float, scale: Tensor | None, backend: str, negated: bool = False
    ) -> list[Tensor]:
        """Returns the parameters that had no gradient until now."""
        new = []
        for device, params, importances, anchors in self._calls:
            grads = []
            for param in params:
                grad = param.grad
                if grad is None:
                    new.append(param)
                    grad = param.grad = torch.zeros_like(param)
                elif grad.is_sparse:
                    grad = param.grad = grad.to_dense()
                elif shards.is_sharded(param) and not shards.same_sharding(grad, param):
                    grad = param.grad = shards.sharded_like(shards.part_for(grad, param), param)
                grads.append(shards.local(grad))
            factor = None if scale is None else scale.to(device)
            if factor is not None and any(grad.dtype == torch.float16 for grad in grads):
                raise ValueError(
                    "a scaled penalty could overflow float16 gradients after GradScaler has "
                    "checked them; use lk.SGD or lk.AdamW, which add it in float32"
                )
            if negated:
                factor = torch.full((), -1.0, device=device) if factor is None else -factor
            ops.add_penalty_grad_(
                *([shards.local(param) for param in params], grads, importances, anchors),
                strength=strength,
                grad_scale=factor,
                backend=backend,
            )
        return new
