"""`Penalty`: any number of tasks, folded into one importance and one anchor for each weight."""

import gc
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from .. import buffers, ops, shards
from . import attach, saving
from .evaluator import Evaluator
from .names import Names
from .summary import Summary, summarize
from .terms import Bound, Term, by_home, check_number, check_values, local_addition, read_importance
from .watch import ModelWatch

_APPLYING: WeakSet[Any] = WeakSet()  # the optimizers that have a penalty


class Penalty:
    """`strength * sum(importance * (weight - anchor)**2)`, summed over the consolidated tasks.

    Parameters are followed by name, so the model may be moved, wrapped, sharded or grown.

    Args:
        strength: The lambda of the formula, which has no factor 1/2. It can be set at any time.
        compact: Keep importance and anchor in bfloat16.
    """

    def __init__(
        self, model: nn.Module, strength: float, *, compact: bool = False, backend: str = "auto"
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self.model = model
        self.strength = strength
        self.compact = compact
        self.backend = ops.check_backend(backend)
        self.terms: dict[str, Term] = {}
        self.tasks = 0  # how many have been consolidated
        self.version = 0  # changes whenever `terms` do, which tells optimizers to look again
        self._cached: tuple[ModelWatch, Evaluator] | None = None

    @property
    def strength(self) -> float:
        return self._strength

    @strength.setter
    def strength(self, value: float) -> None:
        self._strength = check_number("strength", value)

    @torch.no_grad()
    def consolidate(
        self, importance: Mapping[str, Tensor] | float, *, decay: float = 1.0, online: bool = False
    ) -> None:
        """Adds a task that is anchored at the current weights.

        Args:
            importance: A tensor for each parameter name, or one number for every trainable weight.
            decay: Scales the earlier tasks.
            online: Moves the earlier tasks' anchor to the current weights too.
        """
        decay = check_number("decay", decay)
        names = Names(self.model)
        additions = read_importance(importance, names)
        check_values({f"the parameter {n!r}": names.params[n] for n in additions}, signed=True)
        bound = self.bind(names, add=additions)
        if decay == 1 and not online:
            bound = [entry for entry in bound if entry.name in additions]
        for home, entries in by_home(bound):
            # One call for each tensor, so that a conversion's scratch memory is one tensor's.
            leftovers = [self._fold(e, additions.get(e.name), decay, online) for e in entries]
            for entry, new in zip(
                entries, home.reduce(torch.stack(leftovers)).tolist(), strict=True
            ):
                old = 0.0 if online else decay * self.terms[entry.name].constant
                self.terms[entry.name] = Term(entry.importance, entry.anchor, old + new)
        self.tasks += 1
        self.version += 1

    def _fold(self, entry: Bound, addition: Tensor | None, decay: float, online: bool) -> Tensor:
        param, importance, anchor = map(shards.local, entry[1:])
        added = None if addition is None else local_addition(addition, entry.param)
        options: dict[str, Any] = {"decay": decay, "online": online, "backend": self.backend}
        if self.compact and self.tasks:  # rounded to nearest, a small task would vanish
            options["steps"] = param.new_full((), self.tasks, dtype=torch.float64)
        return ops.fold_(param, added, importance, anchor, **options)

    def release(self, *names: str) -> None:
        """Stops protecting these parameters, such as a head that a new one has replaced."""
        if unknown := [name for name in names if name not in self.terms]:
            raise ValueError(f"the penalty does not protect {unknown[0]!r}")
        self.replace({name: term for name, term in self.terms.items() if name not in names})

    def value(self) -> Tensor:
        """The penalty at the current weights: 0-dim, float64, no graph. All ranks must call it."""
        if not self.terms:
            device = next((p.device for p in self.model.parameters()), None)
            return torch.zeros((), dtype=torch.float64, device=device)
        constant = sum(term.constant for term in self.terms.values())
        return self._evaluator().value(self.strength).add_(self.strength * constant)

    def _evaluator(self) -> Evaluator:
        """Walking the model costs more than a small op, so it is done only after a change."""
        if self._cached is None or not self._cached[0].unchanged((self.version, self.backend)):
            evaluator = Evaluator(self.bind(), self.backend)
            self._cached = ModelWatch(self.model, (self.version, self.backend)), evaluator
        return self._cached[1]

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        """Makes any torch optimizer apply the penalty at each step, and save it with its state."""
        attach.attach(self, optimizer)

    def add_to_grads(self) -> None:
        """Adds the penalty's gradient to `.grad`. Call it once a step, after any unscaling."""
        if self._is_applied():
            gc.collect()  # an optimizer that was dropped may linger in a reference cycle
        if self._is_applied():
            raise RuntimeError("an optimizer applies this penalty already; it would count twice")
        self._evaluator().add_gradient(self.strength)

    def _is_applied(self) -> bool:
        return any(optimizer.penalty is self for optimizer in _APPLYING)

    def summary(self) -> Summary:
        """For each tensor: its share of the importance, the share unprotected, and its drift."""
        return summarize(self.bind())

    def state_dict(self) -> dict[str, Any]:
        return saving.state_dict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the penalty, strength included. If it raises, nothing has changed."""
        saving.stage(self, state)()

    # What follows is for optimizers.

    def claim(self, optimizer: torch.optim.Optimizer) -> None:
        """Records that `optimizer` applies this penalty."""
        if getattr(optimizer, "penalty", None) is not None:
            raise ValueError("this optimizer applies a penalty already")
        _APPLYING.add(optimizer)
        optimizer.penalty = self  # type: ignore[attr-defined]
        # A loader that keeps only the keys that it finds here must keep the saved penalty's.
        optimizer.param_groups[0]["penalty"] = None

    def replace(self, terms: dict[str, Term]) -> None:
        self.terms, self._cached = terms, None
        self.version += 1

    def bind(self, names: Names | None = None, add: Mapping[str, Any] | None = None) -> list[Bound]:
        """Pairs the terms with today's parameters, following any that have moved or grown."""
        params = (names or Names(self.model)).params
        for name, term in self.terms.items():
            if name not in params or not buffers.fits_in(term.anchor.shape, params[name].shape):
                raise ValueError(
                    f"the penalty protects {name!r} of shape {tuple(term.anchor.shape)}, which has "
                    f"shrunk or left the model; call penalty.release({name!r}) if that is meant"
                )
        wanted = [name for name in params if name in self.terms or name in (add or ())]
        old: list[Any] = [self.terms.get(name, (None, None, 0.0)) for name in wanted]
        tensors = buffers.conform(
            [
                self.slot(params[name], held[stream])
                for stream in (0, 1)
                for name, held in zip(wanted, old, strict=True)
            ]
        )
        bound = []
        for name, held, b, anchor in zip(wanted, old, tensors, tensors[len(old) :], strict=False):
            if b is not held[0] or anchor is not held[1]:
                self.terms[name] = Term(b, anchor, held[2])
                self.version += 1
            bound.append(Bound(name, params[name], b, anchor))
        return bound

    def bind_for(self, params: list[Tensor]) -> dict[Tensor, Bound]:
        """`bind`, for an optimizer of `params`, which it must concern."""
        names = Names(self.model)
        bound = {entry.param: entry for entry in self.bind(names)}
        if not any(param in (bound or names.of) for param in params):
            raise ValueError(
                "the penalty protects none of the optimizer's parameters; build both from the same "
                "model, and the optimizer after anything that replaces parameters"
            )
        return bound

    def slot(self, param: Tensor, value: Any = None) -> buffers.Slot:
        return buffers.Slot(param, buffers.state_dtype(param, self.compact), value)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cached": None}

    def __repr__(self) -> str:
        return f"Penalty(strength={self.strength}, protecting {len(self.terms)} tensors)"
