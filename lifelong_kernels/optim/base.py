"""What all the optimizers share. A subclass names its op, its state and its settings."""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import ops, shards
from ..penalty import Penalty, saving
from ..penalty.terms import check_number, is_frozen
from ..penalty.watch import Watch
from . import checkpoint, plan, state
from .lean import lean_step

Group = dict[str, Any]
_grad = attrgetter("grad")


class FusedOptimizer(torch.optim.Optimizer):
    """Mixed in before a torch optimizer, which contributes its arguments and their checks.

    Args:
        penalty: Its gradient joins each step, after clipping and coupled weight decay.
        max_grad_norm: Clips the task's gradient as `clip_grad_norm_` would, without writing to it.
            The norm before clipping is then in `grad_norm`.
        compact: Keep the state in bfloat16 and no correction term, and round stochastically.
        backend: "auto", "native" or "triton".
    """

    fuses_penalty = True
    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf`

    op: ClassVar[Callable[..., None]]
    moments: ClassVar[tuple[str, ...]]  # the op's state, under torch.optim's keys
    unsupported: ClassVar[tuple[str, ...]] = ("differentiable",)
    required: ClassVar[tuple[str, ...]]  # what marks a saved group as this kind of optimizer's
    required_state: ClassVar[tuple[str, ...]] = ()  # what a saved entry cannot lack

    def needs(self, group: Group) -> state.Needs:
        raise NotImplementedError

    def settings(self, group: Group) -> tuple[Any, ...]:
        """The rule's Settings; see csrc/rules.h."""
        raise NotImplementedError

    def __init__(
        self,
        params: Any,
        *args: Any,
        penalty: Penalty | None = None,
        max_grad_norm: float | None = None,
        compact: bool = False,
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        if penalty is not None and not isinstance(penalty, Penalty):
            raise TypeError(f"penalty must be an lk.Penalty, not {type(penalty).__name__}")
        if max_grad_norm not in (None, torch.inf) and not check_number(
            "max_grad_norm", max_grad_norm
        ):
            raise ValueError("max_grad_norm must be above 0, or None for no clipping")
        self.penalty: Penalty | None = None
        self.max_grad_norm = max_grad_norm
        self.compact = compact
        self.backend = ops.check_backend(backend)
        self._forget()
        super().__init__(params, *args, **kwargs)
        if penalty is not None:
            penalty.claim(self)

    def _forget(self) -> None:
        self.grad_norm: Tensor | None = None
        self._batches: list[plan.Batch] = []
        self._watch = Watch()

    def check_group(self, group: Group) -> None:
        for option in self.unsupported:
            if group.get(option):
                raise ValueError(f"lk.{type(self).__name__} does not support {option}=True")
        check_number("lr", group["lr"])

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self.check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        self.param_groups[-1][checkpoint.FORMAT_KEY] = saving.FORMAT

    @lean_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights, and leaves `.grad` as it is. Returns the closure's loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        priming = saving.is_priming_step(self)
        params = [*chain.from_iterable([group["params"] for group in self.param_groups])]
        grads = [*map(_grad, params)]
        held = self._held()
        if not self._watch.unchanged(params, self._facts(grads, held)):
            members, held = self._enlist(params), self._held()
            self._batches = plan.batches(type(self).op, self.moments, members, held)
            self._watch.remember(params, self._facts(grads, held))
        if self._batches and not priming:
            self._update([batch.select(grads) for batch in self._batches], held)
        return loss

    def _held(self) -> list[Any]:
        """All state, in one list. The plan keeps only places in it, so offloaded state is freed."""
        return [ops.ABSENT] + [value for entry in self.state.values() for value in entry.values()]

    def _facts(self, grads: list[Any], held: list[Any]) -> tuple[Any, ...]:
        """What the plan depends on, besides the parameters."""
        groups = [(len(group["params"]), self.needs(group)) for group in self.param_groups]
        penalty = self.penalty, self.penalty and self.penalty.version
        return [*map(type, grads)], [*map(id, held)], groups, penalty, self.compact

    def _enlist(self, params: list[Tensor]) -> list[plan.Member]:
        """The parameters that take part in this step, with their state made ready."""
        bound = self.penalty.bind_for(params) if self.penalty else {}
        needs = [self.needs(group) for group in self.param_groups]
        groups = [i for i, group in enumerate(self.param_groups) for _ in group["params"]]
        active = {  # by parameter, so that one that is listed twice steps once
            param: position
            for position, param in enumerate(params)
            if not is_frozen(param) and (param.grad is not None or param in bound)
        }
        wanted = [
            state.slots_for(param, needs[groups[position]], self.compact, self.state.get(param, {}))
            for param, position in active.items()
        ]
        members = []
        for (param, position), entry in zip(
            active.items(), state.build(wanted, copy=False), strict=True
        ):
            if entry:
                self.state[param].update(entry)
            if state.CORRECTION not in entry:
                self.state.get(param, {}).pop(state.CORRECTION, None)
            members.append(plan.Member(position, groups[position], param, entry, bound.get(param)))
        return sorted(members, key=attrgetter("position"))

    def _update(self, grads: list[list[Tensor]], held: list[Any]) -> None:
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if self.max_grad_norm is not None:
            scale = self._clip(grads, scale, self.max_grad_norm)
        strength = self.penalty.strength if self.penalty else 0.0
        for batch, own in zip(self._batches, grads, strict=True):
            rows = [self.settings(self.param_groups[index]) for index in batch.groups]
            flags = batch.here(scale), batch.here(found_inf)
            batch.step(held).run(own, rows, strength, *flags, self.compact, self.backend)
            ops.mark_changed(batch.params)

    def _clip(self, grads: list[list[Tensor]], scale: Tensor | None, limit: float) -> Tensor:
        """Clipping is one more factor for the kernel to divide the gradients by."""
        pairs = zip(self._batches, grads, strict=True)
        squares = [batch.squared_norm(own, scale, self.backend) for batch, own in pairs]
        self.grad_norm = shards.total(squares).sqrt_()
        excess = self.grad_norm.add(1e-6).div_(limit).clamp_(min=1)
        return excess if scale is None else excess * scale.to(excess.device).reshape(())

    def state_dict(self) -> dict[str, Any]:
        """torch.optim's format, with the penalty in it."""
        with self.register_state_dict_post_hook(checkpoint.complete, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our checkpoints and torch.optim's. If it raises, nothing has changed."""
        if not isinstance(state_dict, dict):
            raise ValueError(f"this is no saved optimizer: it is a {type(state_dict).__name__}")
        load = checkpoint.Load()
        with (
            self.register_load_state_dict_pre_hook(load.stage),
            self.register_load_state_dict_post_hook(load.commit, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        options = ("penalty", "max_grad_norm", "compact", "backend")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in options}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()
        if (penalty := state.get("penalty")) is not None:
            self.penalty = None
            penalty.claim(self)
