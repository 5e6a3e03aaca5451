"""The trainable weights while they are measured, and a sum for each.

The modules hold stand-ins that share the weights' memory. No gradient reaches a parameter itself,
and so none reaches what listens there, such as DDP's reducer.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat import autograd
from .._compat.autograd import Node
from ..distributed import sharding
from ..distributed.ranks import Ranks

Finish = Callable[[Iterable[Tensor]], None]  # is shown parameters whose gradients are complete


def zeros(like: Tensor, signed: bool = False) -> Tensor:
    """In at least float32. Only a signed sum can be complex."""
    dtype = torch.promote_types(like.dtype if signed else like.dtype.to_real(), torch.float32)
    return torch.zeros(like.shape, dtype=dtype, device=like.device)


class Sums:
    """A running sum for each parameter."""

    def __init__(self, params: Iterable[Tensor], ranks: Ranks, signed: bool) -> None:
        self._parts = {param: zeros(sharding.local(param), signed) for param in params}
        self._ranks = ranks

    def __getitem__(self, param: Tensor) -> Tensor:
        """What to add to. It has the whole parameter's shape."""
        return self._parts[param]

    def over_ranks(self) -> dict[Tensor, Tensor]:
        """This rank's part of each, once all ranks have finished adding. That ends the sums."""
        self._ranks.reduce(*(s for p, s in self._parts.items() if not sharding.is_sharded(p)))
        parts, self._parts = self._parts, {}
        return parts


class Weights:
    def __init__(self, model: nn.Module, ranks: Ranks, undo: ExitStack) -> None:
        self.named: dict[str, Tensor] = {
            name: p for name, p in model.named_parameters() if p.requires_grad and not is_lazy(p)
        }
        self.params = list(self.named.values())
        self._ranks = ranks
        # A model may also reach a parameter itself, through a closure or a list.
        self.leaves: dict[Tensor, list[Tensor]] = {param: [] for param in self.params}
        for param in self.params:
            if not sharding.is_sharded(param):
                self.leaves[param] += [_stand_in(param), param]
                set_aside(param, undo)
        for module in model.modules():
            for name, held in module._parameters.items():
                if held is not None and self.leaves.get(held):
                    undo.callback(module._parameters.__setitem__, name, held)
                    module._parameters[name] = self.leaves[held][0]  # type: ignore[assignment]

    @cached_property
    def behind(self) -> dict[Tensor, Tensor]:
        """The parameter that each leaf stands for."""
        return {leaf: param for param, leaves in self.leaves.items() for leaf in leaves}

    def sums(self, signed: bool = False) -> Sums:
        return Sums(self.params, self._ranks, signed)

    def take_gradient(self, param: Tensor) -> Tensor | None:
        total = None
        for leaf in self.leaves[param]:
            if leaf.grad is not None:
                grad, leaf.grad = leaf.grad.to_dense(), None
                total = grad if total is None else total + grad
        return total

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Around a forward pass, which must not find the hooks that the one before registered."""
        for leaves in self.leaves.values():
            for hooks in autograd.gradient_hooks(leaves[0]):
                hooks.clear()
        yield

    @contextmanager
    def backward(self, nodes: Iterable[Node], finish: Finish) -> Iterator[None]:
        """Around a backward pass over the latest forward pass."""
        yield
        finish(self.params)


def set_aside(leaf: Tensor, undo: ExitStack) -> None:
    """Its gradient, and its hooks, which belong to training: they may even step an optimizer."""
    undo.callback(setattr, leaf, "grad", leaf.grad)
    leaf.grad = None
    for hooks in autograd.gradient_hooks(leaf):
        undo.callback(hooks.update, dict(hooks))
        hooks.clear()


def _stand_in(param: Tensor) -> Tensor:
    twin = nn.Parameter(param.detach())
    if type(twin) is nn.Parameter:
        twin.__class__ = type(param)  # type: ignore[assignment]
    vars(twin).update(vars(param))
    return twin
