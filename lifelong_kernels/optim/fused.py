"""The base class of lk.SGD, lk.Adam and lk.AdamW. A subclass names its rule and its state."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import ops
from .._checks import check_number
from .._compat.backward import forget_loss_scaling, watch_loss_scaling
from .._compat.optimizers import UnscalesGradients, is_state_init_step, low_overhead_step
from .._native import buffers, quantization
from .._native.table import StateEntry, Table, stream_set, sum_all_rows
from ..checkpoint.migrations import FORMAT
from ..checkpoint.optimizer_state import FORMAT_KEY, StateDict
from . import saving
from .backward import StepInBackward, refuse_shared_params
from .low_rank_step import Call, LowRankStep
from .penalized import PenalizedOptimizer
from .protocols import TERM_STREAMS, Group, PenaltyLike, Terms
from .state import CORRECTION, STEP, STREAM_OF, Needs, specs_for


@cache
def _used_streams(needs: Needs, compact: quantization.Compact) -> int:
    """Stochastic rounding takes its seed from the step count, and replaces the correction term."""
    extras = {STEP if compact else CORRECTION, *([STEP] if needs.step else [])}
    return stream_set(*(STREAM_OF[key] for key in needs.moments), *TERM_STREAMS, *extras)


class FusedOptimizer(UnscalesGradients, PenalizedOptimizer):
    """Comes before a torch optimizer among the bases, which contributes its arguments and checks.

    Attributes:
        grad_norm: With `max_grad_norm`, the last step's gradient norm before clipping.
    """

    grad_norm: Tensor | None = None
    _in_backward: StepInBackward | None = None

    rule: ClassVar[str]  # the name of the update rule in csrc/rules.h
    moments: ClassVar[tuple[str, ...]]  # torch.optim's keys for the rule's state
    unsupported: ClassVar[tuple[str, ...]] = ("differentiable",)  # torch's options that are refused
    required_settings: ClassVar[tuple[str, ...]]  # the keys that a saved group must have
    required_state: ClassVar[tuple[str, ...]] = ()  # the keys that a saved entry must have

    def needs(self, group: Group) -> Needs:
        """Internal. The state that the parameters of `group` need."""
        raise NotImplementedError

    def settings(self, group: Group) -> Group:
        """Internal. The settings of `group`, by the names that the rule has for them."""
        return group

    def __init__(
        self,
        params: Any,
        *args: Any,
        penalty: PenaltyLike | None = None,
        max_grad_norm: float | None = None,
        compact: quantization.Compact = False,
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        if penalty is not None and not isinstance(penalty, PenaltyLike):
            raise TypeError(f"penalty must be an lk.Penalty, not {type(penalty).__name__}")
        clips = max_grad_norm not in (None, torch.inf)
        if clips and not check_number("max_grad_norm", max_grad_norm):
            raise ValueError("max_grad_norm must be above 0, or None for no clipping")
        self.max_grad_norm = max_grad_norm
        self.compact = quantization.check_compact(compact)
        self.backend = ops.check_backend(backend)
        keys = {**{STREAM_OF[key]: key for key in self.moments}, CORRECTION: CORRECTION, STEP: STEP}
        self.table = Table(self.rule, keys, TERM_STREAMS)
        super().__init__(params, *args, **kwargs)
        watch_loss_scaling()  # now, as a loss may be scaled before `step_in_backward` is called
        forget_loss_scaling()  # of an earlier run
        if penalty is not None:
            penalty.attach(self)

    def check_options(self, group: Group) -> None:
        """Internal. Raises if `group` turns on an option of torch's that the kernels lack."""
        for option in self.unsupported:
            if group.get(option):
                raise ValueError(f"lk.{type(self).__name__} does not support {option}=True")

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group of parameters with settings of its own, as in torch.optim."""
        if isinstance(param_group, dict):
            self.check_options(merged := {**self.defaults, **param_group})
            check_number("lr", merged["lr"])
        super().add_param_group(param_group)
        self.param_groups[-1][FORMAT_KEY] = FORMAT

    @low_overhead_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights from their gradients and the penalty. `.grad` is not modified.

        Args:
            closure: Runs the forward and backward pass, and returns the loss.

        Returns:
            The closure's loss, without the penalty, or None.

        Raises:
            ValueError: If the penalty has lost a parameter, or covers none of this optimizer's.
            RuntimeError: If the kernels refuse a tensor. No weight has moved then.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._in_backward and self._in_backward.pending:
            self._in_backward.finish_step()
        else:
            refuse_shared_params(self)
            dry_run = is_state_init_step(self)
            self.update(self.table, self.param_groups, self.step_terms(), dry_run)
        return loss

    def step_in_backward(self) -> StepInBackward:
        """From now on, updates each parameter as soon as its gradient is complete, to save memory.

        The gradient is then freed, so code that reads `.grad` after the backward pass, such as
        `clip_grad_norm_`, finds nothing. Keep calling `step()`, which finishes each step.

        Returns:
            A handle. Call its `remove()` to stop, or use it as a context manager.

        Raises:
            RuntimeError: With `max_grad_norm` or DDP. A scaled loss and gradient accumulation
                raise during the backward pass, before the gradient is used.

        Example:
            >>> model = torch.nn.Linear(4, 2)
            >>> optimizer = lk.AdamW(model.parameters())
            >>> with optimizer.step_in_backward():
            ...     model(torch.ones(4)).sum().backward()
            ...     optimizer.step()
            >>> model.weight.grad is None
            True
        """
        if self.steps_in_backward:
            raise RuntimeError(
                "this optimizer steps in backward already; call the handle's remove(), then step()"
            )
        self._in_backward = StepInBackward(self)
        return self._in_backward

    @property
    def steps_in_backward(self) -> bool:
        """Whether `step_in_backward` is on, or has left a step unfinished."""
        return self._in_backward is not None and self._in_backward.pending

    def update(self, table: Table, groups: list[Group], terms: Terms, dry_run: bool) -> None:
        """Internal. Runs the rule on `groups`. With `dry_run`, it only creates their state."""
        streams = [_used_streams(self.needs(group), self.compact) for group in groups]
        prepare = partial(self._prepare_rows, groups)
        work = table.collect_work(groups, (self.state, terms), prepare, streams)
        if dry_run:
            return
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if self.max_grad_norm is not None:
            # Clipping is one more factor for the kernel to divide the gradients by.
            squares = work.run("SquaredNorm", [], 0, self.backend, scale)
            self.grad_norm = sum_all_rows(squares).sqrt_()
            excess = self.grad_norm.add(1e-6).div_(self.max_grad_norm).clamp_(min=1)
            scale = excess if scale is None else excess * scale.to(excess.device).reshape(())
        settings = [*map(self.settings, groups)]
        strength = self.penalty.step_strength() if self.penalty else 0
        scalars, steps = (strength, self.backend, scale, found_inf, bool(self.compact)), None
        if self.penalty and self.penalty.has_low_rank_terms():
            call = Call(table, self.rule, *scalars, self.defaults["lr"])
            steps = dict(self._low_rank_steps(self.penalty, call, settings, streams, terms))
        work.run(self.rule, settings, *scalars, False, steps)

    def _low_rank_steps(
        self,
        penalty: PenaltyLike,
        call: Call,
        groups: list[Group],
        streams: list[int],
        terms: Terms,
    ) -> Iterator[tuple[Tensor, Any]]:
        seeds = call.table.rounding_seeds
        rows = ((param, n) for n, group in enumerate(groups) for param in group["params"])
        for row, (param, n) in enumerate(rows):
            if param.requires_grad and (factors := penalty.low_rank_factors(param)):
                seed, state = seeds[row] if row < len(seeds) else row, self.state.get(param, {})
                step = LowRankStep(
                    call, factors, param, groups[n], streams[n], state, terms[param], seed
                )
                yield param, step.plan()

    def _prepare_rows(self, groups: list[Group], rows: list[tuple[Tensor, int]]) -> None:
        """Creates or converts the state of parameters that are new or have changed."""
        if self.penalty:
            self.penalty.prepare_rows(rows)
        needs = [*map(self.needs, groups)]
        specs = [specs_for(p, needs[g], self.compact, self.state.get(p, {})) for p, g in rows]
        for (param, _), tensors in zip(rows, buffers.reuse_or_allocate(specs), strict=True):
            if param.is_conj() or param.is_neg():
                param.data = param.data.resolve_conj().resolve_neg()
            if tensors or param in self.state:
                if not isinstance(entry := self.state[param], StateEntry):
                    entry = self.state[param] = StateEntry(entry)
                entry.pop(CORRECTION, None)
                entry.update(tensors)

    def state_dict(self) -> StateDict:
        """Returns the state in torch.optim's format, with the penalty in it.

        `compact`, `max_grad_norm` and `backend` are not saved. See docs/checkpoints.md.
        """
        with self.register_state_dict_post_hook(saving.complete_state_dict, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict, assign: bool = False) -> None:
        """Loads a copy of our `state_dict()`, with its penalty, or of a torch optimizer's.

        Args:
            state_dict: The saved state.
            assign: Keeps the given tensors where they need no converting, as torch's optimizers
                do. That saves the time and the memory of a copy, but later steps overwrite them.

        Raises:
            ValueError: If the state does not fit, or if loading it would lose a penalty. The
                optimizer and the penalty are then unchanged.
        """
        if not isinstance(state_dict, dict):
            raise ValueError(f"this is no saved optimizer: it is a {type(state_dict).__name__}")
        commit: Callable[[], None]

        def before(_: Any, state_dict: StateDict) -> StateDict:
            nonlocal commit
            rest, commit = saving.prepare_load(self, state_dict, assign)
            return rest

        # These run after the user's pre-hooks, and before the user's post-hooks.
        with (
            self.register_load_state_dict_pre_hook(before),
            self.register_load_state_dict_post_hook(lambda _: commit(), prepend=True),
        ):
            super().load_state_dict(state_dict)
        if self._in_backward:
            self._in_backward.abandon_step()

    def __getstate__(self) -> dict[str, Any]:
        options = ("penalty", "max_grad_norm", "compact", "backend", "table")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in options}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Besides unpickling, torch calls this from `load_state_dict`, with no "penalty"."""
        super().__setstate__({**state, "penalty": None} if "penalty" in state else state)
        watch_loss_scaling()
        if (penalty := state.get("penalty")) is not None:
            penalty.attach(self)
