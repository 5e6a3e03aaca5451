"""Makes any torch optimizer apply a penalty, by adding its gradient to `.grad` before each step."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._compat.compiler import uncompiled
from .._compat.optimizers import (
    is_state_init_step,
    is_step_observed,
    steps_in_ddp_hook,
    unwrap_optimizer,
    without_hooks,
)
from .._native.quantization import dequantize
from .._native.table import Table
from ..checkpoint.optimizer_state import StateDict
from ..distributed import sharding
from .penalized import PenalizedOptimizer
from .protocols import TERM_STREAMS, Group, PenaltyLike, Terms

# A weight's stiffness is `2 * strength * importance`, the second derivative of its penalty.
_MAX_STIFFNESS = 1e20  # the square of a larger gradient can overflow an optimizer's state
_BUDGET_MARGIN = 0.5  # the share of the stable stiffness that a Budget may use; more oscillates


def attach(penalty: PenaltyLike, optimizer: Any, save: bool) -> PenalizedOptimizer:
    """Implements `penalty.attach`. Returns the optimizer, without any wrapper around it."""
    optimizer = unwrap_optimizer(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    if getattr(optimizer, "penalty", None) is not None:
        raise ValueError("this optimizer applies a penalty already")
    penalized = optimizer if isinstance(optimizer, PenalizedOptimizer) else _convert(optimizer)
    penalized.set_penalty(penalty, save)
    return penalized


def _convert(optimizer: Any) -> "_AttachedOptimizer":
    """Moves the optimizer to a subclass, as some optimizers save and load without the hooks."""
    if steps_in_ddp_hook(optimizer):
        raise ValueError(
            "with overlap_with_ddp=True the step runs in a hook of DDP, where no penalty can be "
            "added; pass overlap_with_ddp=False"
        )
    base = optimizer.__class__
    hooks = _StepHooks(may_nest=sum("step" in vars(each) for each in base.__mro__) > 2)
    optimizer.register_step_pre_hook(hooks.before_step)
    optimizer.register_step_post_hook(hooks.after_step)
    optimizer.__class__, optimizer.penalty_hooks = _subclass(base, _is_sgd(optimizer)), hooks
    if "step" in vars(optimizer):  # a scheduler has wrapped the old class's `step`
        optimizer.step = _as_outermost(optimizer.step, lambda *_: hooks)
    return optimizer


def _as_outermost(step: Callable[..., Any], hooks_of: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `step` to clear `in_step`, which an earlier step leaves set if it raises."""

    @wraps(step)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        hooks_of(*args).in_step = False
        return step(*args, **kwargs)

    return step if hasattr(step, "__self__") else wrapper


def _calling_hooks_directly(step: Callable[..., Any]) -> Callable[..., Any]:
    """Bypasses torch's wrapper around `step` whenever our two hooks are all that it would run."""
    if (bare_step := without_hooks(step)) is None:
        return step

    @wraps(step)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        optimizer = args[0]
        if torch.compiler.is_compiling() or is_step_observed(optimizer, own_hooks=2):
            return step(*args, **kwargs)
        hooks = optimizer.penalty_hooks
        args, kwargs = hooks.before_step(optimizer, args, kwargs) or (args, kwargs)
        result = bare_step(*args, **kwargs)
        hooks.after_step()
        return result

    return wrapper


@cache
def _subclass(base: type[Optimizer], is_sgd: bool) -> type:
    step = _as_outermost(_calling_hooks_directly(base.step), lambda self, *_: self.penalty_hooks)
    members = {"step": step, "needs_curvature_bound": is_sgd, "__module__": base.__module__}
    return type(base.__name__, (_AttachedOptimizer, base), members)


class _AttachedOptimizer(PenalizedOptimizer):
    def params_with_terms(self, state_dict: StateDict) -> dict[Any, Tensor]:
        """Leaves out parameters with no state. torch's optimizers treat any non-empty entry as
        initialized, and would skip creating `exp_avg`."""
        params, state = super().params_with_terms(state_dict), state_dict["state"]
        if not state:
            return params if self._has_stepped else {}
        return {index: param for index, param in params.items() if state.get(index)}

    def state_dict(self, *args: Any, **kwargs: Any) -> StateDict:
        state_dict = super().state_dict(*args, **kwargs)
        self.add_penalty_to(state_dict, self.params_with_terms(state_dict), [])
        return state_dict

    def load_state_dict(self, state_dict: StateDict, *args: Any, **kwargs: Any) -> None:
        rest, _, commit_penalty = self.take_penalty_from(state_dict)
        super().load_state_dict(rest, *args, **kwargs)
        commit_penalty()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "a copy of this optimizer would lose its attached penalty; use state_dict()"
        )


def _max_importance(penalty: PenaltyLike, terms: Terms, params: list[Tensor]) -> float:
    """A bound on the importance of these parameters in any direction, over all ranks."""
    low_rank = {p: each.largest for p in params if (each := penalty.low_rank_factors(p))}
    with_both = _max_diagonal_importance(terms, [*low_rank]) + max(low_rank.values(), default=0)
    return max(with_both, _max_diagonal_importance(terms, [p for p in params if p not in low_rank]))


def _max_diagonal_importance(terms: Terms, params: list[Tensor]) -> float:
    entries, largest = [terms[param] for param in params if terms.get(param)], 0.0
    for group, positions in sharding.by_shard_group(entry["anchor"] for entry in entries).items():
        values = (dequantize(entries[i]["importance"], "importance") for i in positions)
        maxima = [part.real.max().double() for part in map(sharding.local, values) if part.numel()]
        zero = torch.zeros((), dtype=torch.float64, device=group.device)
        largest = max(largest, group.reduce(torch.stack([zero, *maxima]).max(), "MAX").item())
    return largest


def _is_sgd(optimizer: Optimizer) -> bool:
    """Also true for SGD inside a ZeroRedundancyOptimizer, which keeps it as `optim`."""
    return isinstance(getattr(optimizer, "optim", optimizer), torch.optim.SGD)


def _max_stable_stiffness(optimizer: PenalizedOptimizer, group: Group) -> float:
    """The largest stiffness at which the steps of `group` do not diverge."""
    # A learning rate on the GPU cannot be read during capture; the warm-up steps have checked it.
    capturing = getattr(group["lr"], "is_cuda", False) and torch.cuda.is_current_stream_capturing()
    if capturing or not optimizer.needs_curvature_bound:
        return _MAX_STIFFNESS
    settings = group if "nesterov" in group else {**optimizer.optim.defaults, **group}  # type: ignore[attr-defined]
    mu = settings["momentum"]
    limit = 2 * (1 + mu) / (1 + 2 * mu) if settings["nesterov"] else 2 * (1 + mu)
    if not (rate := float(group["lr"]) * (1 - settings["dampening"] if mu else 1)):
        return _MAX_STIFFNESS
    return min(limit / rate - float(settings["weight_decay"]), _MAX_STIFFNESS)


class _StepHooks:
    """The hooks before and after an attached optimizer's step."""

    def __init__(self, may_nest: bool) -> None:
        # torch runs the hooks again where `step` calls `super().step()`. The penalty counts once.
        self._may_nest, self.in_step = may_nest, False
        self._table = Table("PenaltyGrad", TERM_STREAMS)
        self._maxima: list[float] = []  # each group's largest importance
        self._maxima_key: Any = None  # the penalty's revision and the groups' sizes at that time
        self._temporary_grads: list[Tensor] = []  # parameters whose `.grad` was None

    @uncompiled
    def before_step(self, optimizer: PenalizedOptimizer, args: Any, kwargs: Any) -> Any:
        if self.in_step or (penalty := optimizer.penalty) is None:
            return None
        if is_state_init_step(optimizer):
            optimizer.step_terms()  # this counts as a step, though the penalty is left out
            return None
        self.in_step = self._may_nest
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._add_gradient(optimizer, penalty)

        def with_penalty() -> Any:
            loss = closure()
            self._add_gradient(optimizer, penalty)
            # A line search needs the value that belongs to the gradient.
            return loss + penalty.value() if isinstance(optimizer, torch.optim.LBFGS) else loss

        if len(args) > 1:
            return (args[0], with_penalty, *args[2:]), kwargs
        return args, {**kwargs, "closure": with_penalty}

    def after_step(self, *_: Any) -> None:
        self.in_step = False
        while self._temporary_grads:
            self._temporary_grads.pop().grad = None

    def _add_gradient(self, optimizer: PenalizedOptimizer, penalty: PenaltyLike) -> None:
        groups, terms = optimizer.param_groups, optimizer.step_terms()
        self._check_stability(optimizer, penalty, terms)
        # GradScaler leaves the unscaling to torch's fused optimizers.
        scale = getattr(optimizer, "grad_scale", None)
        if scale is not None and any(p.dtype == torch.float16 and p.requires_grad for p in terms):
            raise ValueError(
                "a scaled penalty could overflow float16 gradients after GradScaler has "
                "checked them; use lk.SGD or lk.AdamW, which add it in float32"
            )
        work = self._table.collect_work(groups, (terms,), penalty.prepare_rows)
        self._temporary_grads += work.params_with_new_grad
        settings = [{"maximize": bool(group.get("maximize"))} for group in groups]
        work.run("PenaltyGrad", settings, penalty.step_strength(), penalty.backend, scale)
        penalty.add_low_rank_gradients(groups, scale)

    def _check_stability(
        self, optimizer: PenalizedOptimizer, penalty: PenaltyLike, terms: Terms
    ) -> None:
        """Raises if the step would diverge. Under a Budget, it has the strength capped instead."""
        groups, has_budget = optimizer.param_groups, penalty.usage.budget_steps is not None
        key = penalty.revision, [len(group["params"]) for group in groups]
        changes_each_step = optimizer.needs_curvature_bound and penalty.has_kronecker_terms()
        if key != self._maxima_key or changes_each_step:
            self._maxima = [_max_importance(penalty, terms, group["params"]) for group in groups]
            self._maxima_key = key
        for group, largest in zip(groups, self._maxima, strict=True):
            limit = _max_stable_stiffness(optimizer, group) * (_BUDGET_MARGIN if has_budget else 1)
            if 2 * penalty.strength * largest >= limit:  # the stiffest weights may be frozen
                largest = _max_importance(
                    penalty, terms, [p for p in group["params"] if p.requires_grad]
                )
            if not (stiffness := 2 * penalty.strength * largest) or stiffness < limit:
                continue
            if not has_budget:
                raise RuntimeError(
                    f"{type(optimizer).__name__} would diverge: 2 * strength * importance reaches "
                    f"{stiffness:.3g}, and its limit is {limit:.3g}. "
                    "Use lk.SGD or lk.AdamW, which are stable at any strength"
                )
            penalty.cap_strength(penalty.strength * (max(limit, 0) / stiffness * 0.999))
