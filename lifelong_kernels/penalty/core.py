"""Any number of tasks, folded into one importance and one anchor for each weight."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import buffers, codes, ops, private, shards, table
from ..registry import _C
from ..table import Entry, Table
from . import folding, kronecker, lowrank, saving
from .names import Names
from .summary import Summary, summarize
from .terms import STREAMS, Term, Terms, check_number, is_trained, placed, refitted, slots_for
from .tracker import Tracker


class BasePenalty(Tracker):
    """`lk.Penalty`, but for what concerns optimizers."""

    def __init__(
        self,
        model: nn.Module,
        strength: float,
        *,
        compact: codes.Compact = False,
        backend: str = "auto",
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        super().__init__(model)
        self.strength = strength
        self.compact = codes.check_compact(compact)
        self.backend = ops.check_backend(backend)
        self.tasks = 0  # how many have been consolidated
        self._values = Table("PenaltyValue", STREAMS, STREAMS)
        self._grads, self._folds = Table("PenaltyGrad", STREAMS), Table("Fold", STREAMS)

    @property
    def strength(self) -> float:
        return self._strength

    @strength.setter
    def strength(self, value: float) -> None:
        self._strength = check_number("strength", value, _C.max_strength)

    @torch.no_grad()
    def consolidate(
        self, importance: Mapping[str, Any] | float, *, decay: float = 1.0, online: bool = False
    ) -> None:
        """Adds a task that is anchored at the current weights. It takes effect whole or not at all.

        Args:
            importance: A tensor for each parameter name, or one number for every trainable weight.
                It may have `lk.kronecker`'s factors for each layer too, or instead.
            decay: Scales the earlier tasks.
            online: Moves the earlier tasks' anchor to the current weights too.
        """
        settings = {"decay": check_number("decay", decay, 1e38), "online": online, "uniform": 0.0}
        old, names = self.follow(), Names(self.model, self._named)
        additions: Mapping[Tensor, Tensor | None]
        if isinstance(importance, Mapping):
            additions, factors = folding.read(importance, names)
        else:
            settings["uniform"] = check_number("importance", importance, 1e38)
            additions, factors = dict.fromkeys(filter(is_trained, names.places)), {}
        if not (additions or factors):
            raise ValueError("importance covers no parameter")

        terms, layers = old, self._layers
        if factors or (layers and (decay != 1 or online)):
            layers = kronecker.consolidated(self.model, layers, factors, settings["decay"], online)
            for layer, term in layers.items():
                term.place = names.modules[layer]
        if new := [param for param in additions if param not in old]:
            made = buffers.conform([slots_for(param, {}, self.compact) for param in new])
            terms = placed(old | dict(zip(new, map(Term, made), strict=True)), names)
        others = [p for p in old if p not in additions] if decay != 1 or online else []
        stochastic = bool(self.compact and self.tasks)  # or a small task would be rounded away
        if stochastic:
            self._folds.ids = [(self.tasks << 20) + i & 0xFFFFFFFF for i in range(len(terms))]
        fold = folding.Fold(self._folds, terms, additions, others, self.prepare)
        fold.check(terms, self.backend)

        tasks, kept = self.tasks + 1, 0.0 if online else settings["decay"]
        constants = {id(param): term.constant for param, term in terms.items()}

        def finish() -> None:
            leftovers = fold.run(settings, self.backend, stochastic)
            if new or layers is not self._layers:
                self._hold(terms, layers)
            self.tasks, self.revision = tasks, self.revision + 1
            for params, sums in leftovers:
                for position, leftover in table.each(sums).items():
                    param = params[position]
                    terms[param].constant = kept * constants[id(param)] + leftover
            self._constant = sum(term.constant for term in terms.values())

        try:
            finish()
        except BaseException:
            finish()  # a fold in place cannot be undone, so an interrupted one is completed
            raise

    @private.uncompiled
    def value(self) -> Tensor:
        """The penalty at the current weights: 0-dim, float64, no graph. All ranks must call it."""
        terms = self.follow()
        if self._layers:
            layers = lowrank.value(self.model, self._layers).mul_(self._strength)
            return shards.total([self._diagonal_value(terms), layers]) if terms else layers
        return self._diagonal_value(terms)

    def _diagonal_value(self, terms: Terms) -> Tensor:
        if not terms:
            device = next((p.device for p in self.model.parameters()), None)
            return torch.zeros((), dtype=torch.float64, device=device)
        copies: dict[Tensor, Entry] = {}  # reading converts no term for good

        def prepare(rows: list[tuple[Tensor, int]]) -> None:
            copies.update(refitted(terms, dict(rows), self.compact))

        work = self._values.gather(self._groups, (terms, copies), prepare)
        value = table.total(work.run("PenaltyValue", self._groups, self._strength, self.backend))
        return value.add_(self._strength * self._constant) if self._constant else value

    @private.uncompiled
    def add_to_grads(self) -> None:
        """Adds the penalty's gradient to `.grad`. Call it once a step, after any unscaling."""
        terms = self.pulls()
        groups = self._groups if terms is self._terms else [{"params": [*terms]}]
        work = self._grads.gather(groups, (terms,), self.prepare)
        work.run("PenaltyGrad", self._groups, self._strength, self.backend)

    def summary(self) -> Summary:
        """For each tensor: its share of the importance, the share unprotected, and its drift."""
        return summarize(self._read(), lowrank.sums(self.model, self._layers))

    def state_dict(self) -> dict[str, Any]:
        return saving.pack(self._read(), self._layers, self.strength, self.tasks)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the penalty, strength included. If it raises, nothing has changed."""
        self.restore(self.unpack(state))

    # What follows is for the code that applies the penalty.

    def pulls(self, stiff: bool = False) -> Mapping[Tensor, Entry]:
        """Diagonal terms with the whole penalty's gradient at the current weights, for one step."""
        terms = self.follow()
        if not self._layers:
            return terms

        def own(param: Tensor) -> Entry | None:
            if param in terms:
                self.prepare([(param, 0)])
            return terms.get(param)

        return {**terms, **lowrank.tangents(self.model, self._layers, own, stiff)}

    def prepare(self, rows: Iterable[tuple[Tensor, int]]) -> None:
        """Converts the terms of a table's rows to suit parameters that have moved or grown."""
        for param, tensors in refitted(self._terms, dict(rows), self.compact).items():
            self._terms[param].update(tensors)

    def unpack(self, state: Mapping[str, Any]) -> saving.Unpacked:
        """Checks and copies saved state, for `restore`."""
        return saving.unpack(state, Names(self.model), self._terms, self._layers, self.compact)

    def restore(self, state: saving.Unpacked) -> None:
        self._hold(state.terms, state.layers)
        self.strength, self.tasks = state.strength, state.tasks

    def _read(self) -> list[tuple[Tensor, Term, Mapping[str, Tensor]]]:
        """Each parameter with its term, and that term's tensors in a form that suits it."""
        terms = self.follow()
        copies = refitted(terms, terms, self.compact)
        return [(param, term, copies.get(param, term)) for param, term in terms.items()]

    def __repr__(self) -> str:
        count = len(self._terms) + len(self._layers)
        return f"Penalty(strength={self.strength}, protecting {count} tensors)"
