"""What a penalty holds for each parameter."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._native import buffers, quantization
from .._native.table import StateEntry
from .names import Names, Place

STREAMS = {"importance": "importance", "anchor": "anchor"}  # a table's keys for a store of terms


def importance_of(entry: Mapping[str, Any]) -> Tensor:
    return quantization.dequantize(entry["importance"], "importance")


class Term(StateEntry):
    """`sum(importance * (param - anchor)**2) + constant`"""

    place: Place  # where its parameter was last seen
    constant: float = 0.0

    @property
    def importance(self) -> Tensor:
        """If it is kept in 8 bits, this is a float32 copy."""
        return importance_of(self)

    @property
    def anchor(self) -> Tensor:
        return self["anchor"]


Terms = dict[Tensor, Term]


def placed(terms: Terms, names: Names) -> Terms:
    """The terms in the model's order, each told where its parameter lies."""
    for param, term in terms.items():
        term.place = names.places[param]
    return {param: terms[param] for param in names.places if param in terms}


def is_trained(param: Tensor) -> bool:
    """A lazy parameter has nothing to protect until its first use."""
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)


def specs_for(
    param: Tensor, held: Mapping[str, Any], compact: quantization.Compact
) -> dict[str, buffers.TensorSpec]:
    """An anchor is never coarser than its weight, so it equals the weight when it is set."""
    dtype = buffers.state_dtype(param, compact)
    return {
        "importance": buffers.TensorSpec(param, dtype, held.get("importance"), "importance"),
        "anchor": buffers.TensorSpec(param, param.dtype if compact else dtype, held.get("anchor")),
    }


def refitted(
    terms: Terms, params: Iterable[Tensor], compact: quantization.Compact
) -> dict[Tensor, StateEntry]:
    """New tensors for the terms of those `params` that have moved, grown or changed their dtype."""
    wanted = {}
    for param in params:
        if (term := terms.get(param)) is None:
            continue
        if not buffers.fits_in(term.anchor.shape, param.shape):
            raise lost([term])
        specs = specs_for(param, term, compact)
        if not all(spec.is_reusable() for spec in specs.values()):
            wanted[param] = specs
    return dict(
        zip(wanted, map(StateEntry, buffers.reuse_or_allocate([*wanted.values()])), strict=True)
    )


def lost(terms: list[Any]) -> ValueError:
    name = terms[0].place.name
    others = f", or penalty.release(*penalty.lost) for all {len(terms)}" if len(terms) > 1 else ""
    return ValueError(
        f"the penalty protects {name!r}, which has shrunk, left the model, or "
        f"been replaced by other values. If that is meant, call penalty.release({name!r}){others}"
    )


def check_number(argument: str, value: Any, limit: float = torch.inf) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, float | Real):
        raise TypeError(f"{argument} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) < limit:
        bound = "finite" if limit == torch.inf else f"below {limit:g}"
        raise ValueError(f"{argument} must be {bound} and >= 0, not {value}")
    return float(value)
