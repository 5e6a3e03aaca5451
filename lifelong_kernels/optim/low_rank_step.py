"""A fused optimizer's step for a weight that has a low-rank term.

On the CPU, csrc/low_rank does all of it, tile by tile. Elsewhere torch's matrix products add the
term's gradient to a float32 copy of one piece of `.grad`, and the ordinary kernel steps that piece.
"""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import quantization
from .._native.extension import _C
from .._native.table import StateEntry, Table
from ..checkpoint.schema import TERM_KEYS
from ..distributed import sharding
from . import stiff_rows
from .projections import Factors, Piece, has_kernel
from .protocols import Group
from .state import CORRECTION, STEP, STREAM_OF


class Call(NamedTuple):
    """What all parameters of one step share."""

    table: Table
    rule: str
    strength: float | Tensor
    backend: str
    grad_scale: Any
    found_inf: Any
    stochastic: bool
    default_lr: float | Tensor


class FusedStep(NamedTuple):
    """The arguments of `Step` in csrc/low_rank/backend.h."""

    left: Tensor
    right: Tensor
    importance: Tensor | None = None
    factor: float = 1.0


class LowRankStep(NamedTuple):
    """One parameter's step."""

    call: Call
    factors: Factors
    param: Tensor
    settings: Group
    streams: int  # as `Table.collect_work` takes them
    state: Mapping[str, Any]
    term: Mapping[str, Any]  # the diagonal term, which may be empty
    seed: int

    def plan(self) -> FusedStep | Callable[[], None]:
        """This parameter's value in the argument `low_rank_steps` of `Work.run`."""
        factors, weight = self.factors, sharding.local(self.param)
        if not (has_kernel(weight) and weight.is_contiguous()) or self.call.backend == "triton":
            return self._step_in_pieces
        if factors.transposed or factors.width_group.groups or self._may_be_stiff():
            return FusedStep(*factors.sides(self._coefficients()))
        factor = factors.capped(self.call.strength) * self._gradient_unit()
        return FusedStep(factors.anchor, factors.directions, factors.importance, float(factor))

    def _gradient_unit(self) -> Any:
        return self.factors.unit(self.call.grad_scale, self.settings["maximize"])

    def _may_be_stiff(self) -> bool:
        """True also if the host cannot tell, as with a learning rate on the device."""
        if self.call.rule != "Momentum":
            return False
        rates, strength = self._known_rates(), self.call.strength
        if any(isinstance(number, Tensor) and not number.is_cpu for number in (*rates, strength)):
            return True
        peak = max(map(float, rates)) or 1
        return 2 * float(strength) * self.factors.largest * peak > stiff_rows.SOFT

    def _known_rates(self) -> list[Any]:
        """The learning rate, and the highest that it may rise to.

        A stiff row's gradient is about its gap over the rate, so it is found for the highest rate.
        Otherwise a warm-up would leave a huge momentum, whose rounding error moves free directions.
        """
        group = self.settings
        return [group["lr"], group.get("max_lr", group.get("initial_lr", self.call.default_lr))]

    @torch.no_grad()
    def _coefficients(self) -> Tensor:
        factors = self.factors
        gaps = factors.gaps(sharding.local(self.param))
        two_lambda = factors.capped(self.call.strength)
        if not self._may_be_stiff():
            return factors.weighted(gaps, two_lambda * self._gradient_unit())
        lr = torch.maximum(*(_scalar_like(gaps, rate) for rate in self._known_rates()))
        at_peak = self._replace(settings=self.settings | {"lr": lr})
        moves = factors.project_pieces(at_peak._move_without_term, copies=3)
        found = stiff_rows.coefficients(factors, gaps, moves, two_lambda, lr, lr * self._response())
        return found.mul_(self._gradient_unit())

    def _response(self) -> Any:
        """How far a unit of gradient moves a weight at a rate of 1; `lr_c` in csrc/rules.h."""
        momentum, dampening, undamped = self.settings["momentum"], self.settings["dampening"], 1.0
        if momentum and dampening:
            undamped = 1 - dampening * (self.state[STEP] > 0)
        return 1 + momentum * undamped if self.settings["nesterov"] else undamped

    def _move_without_term(self, piece: Piece) -> Tensor:
        """Runs the rule on copies, so that the rule's mathematics stays in one place."""
        dtype, state = self.factors.anchor.dtype, StateEntry()
        weight = self._stack(sharding.local(self.param))[piece]
        for key, value in self._cut(self.state, piece).items():
            if key != CORRECTION:
                values = quantization.dequantize(value, STREAM_OF.get(key, ""))
                state[key] = values.clone() if key == STEP else values.to(dtype, copy=True)
        moved = weight.to(dtype, copy=True, memory_format=torch.contiguous_format)
        grad = self._grad(piece)
        self._run(self._as_state(moved, piece), grad, state, piece, stochastic=False)
        return moved.sub_(weight)

    @torch.no_grad()
    def _step_in_pieces(self) -> None:
        factors, weight = self.factors, sharding.local(self.param).detach()
        coefficients, pieces = self._coefficients(), [*factors.pieces()]
        if not (weight.is_contiguous() and pieces):  # no piece of it is contiguous
            pieces = [Piece(slice(None), slice(0, factors.shape[1]))]
        for number, piece in enumerate(pieces):
            sums = coefficients.new_empty(self._stack(weight)[piece].shape)
            if (grad := self._grad(piece)) is None:
                sums.zero_()
            else:
                sums.copy_(grad)
            factors.add_gradient(sums, piece, coefficients)
            state = self._cut(self.state, piece)
            if STEP in state and piece is not pieces[-1]:  # each call increments the count
                state[STEP] = state[STEP].clone()
            self._run(self._index(weight, piece), sums, state, piece, self.call.stochastic, number)
            del sums

    def _run(
        self,
        weight: Tensor,
        grad: Tensor | None,
        state: StateEntry,
        piece: Piece,
        stochastic: bool,
        number: int = 0,
    ) -> None:
        call, settings, table = self.call, self.settings, copy(self.call.table)
        if self.param.grad is None:  # as in torch.optim, weight decay skips such a parameter
            settings = {**settings, "weight_decay": 0}
        weight.grad_dtype = None
        weight.grad = (
            weight.new_zeros(()).expand_as(weight) if grad is None else grad.reshape(weight.shape)
        )
        table.rounding_seeds = [self.seed + number * 0x9E3779B1 & 0xFFFFFFFF]
        stores = {weight: state}, {weight: self._cut(self.term, piece)}
        work = table.collect_work([{"params": [weight]}], stores, None, [self.streams])
        scalars = call.grad_scale, call.found_inf, stochastic
        work.run(call.rule, [settings], call.strength, call.backend, *scalars)
        weight.grad = None

    def _stack(self, tensor: Tensor) -> Tensor:
        return tensor.detach().reshape(self.factors.shape)

    def _grad(self, piece: Piece) -> Tensor | None:
        if (grad := self.param.grad) is None:
            return None
        return self._stack(sharding.matching_shard(grad, self.param).to_dense())[piece]

    def _as_state(self, values: Tensor, piece: Piece) -> Tensor:
        """A view of a piece's values, in the shape that `_index` gives."""
        return values.view(self._index(sharding.local(self.param), piece).shape)

    def _index(self, tensor: Tensor, piece: Piece, unit: int = 1) -> Tensor:
        """The piece of a tensor that has one number for each `unit` of the weight's elements.

        Dimension 0 stays that of the parameter, as quantization groups do not cross it.
        """
        count, rows, columns = self.factors.shape
        if piece.rows == slice(0, rows) and len(range(count)[piece.matrices]) == count:
            return tensor
        if not self.factors.stacked:
            return tensor[piece.rows]
        start, stop = (-(-row * columns // unit) for row in (piece.rows.start, piece.rows.stop))
        return tensor.flatten(1)[piece.matrices, start:stop]

    def _cut(self, entry: Mapping[str, Any], piece: Piece) -> StateEntry:
        """The piece of each state tensor in an optimizer's entry, or in a diagonal term."""
        result = StateEntry()
        for key in entry.keys() & {*STREAM_OF, CORRECTION, *TERM_KEYS}:
            if quantization.is_quantized(value := entry[key]):
                codes, scales = map(sharding.local, quantization.tensors_of(value))
                scales = self._index(scales, piece, _C.group_size)
                result[key] = {"codes": self._index(codes, piece), "scales": scales}
            elif value is not None:
                result[key] = self._index(sharding.local(value), piece)
        if STEP in entry:
            result[STEP] = entry[STEP]
        return result


def _scalar_like(like: Tensor, number: float | Tensor) -> Tensor:
    """A number from the host is filled in, as a copy would make the host wait."""
    if isinstance(number, Tensor) and not number.is_cpu:
        return number.to(like).reshape(())
    return like.new_full((), float(number))
