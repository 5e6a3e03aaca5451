"""The value and the gradient of Kronecker terms, batched over layers of equal shape.

The adapters add `up.T @ down` to a weight, so its change is `D = left.T @ right` for two thin
matrices. The value is then `sum((left G left.T) * (right C right.T))`, and D is never formed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import peft
from .._native.table import StateEntry
from ..distributed import sharding
from ..execution.precision import exact_matmul
from ..optim.protocols import PenaltyLike
from .diagonal import DiagonalTerm
from .kronecker import KroneckerTerm, KroneckerTerms, Part
from .term_set import TermSet

# The elements in one stack: few enough for a CPU's cache, or enough to keep a GPU busy.
_CPU_STACK, _GPU_STACK = 1 << 20, 1 << 24


class _Stack(NamedTuple):
    """Layers of equal shape. Dimension 0 of each tensor runs over the layers."""

    terms: list[KroneckerTerm]
    adapters: list[tuple[peft.Adapter, ...]]  # for each active adapter, its piece in each layer
    up: Tensor  # [layers, rank, outputs], scaled
    down: Tensor  # [layers, rank, inputs]

    def parts(self) -> Iterator[tuple[Part, Tensor, Tensor]]:
        """Each task's part, with its `left` and `right`. A floor is one more part."""
        for task, parts in enumerate(zip(*(term.parts for term in self.terms), strict=True)):
            by_key = zip(*(part.tensors for part in parts), strict=True)
            part = Part.from_tensors([_stacked([*tensors]).to(self.up) for tensors in by_key])
            sides = self._left_and_right(part)
            yield part, *sides
            if any(each.floor for each in parts):  # G = floor * I, and C = I
                floors = _stacked([term.floors[task] for term in self.terms])
                outputs = part.outputs.flat(floors.to(self.up))
                yield part._replace(inputs=part.inputs.flat(1.0), outputs=outputs), *sides

    def _left_and_right(self, part: Part) -> tuple[Tensor, Tensor]:
        if not part.up.shape[1]:
            return self.up, self.down
        # D = (up - up0).T @ down + up0.T @ (down - down0), which avoids cancellation.
        rank = max(self.up.shape[1], part.up.shape[1])
        up, down, up0, down0 = (
            nn.functional.pad(rows, (0, 0, 0, rank - rows.shape[1]))
            for rows in (self.up, self.down, part.up, part.down)
        )
        return torch.cat([up - up0, up0], 1), torch.cat([down, down - down0], 1)

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        with torch.autocast(self.up.device.type, enabled=False), exact_matmul:
            yield


def _stacked(tensors: list[Tensor]) -> Tensor:
    return sharding.full_tensor(torch.stack(tensors) if len(tensors) > 1 else tensors[0][None])


def _stacks(model: nn.Module, terms: KroneckerTerms) -> Iterator[_Stack]:
    if not terms:
        return
    sharding.reshard(model)
    rewriting = peft.base_rewriting_adapters(model)
    by_shape: dict[tuple[object, ...], list[tuple[Any, KroneckerTerm, list[peft.Adapter]]]] = {}
    layer: Any
    for layer, term in terms.items():
        active = peft.active_adapters(layer, term.location.name)
        if rewriting and (new := rewriting.intersection(layer.lora_A) - term.rewriting):
            raise ValueError(
                f"making the adapter {new.pop()!r} rewrote the base weight of "
                f"{term.location.name!r}; release that layer's term, and consolidate it again"
            )
        shapes = (
            *((a.up.shape, a.up.dtype, a.up.device, type(a.up), a.scale) for a in active),
            *(tensor.shape for part in term.parts for tensor in part.tensors[::2]),
            term.parts[0].up.device,
        )
        by_shape.setdefault(shapes, []).append((layer, term, active))

    for alike in by_shape.values():
        like, first = peft.compute_like(alike[0][0]), alike[0][1].parts[0]
        size = first.inputs.top.numel() + first.outputs.top.numel()
        count = max((_CPU_STACK if like.is_cpu else _GPU_STACK) // size, 1)
        for start in range(0, len(alike), count):
            _, stacked_terms, by_layer = zip(*alike[start : start + count], strict=True)
            adapters = [*zip(*by_layer, strict=True)]
            ups = [_stacked([a.up for a in each]).to(like).mT * each[0].scale for each in adapters]
            downs = [_stacked([a.down for a in each]).to(like) for each in adapters]
            up = torch.cat(ups or [like.new_zeros(len(by_layer), 1, first.up.shape[1])], 1)
            down = torch.cat(downs or [like.new_zeros(len(by_layer), 1, first.down.shape[1])], 1)
            yield _Stack([*stacked_terms], adapters, up, down)


def _products(part: Part, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`left G`, `right C`, and the rank x rank matrices `left G left.T` and `right C right.T`."""
    left_g, right_c = part.outputs.times(left), part.inputs.times(right)
    return left_g, right_c, left_g @ left.mT, right_c @ right.mT


def _layer_values(left_gram: Tensor, right_gram: Tensor) -> Tensor:
    return (left_gram.double() * right_gram).sum((1, 2)).clamp_(min=0)


@torch.no_grad()
def value(model: nn.Module, terms: KroneckerTerms) -> Tensor:
    """The sum of the terms, at a strength of 1."""
    values = []
    for stack in _stacks(model, terms):
        with stack.full_precision():
            values += [_layer_values(*_products(*each)[2:]).sum() for each in stack.parts()]
    return sharding.sum_scalars(values)


@torch.no_grad()
def totals(model: nn.Module, terms: KroneckerTerms) -> Iterator[tuple[Any, ...]]:
    """For each layer: its name, its size, its total importance, how many of its weights have any
    importance, and `|D|^2`."""
    for stack in _stacks(model, terms):
        with stack.full_precision():
            parts = [*stack.parts()]
            diagonals = [(part.outputs.diagonal(), part.inputs.diagonal()) for part, _, _ in parts]
            traces = torch.stack([g.double().sum(1) * c.sum(1) for g, c in diagonals]).sum(0)
            rows, columns = (torch.stack(d).any(0).sum(1) for d in zip(*diagonals, strict=True))
            _, left, right = parts[-1]
            squares = _layer_values(left @ left.mT, right @ right.mT)
        sums = zip(traces.tolist(), (rows * columns).tolist(), squares.tolist(), strict=True)
        for term, numbers in zip(stack.terms, sums, strict=True):
            yield term.location.name, left.shape[2] * right.shape[2], *numbers


@torch.no_grad()
def as_diagonal_terms(
    penalty: PenaltyLike, model: nn.Module, terms: TermSet, bound_curvature: bool
) -> dict[Tensor, StateEntry]:
    """For each LoRA factor that trains, a diagonal term with the penalty's gradient at this moment.

    The fused step takes such a term like any other. With `bound_curvature`, its importance is an
    upper bound on the curvature, which keeps SGD stable. Otherwise the importance is far smaller
    and the anchor far away, so that the rounding of `weight - anchor` does not show.
    """
    found: dict[Tensor, Any] = {}
    for stack in _stacks(model, terms.kronecker):
        with stack.full_precision():
            (up_grad, down_grad), bounds = _half_gradients(stack)
        for term in stack.terms if stack.terms[0].parts[0].up.device != stack.up.device else ():
            term.move_to(stack.up.device)  # the model has moved
        start = 0
        for adapter in stack.adapters:
            rows = slice(start, start := start + len(adapter[0].down))
            factors = (
                (
                    [a.up for a in adapter],
                    up_grad[:, rows].mT,
                    adapter[0].scale,
                    stack.up[:, rows].mT,
                ),
                ([a.down for a in adapter], down_grad[:, rows], 1.0, stack.down[:, rows]),
            )
            for (params, grad, scale, now), bound in zip(factors, bounds, strict=True):
                if not scale or not any(param.requires_grad for param in params):
                    continue
                bound = bound if bound_curvature else bound * 2.0**-16
                bound = bound.clamp(min=1e-30)[:, None, None]
                anchors = torch.addcdiv(now, grad, bound, value=-1, out=now.new_empty(now.shape))
                if scale != 1:
                    anchors /= scale
                importances = (bound * scale**2).expand(now.shape).contiguous()
                for param, importance, anchor in zip(params, importances, anchors, strict=True):
                    if param in terms.diagonal:
                        penalty.prepare_rows([(param, 0)])
                    other = found.get(param) or terms.diagonal.get(param)
                    found[param] = _folded(param, importance, anchor, other)
    return found


def _half_gradients(stack: _Stack) -> tuple[list[Tensor], list[Tensor]]:
    """Half the gradients of `up` and `down`, and for each layer a bound on half their curvature."""
    rank, sums = stack.up.shape[1], list[Tensor]()
    for part, left, right in stack.parts():
        left_g, right_c, left_gram, right_gram = _products(part, left, right)
        # With an anchor, `left` has two halves, and `up` is their sum.
        starts = (0, left.shape[1] // 2) if part.up.shape[1] else (0,)
        up_rows = torch.stack([left_gram[:, at : at + rank] for at in starts]).sum(0)
        up_gram = torch.stack([up_rows[:, :, at : at + rank] for at in starts]).sum(0)
        results = [right_gram[:, :rank] @ left_g, up_rows @ right_c]
        g, c = part.outputs.bound(), part.inputs.bound()
        # Both factors move in one step, which doubles each one's curvature and adds a mixed term.
        mixed = (_layer_values(left_gram, right_gram) * g * c).sqrt().to(g)
        for largest, gram in (g, right_gram[:, :rank, :rank]), (c, up_gram):
            results.append(2 * largest * gram.flatten(1).double().norm(dim=1).to(g) + mixed)
        sums = [a + b for a, b in zip(sums, results, strict=True)] if sums else results
    return sums[:2], sums[2:]


def _folded(
    param: Tensor, importance: Tensor, anchor: Tensor, other: DiagonalTerm | None
) -> DiagonalTerm:
    """This rank's shard of a term, folded with the `other` term that the factor may have."""
    importance = sharding.matching_shard(importance, param)
    anchor = sharding.matching_shard(anchor, param)
    if other is not None:
        b, a = (sharding.local(tensor).to(anchor) for tensor in (other.importance, other.anchor))
        anchor, importance = a + (anchor - a) * (importance / (importance + b)), importance + b
    return DiagonalTerm(importance=importance, anchor=anchor)
