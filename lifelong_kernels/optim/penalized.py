"""What every optimizer with a penalty shares: finding its terms, and those that it saves."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._native.table import StateEntry
from ..distributed import sharding
from ..penalty import BasePenalty
from ..penalty.diagonal import is_trained
from ..penalty.names import Names

Packed = dict[str, Any]


def numbered(optimizer: Optimizer, packed: Mapping[str, Any]) -> list[tuple[Any, Tensor]]:
    """The optimizer's parameters, with the keys that they have in a state dict."""
    if not isinstance(packed, Mapping) or not {"state", "param_groups"} <= packed.keys():
        raise ValueError("this is no saved optimizer: it lacks 'state' or 'param_groups'")
    own = [group["params"] for group in optimizer.param_groups]
    saved = [group.get("params", ()) for group in packed["param_groups"]]
    if list(map(len, own)) != list(map(len, saved)):
        raise ValueError(
            f"the saved optimizer has parameter groups of sizes {list(map(len, saved))}, "
            f"but this one has {list(map(len, own))}"
        )
    return [pair for lists in zip(saved, own, strict=True) for pair in zip(*lists, strict=True)]


def innermost(optimizer: Any) -> Any:
    """The one inside accelerate's and Lightning's wrappers."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


class Protected(Optimizer):
    """An optimizer that can apply a penalty."""

    penalty: BasePenalty | None = None
    saves_penalty = (
        True  # unless whoever saves the optimizer keeps the penalty in a file of its own
    )
    _begun = False  # whether it has stepped
    _revision: int | None = None  # the penalty's, when it was last found to concern this optimizer

    def _terms(self, stiff: bool) -> Mapping[Tensor, StateEntry]:
        self._begun = True
        if self.penalty is None:
            return {}
        terms = self.penalty.pulls(stiff)
        if self._revision != self.penalty.revision:
            own = {param for group in self.param_groups for param in group["params"]}
            if own.isdisjoint(terms if self.penalty.terms else Names(self.penalty.model).places):
                raise ValueError(
                    "the penalty protects none of the optimizer's parameters; build both from the "
                    "same model, and the optimizer after anything that replaces parameters"
                )
            self._revision = self.penalty.revision
        return terms

    @property
    def saved_penalty(self) -> BasePenalty | None:
        return self.penalty if self.saves_penalty else None

    def riders(self, packed: Packed) -> dict[Any, Tensor]:
        """The parameters whose saved entries hold an importance and an anchor, if only zeros.

        A new optimizer's terms go in the header, so that accelerate's round trip allocates nothing.
        """
        if (penalty := self.saved_penalty) is None:
            return {}
        sharded = any(map(sharding.is_sharded, penalty.follow()))
        if penalty.terms and not (self._begun or self.state or sharded):
            return {}
        return {key: param for key, param in numbered(self, packed) if is_trained(param)}
