"""Any number of tasks, folded into one importance and one anchor for each weight."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import buffers, ops, private, table
from ..registry import _C
from ..table import Entry, Table
from . import folding, identity, saving
from .names import Names
from .summary import Summary, summarize
from .terms import STREAMS, Term, Terms, check_number, is_trained, lost, placed, refitted, slots_for


class BasePenalty:
    """`lk.Penalty`, but for what concerns optimizers."""

    def __init__(
        self, model: nn.Module, strength: float, *, compact: bool = False, backend: str = "auto"
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self.model = model
        self.strength = strength
        self.compact = compact
        self.backend = ops.check_backend(backend)
        self.tasks = 0  # how many have been consolidated
        self.revision = 0  # changes whenever the terms do
        self._values = Table("PenaltyValue", STREAMS, STREAMS)
        self._grads, self._folds = Table("PenaltyGrad", STREAMS), Table("Fold", STREAMS)
        self._hold({})

    @property
    def strength(self) -> float:
        return self._strength

    @strength.setter
    def strength(self, value: float) -> None:
        self._strength = check_number("strength", value, _C.max_strength)

    @property
    def terms(self) -> dict[str, Term]:
        """By name. A lost term keeps its name until it is released, and any namesake gets a '."""
        self._look()
        named: dict[str, Term] = {}
        for term in {id(term): term for term in (*self._lost, *self._terms.values())}.values():
            name = term.place.name
            while name in named:
                name += "'"
            named[name] = term
        return named

    @property
    def lost(self) -> list[str]:
        """The names of the terms that have lost their parameter."""
        self._watch = _C.Watch()  # which would not notice one that has shrunk in place
        return [*self.terms][: len(self._lost)]

    @torch.no_grad()
    def consolidate(
        self, importance: Mapping[str, Tensor] | float, *, decay: float = 1.0, online: bool = False
    ) -> None:
        """Adds a task that is anchored at the current weights. It takes effect whole or not at all.

        Args:
            importance: A tensor for each parameter name, or one number for every trainable weight.
            decay: Scales the earlier tasks.
            online: Moves the earlier tasks' anchor to the current weights too.
        """
        settings = {"decay": check_number("decay", decay, 1e38), "online": online, "uniform": 0.0}
        old, found = self.follow(), list[Names]()

        def names() -> Names:  # walking the model takes longer than folding small tensors
            found[:] = found or [Names(self.model)]
            return found[0]

        additions: Mapping[Tensor, Tensor | None]
        if isinstance(importance, Mapping):

            def find(name: str) -> Tensor:
                param = self._named.get(name)
                return names().find(name, "importance") if param is None else param

            additions = folding.read(importance, find)
        else:
            settings["uniform"] = check_number("importance", importance, 1e38)
            additions = dict.fromkeys(filter(is_trained, names().places))
        if not additions:
            raise ValueError("importance covers no parameter")

        terms = old
        if new := [param for param in additions if param not in old]:
            made = buffers.conform([slots_for(param, {}, self.compact) for param in new])
            terms = placed(old | dict(zip(new, map(Term, made), strict=True)), names())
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
            if new:
                self._hold(terms)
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

    def release(self, *names: str) -> None:
        """Stops protecting these parameters, such as a head that a new one has replaced."""
        terms = self.terms
        if unknown := {*names} - terms.keys() - Names(self.model).params.keys():
            raise ValueError(f"the penalty does not protect {unknown.pop()!r}")
        released = {id(terms[name]) for name in names if name in terms}
        self._hold(
            {param: term for param, term in self._terms.items() if id(term) not in released},
            [term for term in self._lost if id(term) not in released],
        )

    @private.uncompiled
    def value(self) -> Tensor:
        """The penalty at the current weights: 0-dim, float64, no graph. All ranks must call it."""
        if not (terms := self.follow()):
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
        terms = self.follow()
        work = self._grads.gather(self._groups, (terms,), self.prepare)
        work.run("PenaltyGrad", self._groups, self._strength, self.backend)

    def summary(self) -> Summary:
        """For each tensor: its share of the importance, the share unprotected, and its drift."""
        return summarize(self._read())

    def state_dict(self) -> dict[str, Any]:
        return saving.pack(self._read(), self.strength, self.tasks)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the penalty, strength included. If it raises, nothing has changed."""
        self.restore(self.unpack(state))

    # What follows is for the code that applies the penalty.

    def follow(self) -> Terms:
        """The terms, under today's parameters. It raises if one has lost its parameter."""
        self._look()
        if self._lost:
            raise lost(self._lost)
        return self._terms

    def prepare(self, rows: Iterable[tuple[Tensor, int]]) -> None:
        """Converts the terms of a table's rows to suit parameters that have moved or grown."""
        for param, tensors in refitted(self._terms, dict(rows), self.compact).items():
            self._terms[param].update(tensors)

    def unpack(self, state: Mapping[str, Any]) -> saving.Unpacked:
        """Checks and copies saved state, for `restore`."""
        return saving.unpack(state, Names(self.model), self._terms, self.compact)

    def restore(self, state: saving.Unpacked) -> None:
        self._hold(state.terms)
        self.strength, self.tasks = state.strength, state.tasks

    def _read(self) -> list[tuple[Tensor, Term, Mapping[str, Tensor]]]:
        """Each parameter with its term, and that term's tensors in a form that suits it."""
        terms = self.follow()
        copies = refitted(terms, terms, self.compact)
        return [(param, term, copies.get(param, term)) for param, term in terms.items()]

    def _look(self) -> None:
        if not (self._watch.changed(self._watched, private.MEMBERS) or self._lost):
            return
        names, terms, missing = Names(self.model), {}, []
        taken = set(self._terms)
        for param, term in self._terms.items():
            heirs = identity.heirs(param, term.place, names, taken)
            if not heirs or not all(buffers.fits_in(term.anchor.shape, p.shape) for p in heirs):
                missing.append((param, term))
                continue
            taken.update(heirs)
            terms[heirs[0]] = term
            for heir in heirs[1:]:
                terms[heir] = Term({key: tensor.clone() for key, tensor in term.items()})
                terms[heir].constant = term.constant
        self._hold(placed(terms, names) | dict(missing), [term for _, term in missing])

    def _hold(self, terms: Terms, missing: Iterable[Term] = ()) -> None:
        """Makes these the terms, and watches the way to each of them through the model."""
        paths = (path for term in terms.values() for path in term.place.paths)
        modules = dict.fromkeys(module for path in paths for module, _ in path)
        self._watched = [*map(vars, modules)]
        self._watch = _C.Watch()
        self._watch.changed(self._watched, private.MEMBERS)
        self._terms, self._lost = terms, [*missing]
        self._named = {term.place.name: param for param, term in terms.items()}
        self._groups = [{"params": [*terms], "maximize": False}]
        self._constant = sum(term.constant for term in terms.values())
        self.revision += 1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_watch": None, "_watched": [{}]}  # which reads as a change

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _watch=_C.Watch())

    def __repr__(self) -> str:
        return f"Penalty(strength={self.strength}, protecting {len(self._terms)} tensors)"
