"""Makes low-rank terms from a task's curvature or from saved state, and checks both."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.schema import LOW_RANK_KEYS, SavedLowRank
from ..importance.spectrum import COLUMN_IMPORTANCE, DIRECTIONS, ROW_IMPORTANCE, Spectrum
from .low_rank import Layout, LowRankTerm, LowRankTerms, Part, compute_like, gram, total_importance
from .names import Names


def consolidated(
    names: Names,
    old: LowRankTerms,
    new: Mapping[Tensor, tuple[str, Any]],
    decay: float,
    online: bool,
) -> tuple[LowRankTerms, dict[Tensor, float]]:
    """The terms after a task, given each weight's name and entry in `new`. `old` is unchanged.

    Also returns the mean importance that the task gives each of those weights.
    """
    terms, means = dict(old), {}
    for param in {**old, **new} if decay != 1 or online else new:
        parts, location = list[Part](), names.locations[param]
        if term := old.get(param):
            term.follow(param)
            layout, moves = term.layout, online or term.is_anchored_at(param)
            for part in term.parts() if decay or param not in new else ():
                anchor = None if moves else part.anchor
                parts.append(part._replace(importance=part.importance * decay, anchor=anchor))
        if param in new:
            name, entry = new[param]
            new_layout, added = _read_entry(entry, param, f"importance[{name!r}]")
            if parts and new_layout != layout:
                raise ValueError(
                    f"importance[{name!r}] and an earlier task disagree on which dimension of the "
                    "weight holds the inputs; give the weight a diagonal importance for this task"
                )
            layout, parts = new_layout, parts + added
            means[param] = sum(total_importance(*part[:2]) for part in added) / param.numel()
        if online:
            roles = sorted({part.role for part in parts})
            parts = [_merged([part for part in parts if part.role == role]) for role in roles]
        terms[param] = LowRankTerm.from_parts(parts, layout, param, location)
    return terms, means


def read_saved(
    saved: Mapping[str, SavedLowRank], names: Names, fits: Callable[..., bool]
) -> LowRankTerms:
    """Checks and copies saved terms."""
    terms: LowRankTerms = {}
    for name, term in saved.items():
        param, label = names.find(name, "the saved penalty"), f"the saved low-rank term of {name!r}"
        if param in terms:
            raise ValueError("the saved penalty has several terms for one tied parameter")
        if not fits(shape := torch.Size(term.shape), param.shape):
            raise ValueError(
                f"{label} has shape {tuple(shape)} but the parameter has {tuple(param.shape)}"
            )
        tensors = {key: _checked_copy(term.tensors, key, param, label) for key in LOW_RANK_KEYS}
        experts, rows, width = Layout(term.stacked, term.transposed).sizes(shape)
        parts, rank = len(term.roles), tensors["anchor"].shape[-1]
        wanted = [(experts, rank, width), (experts, rows, parts), (experts, rows, rank)]
        if [tensor.shape for tensor in tensors.values()] != wanted or not parts or rank % parts:
            raise ValueError(f"{label} is incomplete: its tensors do not fit together")
        terms[param] = LowRankTerm(term._replace(tensors=tensors), names.locations[param])
    return terms


def _normalized(directions: Tensor, importance: Tensor, role: int) -> Part:
    """Moves the directions' scale into the importance, which is then a bound on the curvature."""
    top = torch.linalg.eigvalsh(gram(directions))[:, -1:].to(directions.device)
    unit = directions * top.where(top > 0, 1).rsqrt()[..., None]
    return Part(unit.to(directions.dtype), (importance * top).to(importance.dtype), None, role)


def _merged(parts: list[Part]) -> Part:
    """One part for several. Weighting each part's directions by its importance keeps the trace."""
    if len(parts) == 1:
        return parts[0]
    importance, directions = torch.stack([part.importance for part in parts]), []
    shares = importance.double().sum(2).clamp(min=1e-300)
    for expert, weights in enumerate((shares / shares.sum(0)).T.tolist()):
        tops = (part.directions[expert] for part in parts)
        spectra = [Spectrum(top, torch.zeros_like(top[0])) for top in tops]
        directions.append(Spectrum.sum(spectra, weights).top)
    return _normalized(torch.stack(directions), importance.sum(0), parts[0].role)


def _read_entry(entry: Mapping[str, Any], param: Tensor, label: str) -> tuple[Layout, list[Part]]:
    """Checks and copies one of `lk.kronecker`'s entries."""
    key = COLUMN_IMPORTANCE if COLUMN_IMPORTANCE in entry else ROW_IMPORTANCE
    directions, importance = (_checked_copy(entry, k, param, label) for k in (DIRECTIONS, key))
    layout, given = (
        Layout(importance.dim() == 3, key == COLUMN_IMPORTANCE),
        (directions.shape, importance.shape),
    )
    if not layout.stacked and importance.dim() == 2:
        directions, importance = directions[:, None], importance[:, None]
    fits = param.dim() > 1 + layout.stacked and directions.dim() == 4 and not param.is_complex()
    if fits and directions.numel():
        (parts, _, rank, _), (experts, rows, width) = directions.shape, layout.sizes(param.shape)
        if (directions.shape, importance.shape) == (
            (parts, experts, rank, width),
            (parts, experts, rows),
        ):
            found = [*map(_normalized, directions, importance, range(parts))]
            if not all(part.importance.isfinite().all() for part in found):
                raise ValueError(f"{label} is too large for {importance.dtype}")
            return layout, found
    raise ValueError(
        f"{label} has {DIRECTIONS} of shape {tuple(given[0])} and {key} of shape "
        f"{tuple(given[1])}, which do not fit a parameter of shape {tuple(param.shape)}"
    )


@torch.inference_mode(False)
def _checked_copy(tensors: Mapping[str, Any], key: str, param: Tensor, label: str) -> Tensor:
    if not isinstance(tensor := tensors.get(key), Tensor) or not tensor.dim():
        raise ValueError(f"{label} is incomplete: it has no tensor {key!r}")
    if tensor.dtype not in (torch.float32, torch.float64, torch.bfloat16):
        raise ValueError(f"{label} was cast to {tensor.dtype}, which erases small values")
    tensor = tensor.as_subclass(Tensor).detach().to(compute_like(param), copy=True).contiguous()
    if not tensor.isfinite().all() or (key.endswith("importance") and (tensor < 0).any()):
        raise ValueError(f"{label} has NaN, inf or a negative importance in {key}")
    return tensor
