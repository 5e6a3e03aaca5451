"""Weights, gradients and a penalty for the contenders of a benchmark to share."""

from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn

import lifelong_kernels as lk

from .shapes import Shapes

STRENGTH = 1.0
Compact = bool | Literal["8bit"]  # the values of `compact=`


class Problem:
    """Random parameters with gradients. Equal shapes and devices give equal values."""

    def __init__(
        self,
        shapes: Shapes,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
    ):
        self.shapes, self.device, self.dtype = shapes, device, dtype
        self._layout_4d = torch.channels_last if channels_last else torch.contiguous_format
        self._initial_params, self._initial_grads = self._normal(0, 0.02), self._normal(1, 0.1)
        self.model = nn.ParameterList(nn.Parameter(t.clone()) for t in self._initial_params)
        self.params: list[Tensor] = list(self.model)
        self.weight_count = sum(param.numel() for param in self.params)
        for param, grad in zip(self.params, self._initial_grads, strict=True):
            param.grad = grad.clone()

    def _normal(self, seed: int, std: float) -> list[Tensor]:
        generator = torch.Generator(self.device).manual_seed(seed)
        draws = (torch.randn(s, generator=generator, device=self.device) for s in self.shapes)
        tensors = (draw.mul_(std).to(self.dtype) for draw in draws)
        return [t.contiguous(memory_format=self._layout_4d) if t.dim() == 4 else t for t in tensors]

    @cached_property
    def importances(self) -> list[Tensor]:
        return [draw.abs_() for draw in self._normal(2, 0.5)]

    @property
    def named_importances(self) -> dict[str, Tensor]:
        """The importances by parameter name, as `consolidate` takes them."""
        return {str(index): importance for index, importance in enumerate(self.importances)}

    @cached_property
    def anchors(self) -> list[Tensor]:
        return self._normal(3, 0.1)

    @property
    def grads(self) -> list[Tensor]:
        return [param.grad for param in self.params]  # type: ignore[misc]

    def reset_grads(self) -> None:
        torch._foreach_copy_(self.grads, self._initial_grads)

    @torch.no_grad()
    def reset(self) -> None:
        torch._foreach_copy_(self.params, self._initial_params)
        self.reset_grads()

    @torch.no_grad()
    def penalty(self, compact: Compact = False) -> lk.Penalty:
        """Returns a new penalty with these importances and anchors, and resets the weights."""
        penalty = lk.Penalty(self.model, STRENGTH, compact=compact)
        torch._foreach_copy_(self.params, self.anchors)
        penalty.consolidate(self.named_importances)
        self.reset()
        return penalty

    @torch.no_grad()
    def displacement(self) -> Tensor:
        """Returns the change since `reset` of the last 20,000 weights of each tensor."""
        pairs = zip(self.params, self._initial_params, strict=True)
        tails = [(p.flatten()[-20_000:], s.flatten()[-20_000:]) for p, s in pairs]
        return torch.cat([now.double() - start.double() for now, start in tails])
