"""Diagonal terms: an importance and an anchor for each weight, as in EWC, MAS and SCP."""

from collections.abc import Callable, Iterable, Mapping
from math import isnan
from typing import Any

import torch
from torch import Tensor

from .._native import buffers, quantization
from .._native.extension import _C
from .._native.table import StateEntry, Table, sum_all_rows, sum_per_row
from ..checkpoint.schema import SavedTerm
from ..distributed import sharding
from .names import Location, Names

_WIDE_RANGE = (torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)


class DiagonalTerm(StateEntry):
    """`sum(importance * (param - anchor)**2) + constant`. Folding tasks leaves the constant."""

    location: Location  # where the parameter was last seen
    constant: float = 0.0

    @property
    def importance(self) -> Tensor:
        """The importance. If it is stored in 8 bits, this is a float32 copy."""
        return quantization.dequantize(self["importance"], "importance")

    @property
    def shape(self) -> torch.Size:
        return self.anchor.shape

    def duplicate(self) -> "DiagonalTerm":
        """A copy with tensors of its own, as `consolidate` writes to them."""
        result = DiagonalTerm(
            {k: quantization.map_tensors(torch.clone, v) for k, v in self.items()}
        )
        result.constant = self.constant
        return result

    @property
    def anchor(self) -> Tensor:
        return self["anchor"]


DiagonalTerms = dict[Tensor, DiagonalTerm]


def in_model_order(terms: dict[Tensor, Any], names: Names) -> dict[Tensor, Any]:
    """Sorts the terms as the model's parameters are, and updates each one's location."""
    for param, term in terms.items():
        term.location = names.locations[param]
    return {param: terms[param] for param in names.locations if param in terms}


def specs_for(
    param: Tensor, values: Mapping[str, Any], compact: quantization.Compact
) -> dict[str, buffers.TensorSpec]:
    """Describes a term's tensors. An anchor is never coarser than its weight, so can equal it."""
    dtype = buffers.state_dtype(param, compact)
    return {
        "importance": buffers.TensorSpec(param, dtype, values.get("importance"), "importance"),
        "anchor": buffers.TensorSpec(
            param, param.dtype if compact else dtype, values.get("anchor")
        ),
    }


def zero_terms(params: list[Tensor], compact: quantization.Compact) -> DiagonalTerms:
    tensors = buffers.reuse_or_allocate([specs_for(param, {}, compact) for param in params])
    return dict(zip(params, map(DiagonalTerm, tensors), strict=True))


def converted(
    terms: DiagonalTerms, params: Iterable[Tensor], compact: quantization.Compact
) -> dict[Tensor, DiagonalTerm]:
    """New tensors for the terms of those `params` that have moved, grown or changed their dtype."""
    outdated = {}
    for param in filter(terms.__contains__, params):
        if not buffers.fits_in(terms[param].anchor.shape, param.shape):
            raise lost_error([terms[param]])
        specs = specs_for(param, terms[param], compact)
        if not all(spec.is_reusable() for spec in specs.values()):
            outdated[param] = specs
    tensors = buffers.reuse_or_allocate([*outdated.values()])
    return dict(zip(outdated, map(DiagonalTerm, tensors), strict=True))


def readable(
    terms: DiagonalTerms, compact: quantization.Compact
) -> list[tuple[Tensor, DiagonalTerm, DiagonalTerm]]:
    """Each parameter, its term, and the term's tensors in the parameter's shape and place."""
    copies = converted(terms, terms, compact)
    return [(param, term, copies.get(param, term)) for param, term in terms.items()]


def lost_error(terms: list[Any]) -> ValueError:
    name = terms[0].location.name
    others = f", or penalty.release(*penalty.lost) for all {len(terms)}" if len(terms) > 1 else ""
    return ValueError(
        f"the penalty protects {name!r}, which has shrunk, left the model, or "
        f"been replaced by other values. If that is meant, call penalty.release({name!r}){others}"
    )


def first_invalid_row(work: _C.Work, backend: str) -> tuple[int, bool] | None:
    """Finds a row whose weight is not finite, or whose importance is not finite and >= 0.

    Returns the first such row on any rank, and whether its weight is the invalid one.
    """
    if sum_all_rows(work.run("CountInvalid", [], 0.0, backend)).item() == 0:
        return None
    counts = sum_per_row(work.run("CountInvalid", [], 0.0, backend, per_row=True))
    return next((row, isnan(count)) for row, count in counts.items() if count != 0)


def read_saved(
    saved: Mapping[str, SavedTerm],
    names: Names,
    live: DiagonalTerms | None,
    compact: quantization.Compact,
    fits: Callable[..., bool],
) -> DiagonalTerms:
    """Checks saved terms, and copies those of their tensors that are not the `live` ones.

    With `live=None`, only the tensors that need converting are copied.
    """
    params = {names.find(name, "the saved penalty"): name for name in saved}
    if len(params) < len(saved):
        raise ValueError("the saved penalty has several terms for one tied parameter")
    for param, name in params.items():
        for key, value in saved[name].tensors.items():
            if problem := _problem_with(key, value, param, fits):
                raise ValueError(f"the saved {key} of {name!r} {problem}")
    specs = [specs_for(param, saved[name].tensors, compact) for param, name in params.items()]
    owned: list[Any] | None = None if live is None else [live.get(param, {}) for param in params]
    tensors = buffers.reuse_or_allocate(specs, owned)
    terms = dict(zip(params, map(DiagonalTerm, tensors), strict=True))
    for term, source in zip(terms.values(), saved.values(), strict=True):
        term.constant = source.constant
    _check_values([*terms.values()], saved)
    return in_model_order(terms, names)


def _problem_with(key: str, value: Any, param: Tensor, fits: Callable[..., bool]) -> str | None:
    quantized = key == "importance" and quantization.is_quantized(value)
    if not all(isinstance(t, Tensor) for t in (value.values() if quantized else [value])):
        return (
            "is missing. With torch.distributed.checkpoint, load the optimizer with an empty "
            "penalty, and with the same frozen parameters and compact= as when it was saved. Do "
            "not use flatten_optimizer_state_dict"
        )
    if (shape := quantization.shape_of(value)) is None:
        return "has scales that do not belong to its codes"
    if not fits(shape, param.shape):
        return f"has shape {tuple(shape)} but the parameter has {tuple(param.shape)}"
    if key == "importance" and not quantized and value.dtype not in _WIDE_RANGE:
        return f"was cast to {value.dtype}, which erases small values; load the original"
    return None


def _check_values(terms: list[DiagonalTerm], saved: Mapping[str, SavedTerm]) -> None:
    def check(names: list[str], weights: list[Tensor], importances: list[Any], key: str) -> None:
        work = Table("CountInvalid").collect_work([{"params": weights}], (), grads=importances)
        if invalid := first_invalid_row(work, "auto"):
            key = key if invalid[1] else "importance"
            found = "NaN or inf" if key == "anchor" else "NaN, inf or a negative number"
            raise ValueError(f"the saved {key} of {names[invalid[0]]!r} contains {found}")

    importances: list[Tensor | None] = []
    for term, (name, source) in zip(terms, saved.items(), strict=True):
        quantized = quantization.is_quantized(term["importance"])
        importances.append(None if quantized else sharding.local(term.importance))
        if quantized:  # quantizing hides an invalid value, so the source is checked
            values = DiagonalTerm(source.tensors).importance.real.float()
            check([name], [values], [sharding.local(values)], "importance")
    check([*saved], [term.anchor for term in terms], importances, "anchor")
