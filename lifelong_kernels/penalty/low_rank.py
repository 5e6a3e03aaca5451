"""Low-rank terms, for weights that train in full. They keep no number for each weight.

This module stores, consolidates and loads them. `optim/projections.py` has their arithmetic. Every
rank holds each whole term, and cuts out the share that its shard of the weight needs.
"""

from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native.buffers import fits_in
from ..checkpoint.schema import LOW_RANK_KEYS, SavedLowRank
from ..distributed import sharding
from ..importance.spectrum import COLUMN_IMPORTANCE, DIRECTIONS, ROW_IMPORTANCE, Spectrum
from ..optim.projections import Factors
from .diagonal import lost_error
from .names import Location, Names
from .weight_digest import weight_digest

_NEGLIGIBLE = 1e-10  # of the largest eigenvalue: the directions' rounding error is below it


class Layout(NamedTuple):
    """How a parameter's dimensions divide into experts, rows and the width of a row."""

    stacked: bool
    transposed: bool

    def dims(self, shape: torch.Size) -> tuple[range, range, range]:
        experts, first = range(self.stacked), range(self.stacked, self.stacked + 1)
        rest = range(first.stop, len(shape))
        return (experts, rest, first) if self.transposed else (experts, first, rest)

    def sizes(self, shape: torch.Size) -> tuple[int, ...]:
        return tuple(prod(shape[dim] for dim in dims) for dims in self.dims(shape))


class Part(NamedTuple):
    """One task's share of a term, for one use of the weight."""

    directions: Tensor  # [experts, rank, width]
    importance: Tensor  # [experts, rows]
    anchor: Tensor | None  # [experts, rows, rank], or None for the current weights
    role: int  # its place among its task's parts. `online=True` merges parts of equal role.


class LowRankTerm:
    """`sum_i importance_i * |directions @ W_i - anchor_i|**2`, over the rows `W_i` of a weight.

    Attributes:
        directions, importance, anchor: As in `Factors`, for the whole weight.
        shape: The parameter's.
        digest: Of the weights at which all parts are anchored, or None if their anchors differ.
    """

    def __init__(self, saved: SavedLowRank, location: Location) -> None:
        self.directions, self.importance, self.anchor = (saved.tensors[k] for k in LOW_RANK_KEYS)
        self.layout, self.shape = Layout(saved.stacked, saved.transposed), torch.Size(saved.shape)
        self.roles, self.digest, self.location = tuple(saved.roles), saved.digest, location
        self._factors: tuple[Any, Factors] | None = None  # with the weight's layout at that time

    def export(self) -> SavedLowRank:
        tensors = dict(
            zip(LOW_RANK_KEYS, (self.directions, self.importance, self.anchor), strict=True)
        )
        return SavedLowRank(tensors, tuple(self.shape), *self.layout, self.roles, self.digest)

    def factors(self, param: Tensor) -> Factors:
        """The term, for this rank's shard. All ranks must call it after the model has changed."""
        if self._factors is None or self._factors[0] != _layout_key(param):
            self._follow(param)
            if self.is_anchored_at(param):  # another device or sharding rounds differently
                self._anchor_at(param, [True] * len(self.roles))
        assert self._factors is not None
        return self._factors[1]

    def is_anchored_at(self, param: Tensor) -> bool:
        """Whether the weights are still those of `consolidate`. All ranks must call it."""
        return self.digest is not None and self.digest == weight_digest(param, self.shape)

    def duplicate(self) -> "LowRankTerm":
        return LowRankTerm(self.export(), self.location)  # no method writes to the tensors

    def parts(self) -> Iterator[Part]:
        directions, anchors = (
            self.directions.chunk(len(self.roles), 1),
            self.anchor.chunk(len(self.roles), 2),
        )
        return map(Part, directions, self.importance.unbind(2), anchors, self.roles)

    @classmethod
    def from_parts(
        cls, parts: list[Part], layout: Layout, param: Tensor, location: Location
    ) -> "LowRankTerm":
        """Anchors the parts that have no anchor at the current weights."""
        rank, like = max(part.directions.shape[1] for part in parts), _compute_like(param)
        shape = *parts[0].importance.shape, rank
        directions = [_padded(p.directions.to(like), 1, rank) for p in parts]
        anchors = [
            like.new_zeros(shape) if p.anchor is None else _padded(p.anchor.to(like), 2, rank)
            for p in parts
        ]
        importance = torch.stack([part.importance.to(like) for part in parts], 2)
        tensors = torch.cat(directions, 1), importance, torch.cat(anchors, 2)
        is_new, roles = [part.anchor is None for part in parts], tuple(part.role for part in parts)
        digest = weight_digest(param, param.shape) if all(is_new) else None
        by_key = dict(zip(LOW_RANK_KEYS, tensors, strict=True))
        self = cls(SavedLowRank(by_key, tuple(param.shape), *layout, roles, digest), location)
        self._follow(param)
        self._anchor_at(param, is_new)
        if not self.anchor.isfinite().all():
            raise ValueError(f"the parameter {location.name!r} contains NaN or inf")
        return self

    @torch.inference_mode(False)
    @torch.no_grad()
    def _follow(self, param: Tensor) -> None:
        """Moves the term to the parameter, pads it if that has grown, and cuts out the shard's."""
        if not fits_in(self.shape, param.shape):
            raise lost_error([self])
        like, (experts, rows, width) = _compute_like(param), self.layout.dims(param.shape)
        whole, local = [], []
        by_axis = (experts, None, width), (experts, rows, None), (experts, rows, None)
        for tensor, axes in zip(self.export().tensors.values(), by_axis, strict=True):
            tensor = tensor.to(like)
            for axis, dims in enumerate(axes):
                tensor = _grown(tensor, axis, dims or (), self.shape, param.shape)
            whole.append(tensor)
            for axis, dims in enumerate(axes):
                if (indices := sharding.local_indices(param, dims or ())) is not None:
                    tensor = tensor.index_select(axis, indices)
            local.append(tensor)
        if self.shape != param.shape and not self.is_anchored_at(param):
            self.digest = None
        elif self.shape != param.shape:
            self.digest = weight_digest(param, param.shape)
        (self.directions, self.importance, self.anchor), self.shape = whole, param.shape

        coordinates = _coordinates(self.directions).to(like.device)
        if (indices := sharding.local_indices(param, experts)) is not None:
            coordinates = coordinates.index_select(0, indices)
        largest, group = float(self.importance.sum(2).max()), sharding.ShardGroup.of(param, width)
        directions, importance, anchor = local
        factors = Factors(directions, importance, anchor, coordinates, largest, *self.layout, group)
        self._factors = _layout_key(param), factors

    @torch.inference_mode(False)
    @torch.no_grad()
    def _anchor_at(self, param: Tensor, chosen: list[bool]) -> None:
        """Anchors the chosen parts at the current weights, with the arithmetic of a step."""
        assert self._factors is not None
        key, factors = self._factors
        local = factors.project(sharding.local(param))
        for new, old, takes in zip(
            local.chunk(len(chosen), 2), factors.anchor.chunk(len(chosen), 2), chosen, strict=True
        ):
            if not takes:
                new.copy_(old)
        self._factors, self.anchor = (key, factors._replace(anchor=local)), local
        experts, rows, _ = self.layout.dims(param.shape)
        for axis, dims in enumerate((experts, rows)):
            self.anchor = sharding.gather_along(self.anchor, axis, param, dims)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_factors": None}


LowRankTerms = dict[Tensor, LowRankTerm]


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
            term.factors(param)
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


@torch.no_grad()
def value(param: Tensor, term: LowRankTerm) -> Tensor:
    """The term's value at a strength of 1. All ranks must call it."""
    factors = term.factors(param)
    gaps = factors.gaps(sharding.local(param)).double()
    return _row_group(param, term).reduce((factors.weighted(gaps, 1.0) * gaps).sum())


@torch.no_grad()
def totals(param: Tensor, term: LowRankTerm) -> tuple[str, int, float, float, float]:
    """As `kronecker_math.totals`, but counts and measures only along the protected directions."""
    factors = term.factors(param)
    lengths = factors.coordinates.square().sum(1, keepdim=True)
    along = factors.gaps(sharding.local(param)).double() @ factors.coordinates
    protected = factors.importance.any(2, keepdim=True) & (lengths > 0)
    sums = torch.stack([protected.sum(), (along / lengths).where(protected, 0).square().sum()])
    count, squares = _row_group(param, term).reduce(sums).tolist()
    importance = sum(total_importance(*part[:2]) for part in term.parts())
    return term.location.name, param.numel(), importance, count, squares


def total_importance(directions: Tensor, importance: Tensor) -> float:
    """The trace of a part's quadratic form."""
    return float(directions.double().square().sum((1, 2)) @ importance.double().sum(1))


def _row_group(param: Tensor, term: LowRankTerm) -> sharding.ShardGroup:
    experts, rows, _ = term.layout.dims(param.shape)
    return sharding.ShardGroup.of(param, [*experts, *rows])


def _layout_key(param: Any) -> tuple[Any, ...]:
    shard, spread = sharding.local(param), sharding.is_sharded(param)
    return param.shape, shard.device, shard.dtype, spread and (param.device_mesh, param.placements)


def _compute_like(param: Tensor) -> Tensor:
    return sharding.local(param).new_empty(0, dtype=torch.promote_types(param.dtype, torch.float32))


def _padded(tensor: Tensor, axis: int, size: int) -> Tensor:
    return torch.nn.functional.pad(
        tensor, [0, 0] * (tensor.dim() - 1 - axis) + [0, size - tensor.shape[axis]]
    )


def _grown(tensor: Tensor, axis: int, dims: Any, old: torch.Size, new: torch.Size) -> Tensor:
    """Zero-pads an axis that stands for these dimensions of a parameter that may have grown."""
    if all(old[dim] == new[dim] for dim in dims):
        return tensor
    tensor = tensor.unflatten(axis, [old[dim] for dim in dims])
    for offset, dim in enumerate(dims):
        tensor = _padded(tensor, axis + offset, new[dim])
    return tensor.flatten(axis, axis + len(dims) - 1)


def _gram(directions: Tensor) -> Tensor:
    """On the host, which decomposes a small matrix faster than a GPU does."""
    wide = directions.double()
    return (wide @ wide.mT).cpu()


def _coordinates(directions: Tensor) -> Tensor:
    """`L` with `directions = L @ U`, where the rows of `U` are orthonormal or zero."""
    values, vectors = torch.linalg.eigh(_gram(directions))
    return vectors * values.where(values > _NEGLIGIBLE * values[:, -1:], 0).sqrt()[:, None]


def _normalized(directions: Tensor, importance: Tensor, role: int) -> Part:
    """Moves the directions' scale into the importance, which is then a bound on the curvature."""
    top = torch.linalg.eigvalsh(_gram(directions))[:, -1:].to(directions.device)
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
    tensor = tensor.as_subclass(Tensor).detach().to(_compute_like(param), copy=True).contiguous()
    if not tensor.isfinite().all() or (key.endswith("importance") and (tensor < 0).any()):
        raise ValueError(f"{label} has NaN, inf or a negative importance in {key}")
    return tensor
