"""Low-rank terms, for weights that train in full. They keep no number for each weight.

Every rank holds each whole term, and cuts out the share that its shard of the weight needs.
`low_rank_tasks` makes the terms, and `optim/projections.py` has their arithmetic.
"""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native.buffers import fits_in
from ..checkpoint.schema import LOW_RANK_KEYS, SavedLowRank
from ..distributed import sharding
from ..optim.projections import Factors
from .diagonal import lost_error
from .names import Location
from .weight_digest import weight_digest

_MAX_IMPORTANCE = 2.0**120  # so that the sum over parts stays finite in float32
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
        tensors = {key: getattr(self, key) for key in LOW_RANK_KEYS}
        return SavedLowRank(tensors, tuple(self.shape), *self.layout, self.roles, self.digest)

    def follow(self, param: Tensor) -> Factors:
        """Adapts the term to a parameter that has moved or grown, and returns this rank's share.

        After such a change, all ranks must call it.
        """
        if self._factors is None or self._factors[0] != _layout_key(param):
            self._adapt(param)
            if self.is_anchored_at(param):  # another device or sharding rounds differently
                self._anchor_at(param, [True] * len(self.roles))
        assert self._factors is not None
        return self._factors[1]

    def is_anchored_at(self, param: Tensor) -> bool:
        """Whether the weights are still those of `consolidate`. All ranks must call it."""
        return self.digest is not None and self.digest == weight_digest(param, self.shape)

    def trace(self) -> float:
        """The sum of the importance over all weights."""
        return sum(total_importance(part.directions, part.importance) for part in self.parts())

    def duplicate(self) -> "LowRankTerm":
        return LowRankTerm(self.export(), self.location)  # no method writes to the tensors

    def parts(self) -> Iterator[Part]:
        count = len(self.roles)
        directions, anchors = self.directions.chunk(count, 1), self.anchor.chunk(count, 2)
        return map(Part, directions, self.importance.unbind(2), anchors, self.roles)

    @classmethod
    def from_parts(
        cls, parts: list[Part], layout: Layout, param: Tensor, location: Location
    ) -> "LowRankTerm":
        """Anchors the parts that have no anchor at the current weights."""
        rank, like = max(part.directions.shape[1] for part in parts), compute_like(param)
        shape = *parts[0].importance.shape, rank
        directions = [_padded(p.directions.to(like), 1, rank) for p in parts]
        anchors = [
            like.new_zeros(shape) if p.anchor is None else _padded(p.anchor.to(like), 2, rank)
            for p in parts
        ]
        importance = torch.stack([part.importance.to(like) for part in parts], 2)
        importance.clamp_(max=_MAX_IMPORTANCE)
        tensors = torch.cat(directions, 1), importance, torch.cat(anchors, 2)
        is_new, roles = [part.anchor is None for part in parts], tuple(part.role for part in parts)
        digest = weight_digest(param, param.shape) if all(is_new) else None
        by_key = dict(zip(LOW_RANK_KEYS, tensors, strict=True))
        self = cls(SavedLowRank(by_key, tuple(param.shape), *layout, roles, digest), location)
        self._adapt(param)
        self._anchor_at(param, is_new)
        if not self.anchor.isfinite().all():
            raise ValueError(f"the parameter {location.name!r} contains NaN or inf")
        return self

    @torch.inference_mode(False)
    @torch.no_grad()
    def _adapt(self, param: Tensor) -> None:
        """Moves the term to the parameter, pads it if that has grown, and cuts out the shard's."""
        if not fits_in(self.shape, param.shape):
            raise lost_error([self])
        like, (experts, rows, width) = compute_like(param), self.layout.dims(param.shape)
        whole, local = [], []
        by_axis: Any = (experts, (), width), (experts, rows, ()), (experts, rows, ())
        for tensor, axes in zip(self.export().tensors.values(), by_axis, strict=True):
            tensor = tensor.to(like.device)  # a model may be cast just for an evaluation
            for axis, dims in enumerate(axes):
                tensor = _grown(tensor, axis, dims, self.shape, param.shape)
            whole.append(tensor)
            for axis, dims in enumerate(axes):
                if (indices := sharding.local_indices(param, dims)) is not None:
                    tensor = tensor.index_select(axis, indices)
            local.append(tensor.to(like))
        if self.shape != param.shape:
            self.digest = weight_digest(param, param.shape) if self.is_anchored_at(param) else None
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
        by_part = (anchor.chunk(len(chosen), 2) for anchor in (local, factors.anchor))
        for is_chosen, new, old in zip(chosen, *by_part, strict=True):
            if not is_chosen:
                new.copy_(old)
        self._factors, self.anchor = (key, factors._replace(anchor=local)), local
        experts, rows, _ = self.layout.dims(param.shape)
        for axis, dims in enumerate((experts, rows)):
            self.anchor = sharding.gather_along(self.anchor, axis, param, dims)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_factors": None}


LowRankTerms = dict[Tensor, LowRankTerm]


@torch.no_grad()
def value(param: Tensor, term: LowRankTerm) -> Tensor:
    """The term's value at a strength of 1. All ranks must call it."""
    factors = term.follow(param)
    gaps = factors.gaps(sharding.local(param)).double()
    return _row_group(param, term).reduce((factors.weighted(gaps, 1.0) * gaps).sum())


@torch.no_grad()
def totals(param: Tensor, term: LowRankTerm) -> tuple[str, int, float, float, float]:
    """As `kronecker_math.totals`, but counts and measures only along the protected directions."""
    factors = term.follow(param)
    lengths = factors.coordinates.square().sum(1, keepdim=True)
    along = factors.gaps(sharding.local(param)).double() @ factors.coordinates
    protected = factors.importance.any(2, keepdim=True) & (lengths > 0)
    sums = torch.stack([protected.sum(), (along / lengths).where(protected, 0).square().sum()])
    count, squares = _row_group(param, term).reduce(sums).tolist()
    return term.location.name, param.numel(), term.trace(), count, squares


def total_importance(directions: Tensor, importance: Tensor) -> float:
    """The trace of a part's quadratic form."""
    return float(directions.double().square().sum((1, 2)) @ importance.double().sum(1))


def _row_group(param: Tensor, term: LowRankTerm) -> sharding.ShardGroup:
    experts, rows, _ = term.layout.dims(param.shape)
    return sharding.ShardGroup.of(param, [*experts, *rows])


def _layout_key(param: Any) -> tuple[Any, ...]:
    shard, spread = sharding.local(param), sharding.is_sharded(param)
    return param.shape, shard.device, shard.dtype, spread and (param.device_mesh, param.placements)


def compute_like(param: Tensor) -> Tensor:
    return sharding.local(param).new_empty(0, dtype=torch.promote_types(param.dtype, torch.float32))


def _padded(tensor: Tensor, axis: int, size: int) -> Tensor:
    later_axes = [0, 0] * (tensor.dim() - 1 - axis)
    return torch.nn.functional.pad(tensor, [*later_axes, 0, size - tensor.shape[axis]])


def _grown(tensor: Tensor, axis: int, dims: Any, old: torch.Size, new: torch.Size) -> Tensor:
    """Zero-pads an axis that stands for these dimensions of a parameter that may have grown."""
    if all(old[dim] == new[dim] for dim in dims):
        return tensor
    tensor = tensor.unflatten(axis, [old[dim] for dim in dims])
    for offset, dim in enumerate(dims):
        tensor = _padded(tensor, axis + offset, new[dim])
    return tensor.flatten(axis, axis + len(dims) - 1)


def gram(directions: Tensor) -> Tensor:
    """On the host, which decomposes a small matrix faster than a GPU does."""
    wide = directions.double()
    return (wide @ wide.mT).cpu()


def _coordinates(directions: Tensor) -> Tensor:
    """`L` with `directions = L @ U`, where the rows of `U` are orthonormal or zero."""
    values, vectors = torch.linalg.eigh(gram(directions))
    return vectors * values.where(values > _NEGLIGIBLE * values[:, -1:], 0).sqrt()[:, None]
