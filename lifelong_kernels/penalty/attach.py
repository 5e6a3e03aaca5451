"""A penalty on an optimizer that knows nothing of it, through the optimizer's hooks."""

import sys
from collections.abc import Callable
from functools import cache
from traceback import walk_stack
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import shards
from . import saving
from .evaluator import Evaluator
from .terms import Bound, by_home
from .watch import Watch

if TYPE_CHECKING:
    from .core import Penalty

_HOOK_RUNNER = Optimizer.profile_hook_step(print).__code__


def attach(penalty: "Penalty", optimizer: Any) -> None:
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer  # accelerate's and Lightning's wrappers
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    penalty.claim(optimizer)
    if getattr(optimizer, "fuses_penalty", False):
        return
    optimizer.__getstate__ = _refuse_to_copy  # type: ignore[method-assign]
    hooks = _Hooks(penalty)
    optimizer.register_step_pre_hook(hooks.before_step)
    optimizer.register_step_post_hook(hooks.after_step)
    optimizer.register_state_dict_post_hook(hooks.after_saving)
    optimizer.register_load_state_dict_pre_hook(hooks.before_loading)
    optimizer.register_load_state_dict_post_hook(hooks.after_loading)


def _refuse_to_copy() -> dict[str, Any]:
    raise TypeError("a copy of this optimizer would lose its attached penalty; use state_dict()")


@cache
def _overrides_step(kind: Any) -> bool:
    return sum("step" in vars(base) for base in kind.__mro__) > 2  # Optimizer has one too


def _is_inner_step(optimizer: Optimizer) -> bool:
    """torch runs the hooks a second time where a subclass's `step` calls `super().step()`."""
    if not _overrides_step(cast(Any, type(optimizer))):
        return False
    frames = (frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code is _HOOK_RUNNER)
    return sum(frame.f_locals.get("self") is optimizer for frame in frames) > 1


def _peak(bound: list[Bound]) -> float:
    """The largest importance, over all ranks."""
    peak = 0.0
    for home, entries in by_home(bound):
        parts = [shards.local(entry.importance).real for entry in entries]
        peaks = [part.max().double() for part in parts if part.numel()]
        own = torch.stack([torch.zeros((), dtype=torch.float64, device=home.device), *peaks]).max()
        peak = max(peak, home.reduce(own, "MAX").item())
    return peak


def _check_stability(group: dict[str, Any], stiffness: float) -> None:
    if getattr(group["lr"], "is_cuda", False) and torch.cuda.is_current_stream_capturing():
        return  # it cannot be read now; the warm-up steps have checked it
    mu, product = group["momentum"], float(group["lr"]) * (stiffness + float(group["weight_decay"]))
    limit = 2 * (1 + mu) / (1 + 2 * mu) if group["nesterov"] else 2 * (1 + mu)
    if product * (1 - group["dampening"] if mu else 1) >= limit:
        raise RuntimeError(
            f"torch.optim.SGD would diverge: lr * 2 * strength * importance reaches {product:.3g}, "
            f"and its limit is {limit:.3g}. Use lk.SGD, which is stable at any strength"
        )


class _Hooks:
    def __init__(self, penalty: "Penalty") -> None:
        self.penalty = penalty
        self._watch = Watch()
        self._evaluators: dict[bool, Evaluator] = {}  # by the groups' `maximize`
        self._peaks: list[float] = []  # for each group of a stock SGD
        self._lent: list[Tensor] = []  # parameters that have a gradient for this step only
        self._commit: saving.Commit | None = None

    def _refresh(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        params = [param for group in groups for param in group["params"]]
        signs = [(len(group["params"]), group.get("maximize")) for group in groups]
        if self._watch.unchanged(params, (signs, self.penalty.version)):
            return
        bound = self.penalty.bind_for(params)
        own = [[bound[p] for p in g["params"] if p in bound and p.requires_grad] for g in groups]
        by_sign: dict[bool, list[Bound]] = {}
        for group, entries in zip(groups, own, strict=True):
            by_sign.setdefault(bool(group.get("maximize")), []).extend(entries)
        self._evaluators = {
            sign: Evaluator(entries, self.penalty.backend) for sign, entries in by_sign.items()
        }
        self._peaks = list(map(_peak, own)) if isinstance(optimizer, torch.optim.SGD) else []
        self._watch.remember(params, (signs, self.penalty.version))

    def _add(self, optimizer: Optimizer) -> None:
        # GradScaler leaves the unscaling to torch's fused optimizers.
        scale = getattr(optimizer, "grad_scale", None)
        for maximize, evaluator in self._evaluators.items():
            self._lent += evaluator.add_gradient(self.penalty.strength, scale, maximize)

    def _penalized(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        def penalized() -> Any:
            loss = closure()
            self._add(optimizer)
            # A line search needs the value that belongs to the gradient.
            return loss + self.penalty.value() if isinstance(optimizer, torch.optim.LBFGS) else loss

        return penalized

    @torch._disable_dynamo
    def before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if _is_inner_step(optimizer) or saving.is_priming_step(optimizer):
            return None
        self._refresh(optimizer)
        for group, peak in zip(optimizer.param_groups, self._peaks, strict=False):
            if peak:
                _check_stability(group, 2 * self.penalty.strength * peak)
        if kwargs.get("closure") is not None:
            return args, {**kwargs, "closure": self._penalized(optimizer, kwargs["closure"])}
        if len(args) > 1 and args[1] is not None:
            return (args[0], self._penalized(optimizer, args[1]), *args[2:]), kwargs
        self._add(optimizer)
        return None

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        while self._lent and not _is_inner_step(optimizer):
            self._lent.pop().grad = None

    def after_saving(self, optimizer: Optimizer, packed: dict[str, Any]) -> None:
        saving.embed(self.penalty, optimizer, packed)

    def before_loading(self, optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
        rest, self._commit = saving.extract(self.penalty, optimizer, packed)
        return rest

    def after_loading(self, optimizer: Optimizer) -> None:
        commit, self._commit = self._commit, None
        if commit:
            commit()
