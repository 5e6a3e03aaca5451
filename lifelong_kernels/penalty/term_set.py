"""Keeps each term with its parameter or layer while the model changes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._compat.modules import MEMBER_KEYS
from .._native import buffers, quantization
from .._native.extension import _C
from . import replacements, running_statistics
from .diagonal import Term, Terms, lost, placed
from .kronecker import Layers
from .names import Names


class Tracker:
    """A diagonal term belongs to a parameter, and a Kronecker term to a LoRA layer."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.revision = 0  # changes whenever the terms do
        self.holds_statistics = False
        self._records: running_statistics.Records = {}
        self._hold({}, {})

    @property
    def terms(self) -> dict[str, Any]:
        """By name. A lost term keeps its name until it is released, and any namesake gets a '."""
        self._look()
        named: dict[str, Any] = {}
        for term in {
            id(term): term for term in (*self._lost, *self._terms.values(), *self._layers.values())
        }.values():
            name = term.place.name
            while name in named:
                name += "'"
            named[name] = term
        return named

    @property
    def lost(self) -> list[str]:
        """The names of the terms that have lost their parameter."""
        self._watch = _C.DictWatcher()  # which would not notice one that has shrunk in place
        return [*self.terms][: len(self._lost)]

    def release(self, *names: str) -> None:
        """Stops protecting these parameters, such as a head that a new one has replaced."""
        terms = self.terms
        if unknown := {*names} - terms.keys() - Names(self.model).params.keys():
            raise ValueError(f"the penalty does not protect {unknown.pop()!r}")
        released = {id(terms[name]) for name in names if name in terms}
        self._hold(
            {param: term for param, term in self._terms.items() if id(term) not in released},
            {layer: term for layer, term in self._layers.items() if id(term) not in released},
            [term for term in self._lost if id(term) not in released],
        )

    def hold_statistics(self, hold: bool = True) -> None:
        """From now on, layers with running statistics normalise with the consolidated ones, in
        training mode too. `False` lets them follow the data again."""
        self._look()
        records = self._records
        if hold and not records and (self._terms or self._layers):  # formats 1 and 2 have none
            records = running_statistics.recorded(self.model, Names(self.model))
        if not hold:  # whichever penalty has held them
            running_statistics.let_go(self.model.modules(), self.model.training)
        self._keep(records, bool(hold))

    def _keep(self, records: running_statistics.Records, hold: bool) -> None:
        if self.holds_statistics:
            running_statistics.let_go(self._records, self.model.training)
        self._records, self.holds_statistics = records, hold
        if hold:
            running_statistics.hold(records)

    def follow(self) -> Terms:
        """The terms, under today's parameters. It raises if one has lost its parameter."""
        self._look()
        if self._lost:
            raise lost(self._lost)
        return self._terms

    @property
    def held(self) -> tuple[Terms, Layers]:
        """The terms as they were last followed, with no look at the model."""
        return self._terms, self._layers

    def _look(self) -> None:
        if not (self._watch.changed(self._watched, MEMBER_KEYS) or self._lost):
            return
        names, terms, missing = Names(self.model), {}, []
        taken = set(self._terms)
        for param, term in self._terms.items():
            heirs = replacements.heirs(param, term.place, names, taken)
            if not heirs or not all(buffers.fits_in(term.anchor.shape, p.shape) for p in heirs):
                missing.append((param, term))
                continue
            taken.update(heirs)
            terms[heirs[0]] = term
            for heir in heirs[1:]:
                terms[heir] = Term(
                    {key: quantization.map_tensors(torch.clone, own) for key, own in term.items()}
                )
                terms[heir].constant = term.constant
        gone: list[Any] = [term for _, term in missing]
        for layer, own in self._layers.items():
            if layer in names.modules:
                own.place = names.modules[layer]
            else:
                gone.append(own)
        self._hold(placed(terms, names) | dict(missing), self._layers, gone)
        self._keep(running_statistics.followed(self._records, names), self.holds_statistics)

    def _hold(self, terms: Terms, layers: Layers, missing: Iterable[Any] = ()) -> None:
        """Makes these the terms, and watches the way to each of them through the model."""
        every: list[Any] = [*terms.values(), *layers.values()]
        paths = (path for term in every for path in term.place.paths)
        modules = dict.fromkeys(module for path in paths for module, _ in path)
        self._watched = [*map(vars, modules)]
        self._watch = _C.DictWatcher()
        self._watch.changed(self._watched, MEMBER_KEYS)
        self._terms, self._layers, self._lost = terms, layers, [*missing]
        self._named = {term.place.name: param for param, term in terms.items()}
        self._groups = [{"params": [*terms], "maximize": False}]
        self._constant = sum(term.constant for term in terms.values())
        self.revision += 1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_watch": None, "_watched": [{}]}  # which reads as a change

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _watch=_C.DictWatcher())
