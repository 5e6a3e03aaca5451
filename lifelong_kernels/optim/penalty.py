"""`Penalty`: the terms, and the optimizers that apply them."""

import gc
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer

from ..penalty import BasePenalty
from . import attach
from .penalized import Protected, innermost


class Penalty(BasePenalty):
    """`strength * sum(importance * (weight - anchor)**2)`, summed over the consolidated tasks.

    A term stays with its parameter, so the model may be moved, wrapped, sharded or grown.

    Args:
        strength: The lambda of the formula, which has no factor 1/2. It can be set at any time.
        compact: Keep the importance in bfloat16, and the anchor in its weight's dtype.
            With "8bit", keep the importance in 8-bit codes; see docs/storage.md.
    """

    _optimizers: Any = ()

    def attach(self, optimizer: Optimizer) -> None:
        """Makes any torch optimizer apply the penalty at each step, and save it with its state."""
        optimizer = innermost(optimizer)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
        if getattr(optimizer, "penalty", None) is not None:
            raise ValueError("this optimizer applies a penalty already")
        protected = optimizer if isinstance(optimizer, Protected) else attach.adapt(optimizer)
        protected.penalty = self
        # A loader that keeps only the keys that it finds here must keep the saved penalty's.
        protected.param_groups[0]["penalty"] = None
        self._optimizers = WeakSet([*self._optimizers, protected])

    def add_to_grads(self) -> None:
        """Adds the penalty's gradient to `.grad`. Call it once a step, after any unscaling."""
        if self._optimizers:
            gc.collect()  # an optimizer that was dropped may linger in a reference cycle
            self._optimizers = WeakSet(o for o in self._optimizers if o.penalty is self)
            if self._optimizers:
                raise RuntimeError(
                    "an optimizer applies this penalty already; it would count twice"
                )
        super().add_to_grads()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_optimizers": ()}
