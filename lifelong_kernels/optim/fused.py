"""What all the optimizers share. A subclass names its rule, its state and its settings."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import ops
from .._compat import backward
from .._compat.optimizers import is_priming_step, lean_step
from .._native import buffers, quantization, table
from .._native.table import StateEntry, Table
from ..checkpoint.optimizer_state import FORMAT_KEY
from ..penalty.diagonal import STREAMS, check_number
from ..penalty.saving import FORMAT
from . import saving
from .backward import StepInBackward, check_rivals
from .penalized import Packed, Protected
from .penalty import Penalty
from .state import CORRECTION, STEP, STREAM_OF, Needs, specs_for

Group = dict[str, Any]


@cache
def _streams(needs: Needs, compact: quantization.Compact) -> int:
    own = [STREAM_OF[key] for key in needs.moments]
    rounding = {STEP} if compact else {CORRECTION}
    return table.stream_set(*own, *STREAMS, *rounding | ({STEP} if needs.step else set()))


class FusedOptimizer(Protected):
    """Mixed in before a torch optimizer, which contributes its arguments and their checks.

    Args:
        penalty: Its gradient joins each step, after clipping and coupled weight decay.
        max_grad_norm: Clips the task's gradient as `clip_grad_norm_` would, without writing to it.
            The norm before clipping is then in `grad_norm`.
        compact: Keep the state in bfloat16 and no correction term, and round stochastically.
            With "8bit", keep it in 8-bit codes; see docs/storage.md.
        backend: "auto", "native" or "triton".
    """

    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf`
    grad_norm: Tensor | None = None
    _in_backward: StepInBackward | None = None

    rule: ClassVar[str]  # in csrc/rules.h
    moments: ClassVar[tuple[str, ...]]  # torch.optim's keys for its state
    stiff: ClassVar[bool] = False  # whether its step must know the penalty's curvature
    unsupported: ClassVar[tuple[str, ...]] = ("differentiable",)
    required: ClassVar[tuple[str, ...]]  # what marks a saved group as this kind of optimizer's
    required_state: ClassVar[tuple[str, ...]] = ()  # what a saved entry cannot lack

    def needs(self, group: Group) -> Needs:
        raise NotImplementedError

    def settings(self, group: Group) -> Group:
        """The rule's settings, by name."""
        return group

    def __init__(
        self,
        params: Any,
        *args: Any,
        penalty: Penalty | None = None,
        max_grad_norm: float | None = None,
        compact: quantization.Compact = False,
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        if penalty is not None and not isinstance(penalty, Penalty):
            raise TypeError(f"penalty must be an lk.Penalty, not {type(penalty).__name__}")
        if max_grad_norm not in (None, torch.inf) and not check_number(
            "max_grad_norm", max_grad_norm
        ):
            raise ValueError("max_grad_norm must be above 0, or None for no clipping")
        self.max_grad_norm = max_grad_norm
        self.compact = quantization.check_compact(compact)
        self.backend = ops.check_backend(backend)
        keys = {**{STREAM_OF[key]: key for key in self.moments}, CORRECTION: CORRECTION, STEP: STEP}
        self.table = Table(self.rule, keys, STREAMS)
        super().__init__(params, *args, **kwargs)
        backward.watch_loss_scaling()  # a loss may be scaled before `step_in_backward`
        if penalty is not None:
            penalty.attach(self)

    def check_options(self, group: Group) -> None:
        for option in self.unsupported:
            if group.get(option):
                raise ValueError(f"lk.{type(self).__name__} does not support {option}=True")

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self.check_options(merged := {**self.defaults, **param_group})
            check_number("lr", merged["lr"])
        super().add_param_group(param_group)
        self.param_groups[-1][FORMAT_KEY] = FORMAT

    @lean_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights, and leaves `.grad` as it is. Returns the closure's loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._in_backward and self._in_backward.pending:
            self._in_backward.finish()
        else:
            check_rivals(self)
            priming = is_priming_step(self)
            self._apply(self.table, self.param_groups, self._terms(self.stiff), priming)
        return loss

    def step_in_backward(self) -> StepInBackward:
        """From now on, steps each parameter as soon as its gradient is complete, and frees that.

        Call `step()` as before: it finishes the step. The result has `remove()`, and is a context
        manager. Whatever reads `.grad` after the backward pass, as clipping does, finds nothing.
        """
        if self._in_backward and self._in_backward.pending:
            raise RuntimeError(
                "this optimizer steps in backward already; remove() that, and step()"
            )
        self._in_backward = StepInBackward(self)
        return self._in_backward

    def _apply(
        self, rows: Table, groups: list[Group], terms: Mapping[Tensor, StateEntry], priming: bool
    ) -> None:
        uses = [_streams(self.needs(group), self.compact) for group in groups]
        work = rows.collect_work(groups, (self.state, terms), partial(self._prepare, groups), uses)
        if priming:
            return
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if self.max_grad_norm is not None:
            # Clipping is one more factor for the kernel to divide the gradients by.
            self.grad_norm = table.sum_all_rows(
                work.run("SquaredNorm", [], 0, self.backend, scale)
            ).sqrt_()
            excess = self.grad_norm.add(1e-6).div_(self.max_grad_norm).clamp_(min=1)
            scale = excess if scale is None else excess * scale.to(excess.device).reshape(())
        settings, strength = (
            [*map(self.settings, groups)],
            self.penalty.step_strength() if self.penalty else 0,
        )
        work.run(self.rule, settings, strength, self.backend, scale, found_inf, bool(self.compact))

    def _prepare(self, groups: list[Group], rows: list[tuple[Tensor, int]]) -> None:
        """Makes the state of rows that are new, or whose parameter or entry has changed."""
        if self.penalty:
            self.penalty.prepare(rows)
        needs = [*map(self.needs, groups)]
        wanted = [specs_for(p, needs[g], self.compact, self.state.get(p, {})) for p, g in rows]
        for (param, _), tensors in zip(rows, buffers.reuse_or_allocate(wanted), strict=True):
            if param.is_conj() or param.is_neg():
                param.data = param.data.resolve_conj().resolve_neg()
            if tensors or param in self.state:
                if not isinstance(entry := self.state[param], StateEntry):
                    entry = self.state[param] = StateEntry(entry)
                entry.pop(CORRECTION, None)
                entry.update(tensors)

    def state_dict(self) -> Packed:
        """torch.optim's format, with the penalty in it."""
        with self.register_state_dict_post_hook(saving.complete, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: Packed) -> None:
        """Loads our checkpoints and torch.optim's. If it raises, nothing has changed."""
        if not isinstance(state_dict, dict):
            raise ValueError(f"this is no saved optimizer: it is a {type(state_dict).__name__}")
        load = saving.Load()
        with (
            self.register_load_state_dict_pre_hook(load.stage),
            self.register_load_state_dict_post_hook(load.commit, prepend=True),
        ):
            super().load_state_dict(state_dict)
        if self._in_backward:
            self._in_backward.forget()

    def __getstate__(self) -> dict[str, Any]:
        options = ("penalty", "max_grad_norm", "compact", "backend", "table")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in options}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "penalty": None} if "penalty" in state else state)
        backward.watch_loss_scaling()
        if (penalty := state.get("penalty")) is not None:
            penalty.attach(self)
