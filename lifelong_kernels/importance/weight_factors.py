"""The factors of low-rank terms, for weights that train in full.

The Fisher of a linear layer is taken as `diag(G) x C`, with `C` cut to its top eigenvectors. An
embedding is a linear layer on one-hot inputs. Its `C` is the diagonal of token frequencies, so
there `G` is the factor that is cut.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.autograd import Node, Shape, result_shape
from .._compat.dtensor import compute_device
from ..distributed.ranks import Ranks
from .passes import ForwardPass
from .per_sample.factors import Convolved
from .per_sample.layer_rules import Layer, UncoveredError
from .per_sample.weight_uses import Use, uses_of
from .sketch import Sketch, row_chunks
from .spectrum import COLUMN_IMPORTANCE, DIRECTIONS, ROW_IMPORTANCE, Spectrum

# From whether each row of a node's result has a gradient, to a flat mask of the real rows.
RealRows = Callable[[Node, Tensor], Tensor]
Hook = Callable[[Any], None]


class _Role(NamedTuple):
    """One way in which the model uses a weight. A tied head has two."""

    layer: Layer
    stacked: bool  # whether dimension 0 holds experts

    @property
    def layout(self) -> tuple[bool, bool]:
        """What all roles of a weight must agree on: whether it is stacked, and is transposed."""
        return self.stacked, self.layer is Layer.TRANSPOSED

    def rows_and_width(self, param: Tensor) -> tuple[int, int]:
        first, rest = param.shape[self.stacked], param.shape[self.stacked + 1 :].numel()
        return (rest, first) if self.layer is Layer.TRANSPOSED else (first, rest)


def _role(param: Tensor, use: Use) -> _Role | None:
    """None if no low-rank term describes this use."""
    if (layer := use.rule.layer) is None:
        return None
    match use.views:
        case ():
            return _Role(layer, use.rule.expert_ends is not None)
        case (("select", 0, _),) if param.dim() == 3 and layer is not Layer.CONVOLUTION:
            return _Role(layer, True)
        case (("narrow", 0, _, _),) if param.dim() == 2 and layer is Layer.LINEAR:
            return _Role(layer, False)  # as in attention whose three projections share a weight
    return None


class _RoleSums:
    """What is summed for one role of a weight: for each expert, a sketch and a diagonal."""

    def __init__(self, param: Tensor, role: _Role, rank: int) -> None:
        rows, width = role.rows_and_width(param)
        dtype, device = torch.promote_types(param.dtype, torch.float32), compute_device(param)
        experts = len(param) if role.stacked else 1
        self._role, self.sketches = (
            role,
            [Sketch(width, rank, dtype, device) for _ in range(experts)],
        )
        self.diagonals = torch.zeros(experts, rows, dtype=torch.float64, device=device)

    def finish(self, ranks: Ranks, divisor: float, damping: float) -> tuple[Tensor, Tensor] | None:
        """The directions and the importance, for each expert. None if they are not finite."""
        ranks.reduce(self.diagonals)
        if self._role.layer is Layer.EMBEDDING:
            found = [sketch.finish(ranks, divisor) for sketch in self.sketches]
            importance = self.diagonals / self.diagonals.sum(1, keepdim=True).clamp(min=1)
        else:
            found = [sketch.finish(ranks) for sketch in self.sketches]
            importance = self.diagonals / divisor
        spectra = [spectrum for spectrum in found if spectrum is not None]
        if len(spectra) < len(found) or not importance.isfinite().all():
            return None
        directions = torch.stack([spectrum.top for spectrum in spectra])
        means = importance.mean(1, keepdim=True)
        if self._role.stacked and (used := means[:, 0] > 0).any() and not used.all():
            # An expert that got no rows takes the damping and the directions of the others.
            weights = (used / used.sum()).tolist()
            directions[~used], means[~used] = Spectrum.sum(spectra, weights).top, means[used].mean()
        return directions, importance.add_(means, alpha=damping).to(directions)


class WeightFactors:
    """Finds out in the first epoch which of `params` are weights of layers, and sums their factors.

    A parameter qualifies if a low-rank term describes each of its uses, on every batch and rank.
    """

    def __init__(self, params: Iterable[Tensor], rank: int, min_width: int) -> None:
        self.params = [param for param in params if param.dim() > 1 and param.numel()]
        self._rank, self._min_width, self._unsuited = rank, min_width, set[Tensor]()
        self._sums: dict[Tensor, dict[_Role, _RoleSums]] = defaultdict(dict)
        self._settled = False

    def uses_in(self, run: ForwardPass) -> Iterator[tuple[Tensor, _Role, Use]]:
        """The uses of the parameters that qualify so far."""
        for param in (param for param in self.params if param not in self._unsuited):
            try:
                uses = uses_of(run.graph.consumers, run.leaf_nodes(param))
                roles = [_role(param, use) for use in uses]
            except UncoveredError:
                uses, roles = [], [None]
            widths = (role.rows_and_width(param)[1] if role else 0 for role in roles)
            if any(width < self._min_width for width in widths) and not self._settled:
                self._unsuited.add(param)
                continue
            yield from ((param, role, use) for role, use in zip(roles, uses, strict=False) if role)

    def hooks(self, run: ForwardPass, real_rows: RealRows) -> Iterator[tuple[Node, Hook]]:
        """The hooks that add this pass to the sums."""
        for param, role, use in self.uses_in(run):
            if role not in self._sums[param] and not self._settled:
                self._sums[param][role] = _RoleSums(param, role, self._rank)
            if sums := self._sums[param].get(role):
                yield use.node, partial(_on_gradient, sums, role, use, run, real_rows)

    def end_first_epoch(self, ranks: Ranks, unsuited: set[Tensor]) -> None:
        """Cuts `params` down to those that qualify. All ranks must call it."""
        self._unsuited |= unsuited
        seen: list[Any] = [(n, r) for n, p in enumerate(self.params) for r in self._sums[p]]
        seen += [(n, None) for n, param in enumerate(self.params) if param in self._unsuited]
        roles = defaultdict(set)
        for number, role in ranks.gather(seen):
            roles[number].add(role)
        found, self._sums, self._settled = self._sums, {}, True
        for number, param in enumerate(self.params):
            if None not in roles[number] and len({role.layout for role in roles[number]}) == 1:
                self._sums[param] = {
                    role: found[param].get(role) or _RoleSums(param, role, self._rank)
                    for role in sorted(roles[number])
                }
        self.params = [*self._sums]
        for sums in (sums for by_role in self._sums.values() for sums in by_role.values()):
            sums.diagonals.zero_()
            for sketch in sums.sketches:
                sketch.refine_basis(ranks)

    def finish(
        self, param: Tensor, ranks: Ranks, divisor: float, damping: float
    ) -> dict[str, Tensor] | None:
        """The parameter's entry in `kronecker`'s result, or None if that is not finite."""
        by_role = self._sums.pop(param)
        found = [sums.finish(ranks, divisor, damping) for sums in by_role.values()]
        if len(parts := [part for part in found if part is not None]) < len(found):
            return None
        stacked, transposed = next(iter(by_role)).layout
        keys = DIRECTIONS, COLUMN_IMPORTANCE if transposed else ROW_IMPORTANCE
        tensors = map(torch.stack, zip(*parts, strict=True))
        return {key: t if stacked else t[:, 0] for key, t in zip(keys, tensors, strict=True)}


@torch.no_grad()
def _on_gradient(
    sums: _RoleSums, role: _Role, use: Use, run: ForwardPass, real_rows: RealRows, grads: Any
) -> None:
    """A backward hook on the result of `use`. Inputs count in a pass's first backward pass only."""
    if (grad := grads[0]) is None:
        return
    factor: Any = use.rule.factor(grad, lambda rows: rows)
    real = None
    if not run.index:
        has_gradient = grad.any(1 if role.layer is Layer.CONVOLUTION else -1)
        real = has_gradient.flatten() if role.stacked else real_rows(use.node, has_gradient)
    if role.layer is Layer.CONVOLUTION:
        weight_shape = result_shape(*use.node.next_functions[1])
        return _add_convolution(sums, factor, weight_shape, real, run.scale)
    for expert, outputs, rows in _experts_of(use):
        sketch, diagonal = sums.sketches[expert], sums.diagonals[expert, outputs]
        if role.layer is Layer.EMBEDDING:
            sketch.add(factor.values, run.scale)
            if real is not None:
                diagonal.index_add_(0, factor.indices.to(diagonal.device), real.to(diagonal))
            continue
        gradients, inputs = factor if role.layer is Layer.LINEAR else reversed(factor)
        _add_squares(diagonal, gradients[rows], run.scale)
        if real is not None:
            sketch.add(inputs[rows], keep=real[rows])


def _experts_of(use: Use) -> list[tuple[int, slice, slice]]:
    """Each expert that a use serves, with its range of the weight's outputs and of the result's
    rows. A plain layer is expert 0."""
    everything = slice(None)
    if use.rule.expert_ends:
        ranges = enumerate(pairwise([0, *use.rule.expert_ends()]))
        return [(expert, everything, slice(*ends)) for expert, ends in ranges]
    match use.views:
        case (("select", _, expert),):
            return [(expert, everything, everything)]
        case (("narrow", _, start, length),):
            return [(0, slice(start, start + length), everything)]
    return [(0, everything, everything)]


def _add_convolution(
    sums: _RoleSums, call: Convolved, weight_shape: Shape, real: Tensor | None, scale: float
) -> None:
    _add_squares(sums.diagonals[0], call.grad.movedim(1, -1).flatten(0, -2), scale)
    if real is not None:
        for patches, samples in _patches(call, weight_shape):
            sums.sketches[0].add(patches, keep=real.view(len(call.grad), -1)[samples].flatten())


def _add_squares(total: Tensor, rows: Tensor, scale: float) -> None:
    for chunk in row_chunks(rows):
        wide = chunk.to(torch.promote_types(chunk.dtype, torch.float32))
        total.add_(wide.square().sum(0).to(total.device), alpha=scale)


def _patches(call: Convolved, weight_shape: Shape) -> Iterator[tuple[Tensor, slice]]:
    """A row for each position, with the inputs that the filter sees there, by groups of samples."""
    kernel, dims = weight_shape[2:], call.inputs.dim() - 2
    view = torch.nn.functional.pad(call.inputs, [p for p in call.padding[::-1] for _ in range(2)])
    settings = zip(kernel, call.stride, call.dilation, strict=True)
    for dim, (size, stride, dilation) in enumerate(settings, 2):
        view = view.unfold(dim, (size - 1) * dilation + 1, stride)[..., ::dilation]
    first = 0
    for chunk in row_chunks(view.movedim(1, dims + 1)):
        yield chunk.flatten(dims + 1).flatten(0, dims), slice(first, first := first + len(chunk))
