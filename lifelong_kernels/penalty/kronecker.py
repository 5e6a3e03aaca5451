"""Kronecker terms: `trace(D.T @ G @ D @ C)`, where D is the change of a LoRA layer's weight."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import peft
from .._compat.peft import compute_like
from ..distributed import sharding
from ..importance.spectrum import FACTORS, Spectrum
from .names import Place

KEYS = (*FACTORS, "anchor_up", "anchor_down")


class Part(NamedTuple):
    """One task's share of a layer's term. Its anchor is `up.T @ down`, which may have no rows."""

    inputs: Spectrum  # C
    outputs: Spectrum  # G
    up: Tensor
    down: Tensor
    floor: float = 0.0  # the part also holds `floor * |D|^2`

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """In the order of KEYS."""
        return *self.inputs, *self.outputs, self.up, self.down

    @classmethod
    def of(cls, tensors: Sequence[Tensor], floor: float = 0.0) -> "Part":
        return cls(Spectrum(*tensors[:2]), Spectrum(*tensors[2:4]), tensors[4], tensors[5], floor)

    def to(self, target: Any) -> "Part":
        return Part.of([tensor.to(target) for tensor in self.tensors], self.floor)


class LayerTerm:
    """A sum of parts is not one, so a layer keeps each."""

    place: Place  # where the layer was last seen
    constant = 0.0

    def __init__(self, parts: Sequence[Part], rewriting: Iterable[str]) -> None:
        self.parts = [*parts]
        self.rewriting = {*rewriting}  # the adapters that had rewritten the base weight by then


Layers = dict[nn.Module, LayerTerm]


def read(
    given: Any, layer: Any, label: str, keys: Sequence[str], own: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Checked copies of a part's tensors, except that those in `own` need no copy."""
    if not isinstance(given, Mapping) or not all(isinstance(given.get(k), Tensor) for k in keys):
        raise ValueError(f"{label} is incomplete: it must have the tensors {', '.join(keys)}")
    found, target = [], compute_like(layer)
    for key in keys:
        tensor, diagonal = given[key], key.endswith("diagonal")
        width = (
            layer.in_features if key.startswith(("input", "anchor_down")) else layer.out_features
        )
        if tensor.dim() != 2 - diagonal or tensor.shape[-1] != width:
            raise ValueError(
                f"{label} has {key} of shape {tuple(tensor.shape)}, for a width of {width}"
            )
        if tensor.dtype not in (torch.float32, torch.float64, torch.bfloat16):
            raise ValueError(f"{label} was cast to {tensor.dtype}, which erases small values")
        copy = not any(tensor is each for each in own)
        tensor = (
            tensor.as_subclass(Tensor).detach().to(target, copy=True).contiguous()
            if copy
            else tensor
        )
        if not tensor.isfinite().all() or (diagonal and (tensor < 0).any()):
            raise ValueError(f"{label} has NaN, inf or a negative diagonal in {key}")
        found.append(tensor)
    return found


def anchor(layer: Any, name: str) -> tuple[Tensor, Tensor]:
    """The adapters' product now, which for a new one is zero and takes no memory."""
    target = compute_like(layer)
    ups, downs = [target.new_empty(0, layer.out_features)], [target.new_empty(0, layer.in_features)]
    for adapter in peft.active_adapters(layer, name):
        ups.append(sharding.full_tensor(adapter.up).to(target).T * adapter.scale)
        downs.append(sharding.full_tensor(adapter.down).to(target))
    up, down = torch.cat(ups), torch.cat(downs)
    if not (up.isfinite().all() and down.isfinite().all()):
        raise ValueError(f"the adapter of {name!r} contains NaN or inf")
    return (up, down) if up.any() and down.any() else (ups[0], downs[0])


def consolidated(
    model: nn.Module,
    old: Layers,
    new: Mapping[Any, tuple[str, Any]],
    decay: float,
    online: bool,
    floor: float,
) -> Layers:
    """The terms after a task that has these factors, by layer. `old` is left as it is."""
    layers, rewriting = dict(old), peft.base_rewriting_adapters(model)
    layer: Any
    for layer in {**old, **new} if decay != 1 or online else new:
        name = new[layer][0] if layer in new else old[layer].place.name
        peft.check_lora_layer(layer, name)
        earlier = old[layer].parts if layer in old and (decay or layer not in new) else []
        parts = [part.to(compute_like(layer)) for part in earlier]
        if decay != 1:
            parts = [
                p._replace(outputs=Spectrum.sum([p.outputs], [decay]), floor=decay * p.floor)
                for p in parts
            ]
        up, down = anchor(layer, name)
        if layer in new:
            label = f"importance[{name!r}]"
            part = Part.of([*read(new[layer][1], layer, label, FACTORS), up, down])
            g, c = (
                float(own.diagonal().double().mean()) if floor else 0.0
                for own in (part.outputs, part.inputs)
            )
            parts.append(part._replace(floor=floor * g * c))
        own = (
            old[layer].rewriting if earlier and not online else rewriting.intersection(layer.lora_A)
        )
        if online:
            inputs, outputs = _merged(parts)
            parts = [Part(inputs, outputs, up, down, sum(part.floor for part in parts))]
        layers[layer] = LayerTerm(parts, own)
    return layers


def _merged(parts: list[Part]) -> tuple[Spectrum, Spectrum]:
    """Each C is weighted by the trace of its G, which keeps the trace of the whole."""
    if len(parts) == 1:
        return parts[0].inputs, parts[0].outputs
    traces = [float(part.outputs.diagonal().sum()) or 1e-300 for part in parts]
    return (
        Spectrum.sum([part.inputs for part in parts], [trace / sum(traces) for trace in traces]),
        Spectrum.sum([part.outputs for part in parts], [1.0] * len(parts)),
    )
