"""Stand-ins for the trainable parameters, and a running sum for each parameter.

In the sandbox the modules hold *stand-ins*: new leaf tensors that share the parameters' memory. So
no gradient reaches a parameter, or the hooks that wait for one, such as DDP's all-reduce.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from .._checks import is_trainable
from .._compat.autograd import Node
from .._compat.hooks import gradient_hooks
from .._compat.modules import module_parameters
from ..distributed import sharding
from ..distributed.ranks import Ranks

# Called during a backward pass with the parameters whose gradients have just become complete.
OnComplete = Callable[[Iterable[Tensor]], None]


def new_sum(like: Tensor, signed: bool = False) -> Tensor:
    """Zeros in at least float32. Only a `signed` sum, of raw gradients, can be complex."""
    dtype = torch.promote_types(like.dtype if signed else like.dtype.to_real(), torch.float32)
    return torch.zeros(like.shape, dtype=dtype, device=like.device)


class Sums:
    """A running sum for each parameter."""

    def __init__(self, params: Iterable[Tensor], ranks: Ranks, signed: bool) -> None:
        self._local = {param: new_sum(sharding.local(param), signed) for param in params}
        self._ranks, self._signed = ranks, signed

    def __getitem__(self, param: Tensor) -> Tensor:
        """The tensor to add to. It has the full parameter's shape, even under FSDP2."""
        return self._local[param]

    def over_ranks(self) -> dict[Tensor, Tensor]:
        """Ends the sums, and returns each total over all ranks, or this rank's shard of it."""
        self._ranks.reduce(*(s for p, s in self._local.items() if not sharding.is_sharded(p)))
        totals, self._local = self._local, {}
        return totals


class Weights:
    """Puts the stand-ins into the model, until `undo` closes."""

    def __init__(self, model: nn.Module, ranks: Ranks, undo: ExitStack) -> None:
        named: Iterable[tuple[str, Tensor]] = model.named_parameters()
        self.names = {param: name for name, param in named if is_trainable(param)}
        self.params, self._ranks = list(self.names), ranks
        # The graph leaves of each parameter: its stand-in, and then the parameter itself, which a
        # model may still reach through a closure or a list.
        self.leaves: dict[Tensor, list[Tensor]] = {param: [] for param in self.params}
        for param in self.params:
            if not sharding.is_sharded(param):
                self.leaves[param] += [_stand_in(param), param]
                suspend_gradient(param, undo)
        for slots in map(module_parameters, model.modules()):
            for name, param in slots.items():
                if self.leaves.get(param):
                    undo.callback(slots.__setitem__, name, param)
                    slots[name] = self.leaves[param][0]

    @cached_property
    def param_of_leaf(self) -> dict[Tensor, Tensor]:
        return {leaf: param for param, leaves in self.leaves.items() for leaf in leaves}

    def sums(self, signed: bool = False, params: list[Tensor] | None = None) -> Sums:
        """New sums, by default for all trainable parameters."""
        return Sums(self.params if params is None else params, self._ranks, signed)

    def pop_gradient(self, param: Tensor) -> Tensor | None:
        total = None
        for leaf in self.leaves[param]:
            if leaf.grad is not None:
                grad, leaf.grad = leaf.grad.to_dense(), None
                total = grad if total is None else total + grad
        return total

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """A context for a forward pass. It drops the hooks that the last one put on stand-ins."""
        for stand_in, *_ in self.leaves.values():
            for hooks in gradient_hooks(stand_in):
                hooks.clear()
        yield

    @contextmanager
    def backward_pass(self, nodes: Iterable[Node], on_complete: OnComplete) -> Iterator[None]:
        """A context for a backward pass over `nodes`, the graph of the latest forward pass."""
        yield
        on_complete(self.params)


def suspend_gradient(leaf: Tensor, undo: ExitStack) -> None:
    """Removes a tensor's `.grad` and hooks until `undo` closes. A hook may step an optimizer."""
    undo.callback(setattr, leaf, "grad", leaf.grad)
    leaf.grad = None
    for hooks in gradient_hooks(leaf):
        undo.callback(hooks.update, dict(hooks))
        hooks.clear()


def _stand_in(param: Tensor) -> Tensor:
    stand_in = nn.Parameter(param.detach())
    if type(stand_in) is nn.Parameter:
        stand_in.__class__ = type(param)  # type: ignore[assignment]
    vars(stand_in).update(vars(param))
    return stand_in
