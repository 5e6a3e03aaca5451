"""A penalty on an optimizer that knows nothing of it."""

from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._compat.compiler import uncompiled
from .._compat.optimizers import is_priming_step
from .._native.table import StateEntry, Table
from ..checkpoint.optimizer_state import FORMAT_KEY, embed, extract
from ..distributed import sharding
from ..penalty import BasePenalty
from ..penalty.diagonal import STREAMS, importance_of
from .penalized import Packed, Protected

Terms = Mapping[Tensor, StateEntry]
_STIFFEST = 1e20  # the square of a larger pull can overflow an optimizer's state
_MARGIN = 0.5  # of its limit, up to which a Budget may drive an optimizer; nearer, it rings


def adapt(optimizer: Any) -> Protected:
    """Moves `optimizer` to a subclass of its own class, as some load and save without the hooks."""
    if getattr(optimizer, "_overlap_with_ddp", False):
        raise ValueError("with overlap_with_ddp=True the step runs in DDP's hook, past any penalty")
    hooks = _Hooks(nests=sum("step" in vars(base) for base in type(optimizer).__mro__) > 2)
    optimizer.register_step_pre_hook(hooks.before_step)
    optimizer.register_step_post_hook(hooks.after_step)
    optimizer.__class__, optimizer._penalty_hooks = _attached(optimizer.__class__), hooks
    if "step" in vars(optimizer):  # a scheduler has taken the old class's
        optimizer.step = _outermost(optimizer.step, lambda *_: hooks)
    return optimizer


def _outermost(step: Callable[..., Any], hooks_of: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(step)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        hooks_of(*args).inside = False  # which a step that raised has left set
        return step(*args, **kwargs)

    return step if hasattr(step, "__self__") else wrapper


@cache
def _attached(kind: type[Optimizer]) -> type:
    step = _outermost(kind.step, lambda self, *_: self._penalty_hooks)
    return type(kind.__name__, (_Attached, kind), {"step": step, "__module__": kind.__module__})


class _Attached(Protected):
    def riders(self, packed: Packed) -> dict[Any, Tensor]:
        """Its kind would take an entry that holds just a term for a complete one."""
        riders, state = super().riders(packed), packed["state"]
        if not state:
            return riders if self._begun else {}
        return {key: param for key, param in riders.items() if state.get(key)}

    def state_dict(self, *args: Any, **kwargs: Any) -> Packed:
        packed = super().state_dict(*args, **kwargs)
        embed(self, packed, self.riders(packed), [])
        return packed

    def load_state_dict(self, state_dict: Packed, *args: Any, **kwargs: Any) -> None:
        rest, _, commit = extract(self, state_dict)
        for group in rest["param_groups"]:
            group.pop(FORMAT_KEY, None)
        super().load_state_dict(rest, *args, **kwargs)
        commit()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "a copy of this optimizer would lose its attached penalty; use state_dict()"
        )


def _peak(terms: Terms, params: list[Tensor]) -> float:
    """The largest importance of these parameters, over all ranks."""
    params, peak = [param for param in params if param in terms], 0.0
    for home, positions in sharding.by_shard_group(
        terms[param]["anchor"] for param in params
    ).items():
        parts = (sharding.local(importance_of(terms[params[i]])).real for i in positions)
        peaks = [part.max().double() for part in parts if part.numel()]
        own = torch.stack([torch.zeros((), dtype=torch.float64, device=home.device), *peaks]).max()
        peak = max(peak, home.reduce(own, "MAX").item())
    return peak


def _is_sgd(optimizer: Optimizer) -> bool:
    return isinstance(getattr(optimizer, "optim", optimizer), torch.optim.SGD)  # or ZeRO's


def _stiffest(optimizer: Optimizer, group: dict[str, Any]) -> float:
    """The largest `2 * strength * importance` that the group's step is stable under."""
    if not _is_sgd(optimizer):
        return _STIFFEST
    if getattr(group["lr"], "is_cuda", False) and torch.cuda.is_current_stream_capturing():
        return _STIFFEST  # it cannot be read now; the warm-up steps have checked it
    settings = group if "nesterov" in group else {**optimizer.optim.defaults, **group}  # type: ignore[attr-defined]  # ZeRO
    mu = settings["momentum"]
    limit = 2 * (1 + mu) / (1 + 2 * mu) if settings["nesterov"] else 2 * (1 + mu)
    rate = float(group["lr"]) * (1 - settings["dampening"] if mu else 1)
    return min(limit / rate - float(settings["weight_decay"]), _STIFFEST) if rate else _STIFFEST


class _Hooks:
    def __init__(self, nests: bool) -> None:
        self._nests = nests  # torch runs the hooks again where `step` calls `super().step()`
        self.inside = False
        self._table = Table("PenaltyGrad", STREAMS)
        self._peaks: tuple[Any, list[float]] = None, []  # what they were found for, and the groups'
        self._gradless: list[Tensor] = []  # parameters that have a gradient for this step only

    def _check_stability(self, optimizer: Optimizer, penalty: BasePenalty, terms: Terms) -> None:
        groups = optimizer.param_groups
        key = penalty.revision, [len(group["params"]) for group in groups]
        # A Kronecker term's stiffness changes with the weights.
        if key != self._peaks[0] or (terms is not penalty.follow() and _is_sgd(optimizer)):
            self._peaks = key, [_peak(terms, group["params"]) for group in groups]
        for group, peak in zip(groups, self._peaks[1], strict=True):
            limit = _stiffest(optimizer, group) * (1 if penalty.budget_steps is None else _MARGIN)
            if 2 * penalty.strength * peak >= limit:  # unless the stiff ones are frozen
                peak = _peak(terms, [param for param in group["params"] if param.requires_grad])
            if not (stiffness := 2 * penalty.strength * peak) or stiffness < limit:
                continue
            if penalty.budget_steps is None:
                raise RuntimeError(
                    f"{type(optimizer).__name__} would diverge: 2 * strength * importance reaches "
                    f"{stiffness:.3g}, and its limit is {limit:.3g}. "
                    "Use lk.SGD or lk.AdamW, which are stable at any strength"
                )
            penalty.strength *= max(limit, 0) / stiffness * 0.999

    def _add(self, optimizer: Any, penalty: BasePenalty) -> None:
        groups, terms = optimizer.param_groups, optimizer._terms(_is_sgd(optimizer))
        self._check_stability(optimizer, penalty, terms)
        # GradScaler leaves the unscaling to torch's fused optimizers.
        scale = getattr(optimizer, "grad_scale", None)
        if scale is not None and any(
            param.dtype == torch.float16 and param.requires_grad for param in terms
        ):
            raise ValueError(
                "a scaled penalty could overflow float16 gradients after GradScaler has "
                "checked them; use lk.SGD or lk.AdamW, which add it in float32"
            )
        work = self._table.collect_work(groups, (terms,), penalty.prepare)
        self._gradless += work.params_with_new_grad
        settings = [{"maximize": bool(group.get("maximize"))} for group in groups]
        work.run("PenaltyGrad", settings, penalty.step_strength(), penalty.backend, scale)

    @uncompiled
    def before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        penalty, optimizer._begun = optimizer.penalty, True
        if self.inside or penalty is None or is_priming_step(optimizer):
            return None
        self.inside = self._nests
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._add(optimizer, penalty)

        def penalized() -> Any:
            loss = closure()
            self._add(optimizer, penalty)
            # A line search needs the value that belongs to the gradient.
            return loss + penalty.value() if isinstance(optimizer, torch.optim.LBFGS) else loss

        if len(args) > 1:
            return (args[0], penalized, *args[2:]), kwargs
        return args, {**kwargs, "closure": penalized}

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        self.inside = False
        while self._gradless:
            self._gradless.pop().grad = None
