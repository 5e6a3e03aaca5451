"""The reference weights: the values toward which a Budget shrinks the model's change."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat.modules import persistent_buffers
from .._native.buffers import fits_in
from ..distributed import sharding
from ..distributed.ranks import Ranks
from ..penalty import Penalty
from ..penalty.names import Names
from .anchors import corner, diagonal_anchor, other_anchors
from .frozen import FrozenWeights
from .scaling import host_copy


class ReferenceWeights:
    """The reference value of each trained weight and each floating buffer, by name.

    A tensor's name is in one of three places, or else the tensor has always been frozen:
    - `_copies` has its values in host memory. Under FSDP2 those are this rank's shard.
    - `_anchored` has its shape, if the penalty's anchor has its values.
    - `_free` has the tensors that the measured output does not depend on, which are never shrunk.
    """

    def __init__(self, penalty: Penalty) -> None:
        self._penalty = penalty
        self._copies: dict[str, Tensor] = {}
        self._anchored: dict[str, list[int]] = {}
        self._free: set[str] = set()
        self.taken_late = ""  # a weight whose copy may be from after its first step, if any is
        self._thawed: dict[str, Tensor] = {}  # copies that hooks have taken, for `follow_model`
        self._frozen = FrozenWeights(self._on_thaw)
        penalty.lend_anchors(self)

    @classmethod
    def from_anchors(cls, penalty: Penalty) -> "ReferenceWeights":
        """For a reference whose weights were not kept. Those with no anchor count from now."""
        self, tensors = cls(penalty), named_tensors(penalty.model)
        terms, others = penalty.diagonal_terms(), dict(other_anchors(penalty))
        for name, tensor in tensors.items():
            if tensor in terms:
                self._anchored[name] = [*terms[tensor].anchor.shape]
            elif tensor in others and (anchor := others[tensor]) is not None:
                self._copies[name] = host_copy(sharding.matching_shard(anchor, tensor))
            elif tensor in others:
                self._free.add(name)
            elif _can_change(tensor):
                self._on_thaw(name, tensor)
                self.taken_late = self.taken_late or name
        self._frozen.watch(self._unknown(tensors))
        return self

    def follow_model(self, ranks: Ranks) -> dict[str, Tensor]:
        """Takes in the tensors that are new or have thawed, and returns them. It is collective."""
        tensors = named_tensors(self._penalty.model)
        unknown = self._unknown(tensors)
        new = {name: tensor for name, tensor in unknown.items() if _can_change(tensor)}
        # A weight that was frozen again has thawed on the ranks that gave it a gradient.
        thawed = {*ranks.gather([*self._thawed])} if len(new) < len(unknown) else set()
        new = {name: tensor for name, tensor in unknown.items() if name in new or name in thawed}
        if new:
            self._add(new, ranks)
        frozen = self._unknown(tensors)
        self._frozen.watch(frozen)
        self._frozen.record(frozen)
        return new

    def set_free(self, names: set[str]) -> None:
        self._free |= names
        for name in names:
            self._copies.pop(name, None)
            self._anchored.pop(name, None)

    def pairs(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each name, this rank's part of that tensor, and the part's reference values."""
        for name, tensor in named_tensors(self._penalty.model).items():
            if (values := self._values(name, tensor)) is not None:
                yield name, corner(sharding.local(tensor).detach(), values.shape), values

    def changed_frozen_weights(self) -> list[str]:
        """The names of the frozen weights that something has changed, on this rank."""
        return [*self._frozen.changed(self._unknown(named_tensors(self._penalty.model)))]

    def copy_anchors(self) -> None:
        """The penalty calls this before its anchors change."""
        for name, _, values in [*self.pairs()]:
            if name in self._anchored:
                self._copies[name] = host_copy(values)
        self._anchored.clear()

    def state_dict(self) -> dict[str, Any] | None:
        """None if this rank has only a shard of some copy. The tensors are not copied."""
        tensors = named_tensors(self._penalty.model)
        if any(sharding.is_sharded(tensors[name]) for name in tensors.keys() & self._copies):
            return None
        return self._state(self._copies | self._thawed)

    def gathered_state_dict(self, keep: bool) -> dict[str, Any]:
        """The state with whole tensors, on the ranks that `keep` it. All ranks must call it."""
        copies = {}
        for name, tensor in named_tensors(self._penalty.model).items():
            if name in self._copies and (values := self._values(name, tensor)) is not None:
                if sharding.is_sharded(tensor):
                    values = sharding.full_tensor(sharding.sharded_like(values, tensor))
                copies[name] = values.cpu() if keep else None
        return self._state(copies)

    @classmethod
    def from_state_dict(cls, penalty: Penalty, state: Mapping[str, Any]) -> "ReferenceWeights":
        self, tensors = cls(penalty), named_tensors(penalty.model)
        shapes = {name: values.shape for name, values in state["copies"].items()}
        for name, shape in (shapes | state["anchored"]).items():
            if name not in tensors or not fits_in(shape, tensors[name].shape):
                raise ValueError(
                    f"the saved budget has a reference for {name!r}, of shape {tuple(shape)}, "
                    "which is no tensor of this model; load it for the model that it was saved with"
                )
        for name, values in state["copies"].items():
            self._copies[name] = host_copy(sharding.matching_shard(values, tensors[name]))
        self._anchored, self._free = dict(state["anchored"]), {*state["free"]}
        self._frozen.watch(self._unknown(tensors))
        return self

    def _state(self, copies: Mapping[str, Any]) -> dict[str, Any]:
        names = named_tensors(self._penalty.model)  # a head may have been removed since
        return {
            "copies": {name: copies[name] for name in names if name in copies},
            "anchored": {name: self._anchored[name] for name in names if name in self._anchored},
            "free": sorted(self._free),
        }

    def _on_thaw(self, name: str, param: Tensor) -> None:
        if name not in self._thawed:
            self._thawed[name] = host_copy(sharding.local(param))

    def _unknown(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors that have no reference: frozen ones, new ones, and any that were replaced."""
        return {
            name: tensor
            for name, tensor in tensors.items()
            if name not in self._free and self._values(name, tensor) is None
        }

    def _add(self, new: Mapping[str, Tensor], ranks: Ranks) -> None:
        values = {name: self._thawed.get(name, sharding.local(new[name])) for name in new}
        anchors = (diagonal_anchor(self._penalty, t, [*t.shape]) for t in new.values())
        same = torch.tensor([*map(_equal, anchors, values.values())], device="cpu").int()
        ranks.reduce(same, how="MIN")
        for (name, tensor), is_anchored in zip(new.items(), same.tolist(), strict=True):
            self._anchored.pop(name, None)
            self._copies.pop(name, None)
            if is_anchored:
                self._anchored[name] = [*tensor.shape]
            else:
                self._copies[name] = self._thawed.get(name, host_copy(values[name]))
        self._thawed.clear()
        self._penalty.lend_anchors(self)

    def _values(self, name: str, tensor: Tensor) -> Tensor | None:
        """The reference for this rank's part of the tensor, or None if there is none that fits."""
        if name in self._anchored:
            return diagonal_anchor(self._penalty, tensor, self._anchored[name])
        if (values := self._copies.get(name)) is None:
            return None
        if values.shape == tensor.shape != sharding.local(tensor).shape:  # sharded since the copy
            values = self._copies[name] = host_copy(sharding.matching_shard(values, tensor))
        return values if fits_in(values.shape, sharding.local(tensor).shape) else None


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The model's parameters, and its buffers that training may change, such as BatchNorm's."""
    names = Names(model)
    found = {param: location.name for param, location in names.locations.items()}
    for module, location in names.modules.items():
        for key, buffer in persistent_buffers(module).items():
            if buffer is not None and buffer.is_floating_point() and buffer.itemsize > 1:
                found.setdefault(buffer, f"{location.name}.{key}".removeprefix("."))
    usable = (t for t in found if not (is_lazy(t) or t.is_meta or t.is_sparse))
    return {found[tensor]: tensor for tensor in usable}


def _can_change(tensor: Tensor) -> bool:
    return tensor.requires_grad or not isinstance(tensor, nn.Parameter)


def _equal(anchor: Tensor | None, values: Tensor) -> bool:
    if anchor is None or anchor.shape != values.shape:
        return False
    return bool((anchor == values.to(anchor.device)).all())
