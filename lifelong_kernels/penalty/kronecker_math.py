"""The value and the gradient of Kronecker terms, for layers of one shape at a time.

With the adapters as `up.T @ down`, the change of weight is `D = left.T @ right` for two thin
matrices, and so the value is `sum((left G left.T) * (right C right.T))`. Nothing is as large as D.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._compat import peft
from .._compat.peft import Adapter, compute_like
from .._native.table import StateEntry
from ..distributed import sharding
from .diagonal import importance_of
from .kronecker import Layers, LayerTerm, Part

# Elements that are stacked at a time: what a CPU keeps in cache, and what keeps a GPU busy.
_STACK = {"cpu": 1 << 20}
_GPU_STACK = 1 << 24


class Stack(NamedTuple):
    """Layers that are alike, with dimension 0 of each tensor running over them."""

    terms: list[LayerTerm]
    adapters: list[tuple[Adapter, ...]]  # for each active adapter, that of each layer
    up: Tensor  # [layers, rank, outputs], scaled
    down: Tensor  # [layers, rank, inputs]

    def parts(self) -> Iterator[tuple[Part, Tensor, Tensor]]:
        """Each part, with its `left` and `right`."""
        for alike in zip(*(term.parts for term in self.terms), strict=True):
            columns = zip(*(part.tensors for part in alike), strict=True)
            part = Part.of([_stacked([*column]).to(self.up) for column in columns])
            sides = self._sides(part)
            yield part, *sides
            if any(floors := [own.floor for own in alike]):  # a part whose G and C are flat
                inputs = part.inputs.flat(1.0)
                outputs = part.outputs.flat(self.up.new_tensor(floors)[:, None])
                yield part._replace(inputs=inputs, outputs=outputs), *sides

    def _sides(self, part: Part) -> tuple[Tensor, Tensor]:
        if not part.up.shape[1]:
            return self.up, self.down
        # D = (up - up0).T @ down + up0.T @ (down - down0), in which nothing cancels.
        rank = max(self.up.shape[1], part.up.shape[1])
        up, down, up0, down0 = (
            nn.functional.pad(rows, (0, 0, 0, rank - rows.shape[1]))
            for rows in (self.up, self.down, part.up, part.down)
        )
        return torch.cat([up - up0, up0], 1), torch.cat([down, down - down0], 1)


def _stacked(tensors: list[Tensor]) -> Tensor:
    return sharding.full_tensor(torch.stack(tensors) if len(tensors) > 1 else tensors[0][None])


def stacks(model: nn.Module, layers: Layers) -> Iterator[Stack]:
    if not layers:
        return
    sharding.reshard(model)
    rewriting = peft.base_rewriting_adapters(model)
    groups: dict[tuple[object, ...], list[tuple[nn.Module, LayerTerm, list[Adapter]]]] = {}
    for layer, term in layers.items():
        active = peft.active_adapters(layer, term.place.name)
        if rewriting and (new := rewriting.intersection(layer.lora_A) - term.rewriting):  # type: ignore[arg-type]
            raise ValueError(
                f"making the adapter {new.pop()!r} rewrote the base weight of {term.place.name!r} "
                "under its term; release that, and consolidate the curvature again"
            )
        key = (
            *((a.up.shape, a.up.dtype, a.up.device, type(a.up), a.scale) for a in active),
            *(tensor.shape for part in term.parts for tensor in part.tensors[::2]),
            term.parts[0].up.device,
        )
        groups.setdefault(key, []).append((layer, term, active))

    for group in groups.values():
        target, first = compute_like(group[0][0]), group[0][1].parts[0]
        size = first.inputs.top.numel() + first.outputs.top.numel()
        count = max(_STACK.get(target.device.type, _GPU_STACK) // size, 1)
        for start in range(0, len(group), count):
            _, terms, active_lists = zip(*group[start : start + count], strict=True)
            columns = [*zip(*active_lists, strict=True)]
            ups = [_stacked([a.up for a in own]).to(target).mT * own[0].scale for own in columns]
            downs = [_stacked([a.down for a in own]).to(target) for own in columns]
            yield Stack(
                [*terms],
                columns,
                torch.cat(ups or [target.new_zeros(len(terms), 1, first.up.shape[1])], 1),
                torch.cat(downs or [target.new_zeros(len(terms), 1, first.down.shape[1])], 1),
            )


def _grams(part: Part, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    left_g, right_c = part.outputs.times(left), part.inputs.times(right)
    return left_g, right_c, left_g @ left.mT, right_c @ right.mT


def _values(outer: Tensor, inner: Tensor) -> Tensor:
    return (outer.double() * inner).sum((1, 2)).clamp_(min=0)


def _exactly(stack: Stack) -> torch.autocast:
    return torch.autocast(stack.up.device.type, enabled=False)


@torch.no_grad()
def value(model: nn.Module, layers: Layers) -> Tensor:
    values = []
    for stack in stacks(model, layers):
        with _exactly(stack):
            values += [_values(*_grams(*each)[2:]).sum() for each in stack.parts()]
    return sharding.sum_scalars(values)


@torch.no_grad()
def sums(model: nn.Module, layers: Layers) -> Iterator[tuple[str, int, float, float, float]]:
    """For each layer: its name and weights, their importance, how many have any, and `|D|^2`."""
    for stack in stacks(model, layers):
        with _exactly(stack):
            parts = [*stack.parts()]
            diagonals = [(part.outputs.diagonal(), part.inputs.diagonal()) for part, _, _ in parts]
            traces = torch.stack([g.double().sum(1) * c.sum(1) for g, c in diagonals]).sum(0)
            rows, columns = (torch.stack(own).any(0).sum(1) for own in zip(*diagonals, strict=True))
            _, left, right = parts[-1]
            squares = _values(left @ left.mT, right @ right.mT)
        size = left.shape[2] * right.shape[2]
        numbers = zip(traces.tolist(), (rows * columns).tolist(), squares.tolist(), strict=True)
        yield from ((t.place.name, size, *own) for t, own in zip(stack.terms, numbers, strict=True))


@torch.no_grad()
def tangents(
    model: nn.Module, layers: Layers, diagonal: Callable[[Tensor], StateEntry | None], stiff: bool
) -> dict[Tensor, StateEntry]:
    """For each factor that trains, a diagonal term whose gradient is the penalty's just now.

    So the fused step takes it like any other. With `stiff`, its importance bounds the curvature,
    which is what keeps SGD stable. Otherwise that is far smaller and the anchor far off, so that
    the rounding of `weight - anchor` does not show.
    """
    found: dict[Tensor, StateEntry] = {}
    for stack in stacks(model, layers):
        with _exactly(stack):
            pulls, bounds = _pulls(stack)
        for term in stack.terms if stack.terms[0].parts[0].up.device != stack.up.device else ():
            term.parts = [part.to(stack.up.device) for part in term.parts]
        first = 0
        for own in stack.adapters:
            rows, scale = slice(first, first + len(own[0].down)), own[0].scale
            first = rows.stop
            sides = (
                ([a.up for a in own], pulls[0][:, rows].mT, scale, stack.up[:, rows].mT),
                ([a.down for a in own], pulls[1][:, rows], 1.0, stack.down[:, rows]),
            )
            for (params, pull, unit, now), bound in zip(sides, bounds, strict=True):
                if not unit or not any(param.requires_grad for param in params):
                    continue
                bound = (bound if stiff else bound * 2.0**-16).clamp(min=1e-30)[:, None, None]
                anchors = torch.addcdiv(now, pull, bound, value=-1, out=now.new_empty(now.shape))
                if unit != 1:
                    anchors /= unit
                importances = (bound * unit**2).expand(now.shape).contiguous()
                for param, b, anchor in zip(params, importances, anchors, strict=True):
                    found[param] = _joined(param, b, anchor, found.get(param) or diagonal(param))
    return found


def _pulls(stack: Stack) -> tuple[list[Tensor], list[Tensor]]:
    """Half the gradients of `up` and `down`, and for each layer a bound on half their curvature."""
    rank, pulls, bounds = stack.up.shape[1], list[Tensor](), list[Tensor]()
    for part, left, right in stack.parts():
        left_g, right_c, outer, inner = _grams(part, left, right)
        # `up` is the first half of `left` plus the second, if there are two.
        halves = [
            slice(start, start + rank)
            for start in ((0, left.shape[1] // 2) if part.up.shape[1] else (0,))
        ]
        up_outer = torch.stack([outer[:, half] for half in halves]).sum(0)
        up_gram = torch.stack([up_outer[:, :, half] for half in halves]).sum(0)
        own_pulls = inner[:, :rank] @ left_g, up_outer @ right_c
        g, c = part.outputs.bound(), part.inputs.bound()
        # Each factor moves with the other, which doubles its own curvature and adds a mixed one.
        mixed = (_values(outer, inner) * g * c).sqrt().to(g)
        norms = (
            gram.flatten(1).double().norm(dim=1).to(g) for gram in (inner[:, :rank, :rank], up_gram)
        )
        own_bounds = [2 * top * norm + mixed for top, norm in zip((g, c), norms, strict=True)]
        pulls = [a + b for a, b in zip(pulls, own_pulls, strict=True)] if pulls else [*own_pulls]
        bounds = [a + b for a, b in zip(bounds, own_bounds, strict=True)] if bounds else own_bounds
    return pulls, bounds


def _joined(
    param: Tensor, importance: Tensor, anchor: Tensor, own: StateEntry | None
) -> StateEntry:
    """This rank's part, folded with the term that the factor has already, if any."""
    importance, anchor = (
        sharding.matching_shard(importance, param),
        sharding.matching_shard(anchor, param),
    )
    if own is not None:
        b, a = (sharding.local(t).to(anchor) for t in (importance_of(own), own["anchor"]))
        anchor, importance = a + (anchor - a) * (importance / (importance + b)), importance + b
    return StateEntry(importance=importance, anchor=anchor)
