"""Keeps the KL within the budget, by shrinking the model's change toward the reference weights."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, nn

from ..distributed import sharding
from .reference import Reference
from .scaling import Change, changes_of, host_copy, scale
from .shrinking import search
from .weights import ReferenceWeights, named_tensors

_NO_EFFECT = 1e-3  # of the budget: a change of the KL that is a device's nondeterminism
_MAX_BRANCHES = 8  # parts of a model that are tested alone, at two measurements each


class Bound:
    """All ranks must call each method. Unless one returns, it leaves the model as it was."""

    def __init__(self, model: nn.Module, reference: Reference, weights: ReferenceWeights) -> None:
        self._model, self._reference, self.weights = model, reference, weights

    def follow_model(self, budget: float, stepped: bool = True) -> None:
        """Takes in new and thawed weights, and frees those that the output does not depend on."""
        new = self.weights.follow_model(self._reference.ranks, stepped)
        if not any(tensor.requires_grad for tensor in new.values()):
            return
        unreached = self._reference.unreached_params()
        for module in self._model.modules():  # a free layer's statistics are free too
            if unreached.intersection(module.parameters(recurse=False)):
                unreached.update(module.buffers(recurse=False))
        suspects = {name: tensor for name, tensor in new.items() if tensor in unreached}
        if suspects and not self._free_if_unused(suspects, budget):
            # The graph has hidden a use, as of a checkpointed trunk. A head may still be unused.
            groups = _by_branch(suspects)
            for group in groups if 1 < len(groups) <= _MAX_BRANCHES else ():
                self._free_if_unused(group, budget)

    def share_buffers(self) -> None:
        """Gives all ranks the first rank's buffers, as DDP does at its next forward pass.

        Until then each rank has running statistics of its own, and a checkpoint gets the first's.
        """
        if (ranks := self._reference.ranks).size == 1:
            return
        tensors = named_tensors(self._model).values()
        buffers = [
            t for t in tensors if not (isinstance(t, nn.Parameter) or sharding.is_sharded(t))
        ]
        for buffer in buffers:
            shared = torch.zeros_like(buffer) if ranks.rank else buffer.detach().clone()
            ranks.reduce(shared)
            if not buffer.equal(shared):
                buffer.detach().copy_(shared)

    def shrink(self, measure: Callable[[], float], kl: float, budget: float, seed: int) -> float:
        """Shrinks until `measure()`, which is `kl` now, is within the budget. Returns that KL."""
        with changes_of(self.weights.pairs()) as changes:
            self._refuse_invalid(changes)

            def kl_at(chosen: list[Change], factor: float) -> float:
                scale(chosen, factor, seed)
                return measure()

            # The test for free weights can miss a use, and the bound must not rest on that test.
            bounded = [change for change in changes if change.name not in self.weights.free]
            for chosen in [bounded, changes] if self.weights.free else [changes]:
                if (found := search(partial(kl_at, chosen), kl, budget)[1]) <= budget:
                    return found
            self._refuse_unreachable(found, budget)

    def _free_if_unused(self, tensors: dict[str, Tensor], budget: float) -> bool:
        if is_unused := self._effect_of([*tensors.values()]) <= _NO_EFFECT * budget:
            self.weights.free.update(tensors)
        return is_unused

    def _effect_of(self, tensors: list[Tensor]) -> float:
        """How much noise in these tensors changes the KL. No autograd graph shows every use."""
        before, generator = self._reference.kl(), torch.Generator().manual_seed(0)
        shards = [sharding.local(tensor).detach() for tensor in tensors]
        originals = [*map(host_copy, shards)]
        try:
            for shard, original in zip(shards, originals, strict=True):
                # The noise is positive, so that a variance stays one.
                shard.copy_(original + torch.rand(shard.shape, generator=generator, device="cpu"))
            return abs(self._reference.kl() - before)
        finally:
            for shard, original in zip(shards, originals, strict=True):
                shard.copy_(original)

    def _refuse_invalid(self, changes: list[Change]) -> None:
        invalid = [change.name for change in changes if change.is_invalid()]
        if names := self._reference.ranks.gather(invalid[:1]):
            raise FloatingPointError(
                f"{names[0]!r} contains NaN or inf, which no shrinking can mend; resume from a "
                "checkpoint, with a lower learning rate"
            )

    def _refuse_unreachable(self, kl: float, budget: float) -> NoReturn:
        if frozen := self._reference.ranks.gather(self.weights.changed_frozen_weights()[:1]):
            cause = (
                f"the frozen weight {frozen[0]!r} has been changed or cast, and a Budget keeps no "
                "copy of frozen weights; restore it"
            )
        else:
            cause = self.weights.doubt or (
                "something other than training has changed the predictions, such as a cast, a "
                "module's setting, an adapter's scale or the forward function; undo that"
            )
        raise RuntimeError(
            f"the budget of {budget:g} cannot be met: with every trained weight at its reference, "
            f"the KL is still {kl:.3g}. The weights are as they were. The cause: {cause}, or make "
            "a new Budget"
        )


def _by_branch(tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Groups named tensors by the first part of their names in which they differ."""
    columns = zip(*(name.split(".") for name in tensors), strict=False)
    depth = next((depth for depth, parts in enumerate(columns) if len({*parts}) > 1), 0)
    groups: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(name.split(".")[depth], {})[name] = tensor
    return [*groups.values()]
