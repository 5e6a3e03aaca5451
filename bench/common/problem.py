"""Weights, gradients and a penalty for the contenders of a benchmark to share."""

from functools import cached_property

import torch
from torch import Tensor, nn

import lifelong_kernels as lk
from lifelong_kernels._native.quantization import Compact

from .shapes import Shapes

STRENGTH = 1.0


class Problem:
    """The values depend on the shapes and the device alone."""

    def __init__(self, shapes: Shapes, device: torch.device, dtype: torch.dtype = torch.float32):
        self.shapes, self.device, self.dtype = shapes, device, dtype
        self.start, self._grads = self._draw(0, 0.02), self._draw(1, 0.1)
        self.model = nn.ParameterList(nn.Parameter(t.clone()) for t in self.start)
        self.params: list[Tensor] = list(self.model)
        self.count = sum(param.numel() for param in self.params)
        for param, grad in zip(self.params, self._grads, strict=True):
            param.grad = grad.clone()

    def _draw(self, seed: int, size: float) -> list[Tensor]:
        generator = torch.Generator(self.device).manual_seed(seed)
        draws = (torch.randn(s, generator=generator, device=self.device) for s in self.shapes)
        return [draw.mul_(size).to(self.dtype) for draw in draws]

    @cached_property
    def importances(self) -> list[Tensor]:
        return [draw.abs_() for draw in self._draw(2, 0.5)]

    @cached_property
    def anchors(self) -> list[Tensor]:
        return self._draw(3, 0.1)

    @property
    def grads(self) -> list[Tensor]:
        return [param.grad for param in self.params]  # type: ignore[misc]

    def reset_grads(self) -> None:
        torch._foreach_copy_(self.grads, self._grads)

    @torch.no_grad()
    def reset(self) -> None:
        torch._foreach_copy_(self.params, self.start)
        self.reset_grads()

    @torch.no_grad()
    def penalty(self, compact: Compact = False) -> lk.Penalty:
        penalty = lk.Penalty(self.model, STRENGTH, compact=compact)
        torch._foreach_copy_(self.params, self.anchors)
        penalty.consolidate({str(i): b for i, b in enumerate(self.importances)})
        self.reset()
        return penalty

    @torch.no_grad()
    def displacement(self) -> Tensor:
        """How far up to 20,000 weights of each tensor have moved since `reset`."""
        pairs = zip(self.params, self.start, strict=True)
        ends = [(p.flatten()[-20_000:], s.flatten()[-20_000:]) for p, s in pairs]
        return torch.cat([now.double() - start.double() for now, start in ends])
