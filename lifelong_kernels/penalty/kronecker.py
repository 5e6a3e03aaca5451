"""Kronecker terms: `trace(D.T @ G @ D @ C)`, where D is the change of a LoRA layer's weight.

This module stores, consolidates and loads them. `kronecker_math` has their value and gradient.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._checks import check_number
from .._compat import peft
from ..checkpoint.schema import PART_KEYS, SavedLayer
from ..distributed import sharding
from ..importance.spectrum import Spectrum
from .names import Location, Names


class Part(NamedTuple):
    """One task's share of a layer's term. The anchor is `up.T @ down`, which may have rank 0."""

    inputs: Spectrum  # C, the covariance of the layer's inputs
    outputs: Spectrum  # G, the covariance of the gradients at its outputs
    up: Tensor  # [rank, outputs]: LoRA's B, transposed and scaled
    down: Tensor  # [rank, inputs]: LoRA's A
    floor: float = 0.0  # the part also has `floor * |D|^2`

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """In the order of PART_KEYS."""
        return *self.inputs, *self.outputs, self.up, self.down

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor], floor: float = 0.0) -> "Part":
        return cls(Spectrum(*tensors[:2]), Spectrum(*tensors[2:4]), tensors[4], tensors[5], floor)

    def to(self, target: Any) -> "Part":
        return Part.from_tensors([tensor.to(target) for tensor in self.tensors], self.floor)


class KroneckerTerm:
    """A LoRA layer's term. A sum of Kronecker products is not one, so each task keeps its part."""

    def __init__(self, parts: Sequence[Part], rewriting: Iterable[str], location: Location) -> None:
        self._set_parts(parts)
        self.location = location
        self.rewriting = {*rewriting}  # the adapters that had rewritten the base weight already

    def move_to(self, device: torch.device) -> None:
        self._set_parts([part.to(device) for part in self.parts])

    def _set_parts(self, parts: Sequence[Part]) -> None:
        self.parts = [*parts]
        # Each part's floor on its device, so that a step copies nothing from the host.
        self.floors = [part.up.new_full((1,), part.floor, dtype=torch.float64) for part in parts]

    def export(self) -> SavedLayer:
        parts = (dict(zip(PART_KEYS, p.tensors, strict=True), floor=p.floor) for p in self.parts)
        return SavedLayer(tuple(sorted(self.rewriting)), tuple(parts))


KroneckerTerms = dict[nn.Module, KroneckerTerm]


def consolidated(
    names: Names,
    old: KroneckerTerms,
    new: Mapping[Any, tuple[str, Any]],
    decay: float,
    online: bool,
    floor: float,
) -> KroneckerTerms:
    """The terms after a task, given each layer's name and factors in `new`. `old` is unchanged."""
    terms, rewriting = dict(old), peft.base_rewriting_adapters(names.model)
    layer: Any
    for layer in {**old, **new} if decay != 1 or online else new:
        name = new[layer][0] if layer in new else old[layer].location.name
        peft.check_lora_layer(layer, name)
        earlier = old[layer].parts if layer in old and (decay or layer not in new) else []
        parts = [_decayed(part.to(peft.compute_like(layer)), decay) for part in earlier]
        anchor = _current_anchor(layer, name)
        if layer in new:
            factors = _checked_copies(new[layer][1], layer, f"importance[{name!r}]", PART_KEYS[:4])
            part = Part.from_tensors([*factors, *anchor])
            if floor:
                g, c = (float(m.diagonal().double().mean()) for m in (part.outputs, part.inputs))
                part = part._replace(floor=floor * g * c)
            parts.append(part)
        if online:
            parts = [Part(*_merged_factors(parts), *anchor, sum(part.floor for part in parts))]
        known = old[layer].rewriting if earlier and not online else rewriting & {*layer.lora_A}
        terms[layer] = KroneckerTerm(parts, known, names.modules[layer])
    return terms


def read_saved(
    saved: Mapping[str, SavedLayer], names: Names, live: KroneckerTerms
) -> KroneckerTerms:
    """Checks saved terms, and copies those of their tensors that are not the `live` ones."""
    terms = {}
    for name, (rewriting, saved_parts) in saved.items():
        layer = names.find_layer(name, "the saved penalty")
        label = f"the saved curvature of {name!r}"
        peft.check_lora_layer(layer, name)
        kept = [t for part in live[layer].parts for t in part.tensors] if layer in live else []
        parts = []
        for part in saved_parts:
            tensors = _checked_copies(part, layer, label, PART_KEYS, kept)
            floor = check_number("a saved floor", part.get("floor"))
            parts.append(Part.from_tensors(tensors, floor))
        if not parts or any(len(part.up) != len(part.down) for part in parts):
            raise ValueError(f"{label} is incomplete")
        terms[layer] = KroneckerTerm(parts, rewriting, names.modules[layer])
    return terms


def _checked_copies(
    given: Any, layer: Any, label: str, keys: Sequence[str], kept: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Checks a part's tensors, and copies those that are not among `kept`."""
    if not isinstance(given, Mapping) or not all(isinstance(given.get(k), Tensor) for k in keys):
        raise ValueError(f"{label} is incomplete: it must have the tensors {', '.join(keys)}")
    tensors, like = [], peft.compute_like(layer)
    for key in keys:
        tensor, is_diagonal = given[key], key.endswith("diagonal")
        width = layer.in_features if key.startswith(("in", "anchor_down")) else layer.out_features
        if tensor.dim() != 2 - is_diagonal or tensor.shape[-1] != width:
            raise ValueError(
                f"{label} has {key} of shape {tuple(tensor.shape)}, for a width of {width}"
            )
        if tensor.dtype not in (torch.float32, torch.float64, torch.bfloat16):
            raise ValueError(f"{label} was cast to {tensor.dtype}, which erases small values")
        if not any(tensor is each for each in kept):
            tensor = tensor.as_subclass(Tensor).detach().to(like, copy=True).contiguous()
        if not tensor.isfinite().all() or (is_diagonal and (tensor < 0).any()):
            raise ValueError(f"{label} has NaN, inf or a negative diagonal in {key}")
        tensors.append(tensor)
    return tensors


def _current_anchor(layer: Any, name: str) -> tuple[Tensor, Tensor]:
    """The active adapters as `up` and `down`. For a new adapter, whose B is zero, rank 0."""
    like = peft.compute_like(layer)
    ups, downs = [like.new_empty(0, layer.out_features)], [like.new_empty(0, layer.in_features)]
    for adapter in peft.active_adapters(layer, name):
        ups.append(sharding.full_tensor(adapter.up).to(like).T * adapter.scale)
        downs.append(sharding.full_tensor(adapter.down).to(like))
    up, down = torch.cat(ups), torch.cat(downs)
    if not (up.isfinite().all() and down.isfinite().all()):
        raise ValueError(f"the adapter of {name!r} contains NaN or inf")
    return (up, down) if up.any() and down.any() else (ups[0], downs[0])


def _decayed(part: Part, decay: float) -> Part:
    if decay == 1:
        return part
    return part._replace(outputs=Spectrum.sum([part.outputs], [decay]), floor=decay * part.floor)


def _merged_factors(parts: list[Part]) -> tuple[Spectrum, Spectrum]:
    """One C and one G for several parts. Weighting each C by its G's trace keeps the trace."""
    if len(parts) == 1:
        return parts[0].inputs, parts[0].outputs
    traces = [float(part.outputs.diagonal().sum()) or 1e-300 for part in parts]
    return (
        Spectrum.sum([part.inputs for part in parts], [trace / sum(traces) for trace in traces]),
        Spectrum.sum([part.outputs for part in parts], [1.0] * len(parts)),
    )
