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
from .anchors import corner, diagonal_anchor, lora_ups, other_anchors
from .frozen import FrozenWeights
from .scaling import host_copy

_WHOLE_BYTES = 1 << 28  # sharded copies up to this size, such as an adapter's, are also kept whole


class ReferenceWeights:
    """The reference value of each trained weight and each floating buffer, by name.

    A tensor's name is in one of two places, unless the tensor has always been frozen:
    - `_copies` has its values in host memory. Under FSDP2 those are this rank's shard.
    - `_anchored` has its shape, if the penalty's anchor has its values.

    Attributes:
        free: The names of the tensors that the measured output does not seem to depend on.
        doubt: Why these values may not give the reference predictions, or "".
    """

    def __init__(self, penalty: Penalty) -> None:
        self._penalty, self.doubt = penalty, ""
        self._copies: dict[str, Tensor] = {}
        self._anchored: dict[str, list[int]] = {}
        self.free: set[str] = set()
        self._whole: dict[str, Tensor] = {}  # for `state_dict`, which cannot gather
        self._thawed: dict[str, Tensor] = {}  # copies that hooks have taken, for `follow_model`
        self._adopted: set[str] = set()  # from anchors, and not yet returned by `follow_model`
        self._awaits_penalty = False  # loaded, so that the penalty's own load may still follow
        self._frozen = FrozenWeights(self._on_thaw)
        penalty.lend_anchors(self)

    @classmethod
    def from_anchors(cls, penalty: Penalty, at_anchor: bool) -> "ReferenceWeights":
        """For a reference whose weights were not kept. Those with no anchor count from now.

        So do all weights, unless the reference was taken `at_anchor`.
        """
        self, tensors = cls(penalty), named_tensors(penalty.model)
        terms = penalty.term_set().diagonal if at_anchor else {}
        others, late = dict(other_anchors(penalty) if at_anchor else ()), []
        for name, tensor in tensors.items():
            if tensor in terms:
                self._anchored[name] = [*terms[tensor]["anchor"].shape]
            elif tensor in others and (anchor := others[tensor]) is not None:
                self._copies[name] = host_copy(sharding.matching_shard(anchor, tensor))
            elif tensor in others:
                self.free.add(name)
            elif _can_change(tensor):
                self._on_thaw(name, tensor)
                late.append(name)
        self._adopted = {*self._anchored, *self._copies}
        self.doubt = (
            "the reference weights were not kept, as under kl=None or in a checkpoint without "
            + (f"them, and {late[0]!r} had moved since" if late else "them, and the anchors differ")
            + "; raise the budget"
        )
        self._frozen.watch(self._unknown(tensors))
        return self

    def follow_model(self, ranks: Ranks, stepped: bool) -> dict[str, Tensor]:
        """Takes in the tensors that are new or have thawed, and returns them. It is collective.

        `stepped` says that a step may have moved a parameter since it joined the model.
        """
        tensors = named_tensors(self._penalty.model)
        frozen = self._unknown(tensors)
        # A weight that was frozen again has thawed only on the ranks that gave it a gradient.
        thawed = {*ranks.gather([*self._thawed])} if frozen else set()
        new = {n: frozen.pop(n) for n, t in [*frozen.items()] if _can_change(t) or n in thawed}
        if stepped:
            self._take_late({n: t for n, t in new.items() if t.requires_grad and n not in thawed})
        if new:
            self._add(new, ranks)
        self._frozen.watch(frozen)
        self._frozen.record(frozen)
        self._penalty.lend_anchors(self)
        adopted, self._adopted, self._awaits_penalty = self._adopted, set(), False
        return {name: tensor for name, tensor in tensors.items() if name in new or name in adopted}

    def pairs(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each name, this rank's part of that tensor, and the part's reference values."""
        for name, tensor in named_tensors(self._penalty.model).items():
            if (values := self._values(name, tensor)) is not None:
                yield name, corner(sharding.local(tensor).detach(), values.shape), values

    def changed_frozen_weights(self) -> list[str]:
        """The names of the frozen weights that something has changed, on this rank."""
        return [*self._frozen.changed(self._unknown(named_tensors(self._penalty.model)))]

    def copy_anchors(self, loading: bool) -> None:
        """The penalty calls this before its anchors change."""
        if self._anchored and not (loading and self._awaits_penalty):
            self._copies |= {n: host_copy(v) for n, _, v in self.pairs() if n in self._anchored}
            self._anchored.clear()

    def state_dict(self) -> dict[str, Any] | None:
        """None if this rank has only a shard of some copy. The tensors are not copied."""
        tensors, copies = named_tensors(self._penalty.model), self._copies | self._thawed
        parts = (tensors[name] for name in tensors if name in copies and name not in self._whole)
        if any(map(sharding.is_sharded, parts)):
            return None
        return self._state(copies | self._whole)

    def gathered_state_dict(self, keep: bool) -> dict[str, Any]:
        """The state with whole tensors, on the ranks that `keep` it. All ranks must call it."""
        copies = {}
        for name, tensor in named_tensors(self._penalty.model).items():
            if name in self._copies and (values := self._values(name, tensor)) is not None:
                whole = sharding.full_tensor(sharding.sharded_like(values, tensor))
                copies[name] = whole.cpu() if keep else None
        return self._state(copies)

    @classmethod
    def from_state_dict(cls, penalty: Penalty, state: Mapping[str, Any]) -> "ReferenceWeights":
        self, tensors, copies = cls(penalty), named_tensors(penalty.model), state["copies"]
        shapes = {name: values.shape for name, values in copies.items()}
        for name, shape in (shapes | state["anchored"]).items():
            if name not in tensors or not fits_in(shape, tensors[name].shape):
                raise ValueError(
                    f"the saved budget has a reference for {name!r}, of shape {tuple(shape)}, "
                    "which is no tensor of this model; load it for the model that it was saved with"
                )
        self._copies = {
            n: host_copy(sharding.matching_shard(copies[n], tensors[n])) for n in copies
        }
        self._whole = {name: host_copy(copies[name]) for name in self._small_shards(tensors)}
        self._anchored, self.free = dict(state["anchored"]), {*state["free"]}
        self._awaits_penalty = True
        self.doubt = (
            "the frozen weights, the penalty's anchors or a setting of the model are not those "
            "that the budget was saved with; load the model and the penalty of the same checkpoint"
        )
        self._frozen.watch(self._unknown(tensors))
        return self

    def _state(self, copies: Mapping[str, Any]) -> dict[str, Any]:
        names = named_tensors(self._penalty.model)  # a head may have been removed since
        return {
            "copies": {name: copies[name] for name in names if name in copies},
            "anchored": {name: self._anchored[name] for name in names if name in self._anchored},
            "free": sorted(self.free),
        }

    def _on_thaw(self, name: str, param: Tensor) -> None:
        if name not in self._thawed:
            self._thawed[name] = host_copy(sharding.local(param))

    def _take_late(self, params: Mapping[str, Tensor]) -> None:
        """No hook has seen these parameters before their first step. A LoRA's B began at zero."""
        ups = lora_ups(self._penalty.model) if params else set()
        for name in (name for name, param in params.items() if param in ups):
            self._thawed[name] = host_copy(sharding.local(params[name])).zero_()
        if params:
            self.doubt = (
                f"{next(iter(params))!r} joined the model, or was renamed, after the reference was "
                "taken; add such weights before you make the Budget"
            )

    def _unknown(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors that have no reference: frozen ones, new ones, and any that were replaced."""
        return {
            name: tensor
            for name, tensor in tensors.items()
            if name not in self.free and self._values(name, tensor) is None
        }

    def _add(self, new: Mapping[str, Tensor], ranks: Ranks) -> None:
        values = {name: self._thawed.get(name, sharding.local(new[name])) for name in new}
        anchors = (diagonal_anchor(self._penalty, t, [*t.shape]) for t in new.values())
        same = torch.tensor([*map(_equal, anchors, values.values())], device="cpu").int()
        ranks.reduce(same, how="MIN")
        for (name, tensor), is_anchored in zip(new.items(), same.tolist(), strict=True):
            for place in self._copies, self._anchored, self._whole:
                place.pop(name, None)
            if is_anchored:
                self._anchored[name] = [*tensor.shape]
            else:
                self._copies[name] = host_copy(values[name])
        self._thawed.clear()
        if small := self._small_shards(named_tensors(self._penalty.model)):
            copies = self.gathered_state_dict(keep=True)["copies"]
            self._whole = {name: copies[name] for name in small}

    def _small_shards(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """The names of the sharded copies, if those are small enough to be kept whole too."""
        names = [n for n, t in tensors.items() if n in self._copies and sharding.is_sharded(t)]
        size = sum(tensors[name].numel() * tensors[name].element_size() for name in names)
        return names if size <= _WHOLE_BYTES else []

    def _values(self, name: str, tensor: Tensor) -> Tensor | None:
        """The reference for this rank's part of the tensor, or None if there is none that fits."""
        if name in self._anchored:
            return diagonal_anchor(self._penalty, tensor, self._anchored[name])
        if (values := self._copies.get(name)) is None:
            return None
        if values.shape == tensor.shape != sharding.local(tensor).shape:  # sharded since the copy
            values = self._copies[name] = host_copy(sharding.matching_shard(values, tensor))
        return values if fits_in(values.shape, sharding.local(tensor).shape) else None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_frozen": None}  # its hooks belong to the original's parameters

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _frozen=FrozenWeights(self._on_thaw))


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
