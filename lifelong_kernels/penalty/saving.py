"""A penalty as saved state. See docs/checkpoints.md."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from operator import eq
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import dcp, peft
from .._native import buffers, quantization
from .._native.extension import _C
from .._native.table import Table
from ..distributed import sharding
from . import kronecker, running_statistics
from .diagonal import STREAMS, Term, Terms, check_number, placed, specs_for
from .folding import first_fault
from .kronecker import KEYS, Layers, LayerTerm, Part
from .names import Names

FORMAT = 3
_NOTES = "."  # their name among the constants, which no parameter or layer can have


class Notes(NamedTuple):
    """What a penalty knows beside its terms."""

    records: running_statistics.Records
    held: bool
    budget_steps: int | None


class Unpacked(NamedTuple):
    terms: Terms
    layers: Layers
    strength: float
    tasks: int
    notes: Notes


def check_format(version: Any, what: str, newest: int = FORMAT) -> None:
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"this is no saved {what}: it has no format version")
    if version > newest:
        raise ValueError(
            f"the {what} was saved in format {version}, and this release reads up to {newest}; "
            "upgrade lifelong_kernels"
        )


def pack(
    terms: Sequence[tuple[Tensor, Term, Mapping[str, Tensor]]],
    layers: Layers,
    strength: float,
    tasks: int,
    notes: Notes,
) -> dict[str, Any]:
    every: list[Any] = [*(term for _, term, _ in terms), *layers.values()]
    factors = {
        term.place.name: {
            "rewriting": tuple(sorted(term.rewriting)),
            "parts": tuple(
                dict(zip(KEYS, part.tensors, strict=True), floor=part.floor) for part in term.parts
            ),
        }
        for term in layers.values()
    }
    constants: list[Any] = [(term.place.name, term.constant) for term in every]
    if constants and notes != ({}, False, None):
        own = {"held": notes.held, "budget_steps": notes.budget_steps}
        constants.append((_NOTES, {"statistics": running_statistics.pack(notes.records), **own}))
    return {
        "format": FORMAT,
        "strength": strength,
        "tasks": tasks,
        # torch.distributed.checkpoint loads only the keys that it is shown, but a tuple whole.
        "constants": tuple(constants),
        **{key: {term.place.name: own[key] for _, term, own in terms} for key in STREAMS},
        **({"kronecker": factors} if factors else {}),
    }


def unpack(
    state: Mapping[str, Any],
    names: Names,
    live: Terms,
    live_layers: Layers,
    compact: quantization.Compact,
    grown: bool,
) -> Unpacked:
    """Checks `state`, and copies those of its tensors that are not the `live` ones."""
    check_format(state.get("format") if isinstance(state, Mapping) else None, "penalty")
    if missing := [key for key in ("strength", "tasks", "constants", *STREAMS) if key not in state]:
        raise ValueError(f"the saved penalty is incomplete: it has no {missing[0]!r}")
    strength = check_number("the saved strength", state["strength"], _C.max_strength)
    tasks = int(check_number("the saved count of tasks", state["tasks"]))
    constants = dict(state["constants"])
    notes, fits = Notes({}, False, None), buffers.fits_in if grown else eq
    if (own := constants.pop(_NOTES, None)) is not None:
        records = running_statistics.unpack(own["statistics"], names, fits)
        notes = Notes(records, own["held"], own["budget_steps"])
    constants = {name: check_number("a saved constant", c) for name, c in constants.items()}
    layers = {}
    for name, saved in state.get("kronecker", {}).items():
        if constants.pop(name, None) is not None:
            layer = names.find_layer(name, "the saved penalty")
            layers[layer] = _layer_term(saved, layer, name, live_layers.get(layer))
            layers[layer].place = names.modules[layer]
    params = [names.find(name, "the saved penalty") for name in constants]
    if len(set(params)) < len(params):
        raise ValueError("the saved penalty has several terms for one tied parameter")

    stored = (
        t for key in STREAMS for own in state[key].values() for t in quantization.tensors_of(own)
    )
    unguard = dcp.unguard(stored)
    state = {
        key: {n: quantization.map_tensors(unguard, v) for n, v in state[key].items()}
        for key in STREAMS
    }
    wanted = [
        specs_for(param, {key: _saved(state, key, name, param, fits) for key in STREAMS}, compact)
        for name, param in zip(constants, params, strict=True)
    ]
    terms = [
        *map(Term, buffers.reuse_or_allocate(wanted, [live.get(param, {}) for param in params]))
    ]
    if fault := _first_fault(terms, [slots["importance"].value for slots in wanted]):
        raise ValueError(
            f"the saved {'anchor' if fault[1] else 'importance'} of {[*constants][fault[0]]!r} "
            f"contains NaN{' or inf' if fault[1] else ', inf or a negative number'}"
        )
    for term, constant in zip(terms, constants.values(), strict=True):
        term.constant = constant
    found = placed(dict(zip(params, terms, strict=True)), names)
    return Unpacked(found, layers, strength, tasks, notes)


def _first_fault(
    terms: list[Term], saved: list[quantization.MaybeQuantized]
) -> tuple[int, bool] | None:
    """Codes have no way to show a faulty importance, so there the saved one is checked."""

    def find(weights: list[Tensor], importances: list[Any]) -> tuple[int, bool] | None:
        return first_fault(
            Table("CountInvalid").collect_work([{"params": weights}], (), grads=importances), "auto"
        )

    coded = [quantization.is_quantized(term["importance"]) for term in terms]
    for position in compress(range(len(terms)), coded):
        importance = quantization.dequantize(saved[position], "importance").real.float()
        if find([importance], [sharding.local(importance)]):
            return position, False
    plain = [None if c else sharding.local(t.importance) for t, c in zip(terms, coded, strict=True)]
    return find([term.anchor for term in terms], plain)


def _layer_term(
    saved: Mapping[str, Any], layer: Any, name: str, live: LayerTerm | None
) -> LayerTerm:
    peft.check_lora_layer(layer, name)
    own = [tensor for part in (live.parts if live else ()) for tensor in part.tensors]
    label = f"the saved curvature of {name!r}"
    parts = [
        Part.of(
            kronecker.read(part, layer, label, KEYS, own),
            check_number("a saved floor", part.get("floor", 0)),
        )
        for part in saved["parts"]
    ]
    if not parts or any(len(part.up) != len(part.down) for part in parts):
        raise ValueError(f"{label} is incomplete")
    return LayerTerm(parts, saved["rewriting"])


def _saved(
    state: Mapping[str, Any], key: str, name: str, param: Tensor, fits: Callable[..., bool]
) -> quantization.MaybeQuantized:
    tensor = state[key].get(name)
    coded, shape = (
        key == "importance" and quantization.is_quantized(tensor),
        quantization.shape_of(tensor),
    )
    if not all(
        isinstance(t, Tensor) for t in (quantization.tensors_of(tensor) if coded else [tensor])
    ):
        problem = (
            "is missing. With torch.distributed.checkpoint, load the penalty in its optimizer's "
            "state, with the same frozen parameters and compact= as when it was saved, and without "
            "flatten_optimizer_state_dict, or broadcast_from_rank0 on an unsharded model"
        )
    elif shape is None:
        problem = "has scales that do not belong to its codes"
    elif not fits(shape, param.shape):
        problem = f"has shape {tuple(shape)} but the parameter has {tuple(param.shape)}"
    elif key == "importance" and not coded and tensor.dtype not in _KEEPS_RANGE:
        problem = f"was cast to {tensor.dtype}, which erases small values; load the original"
    else:
        return tensor
    raise ValueError(f"the saved {key} of {name!r} {problem}")


_KEEPS_RANGE = (torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
