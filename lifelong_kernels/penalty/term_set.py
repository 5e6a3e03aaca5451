"""Keeps each term with its parameter or layer while the model changes."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._compat.modules import MEMBER_KEYS
from .._native import buffers
from .._native.extension import _C
from .._native.table import StateEntry
from .diagonal import DiagonalTerms, in_model_order
from .kronecker import KroneckerTerms
from .low_rank import LowRankTerms
from .names import Names
from .replacements import replacement_params


class TermSet:
    """A penalty's terms, for the model as it was at one moment. A change makes a new TermSet.

    Attributes:
        diagonal, low_rank: The terms of parameters. A low-rank term's floor is a diagonal term.
        kronecker: The term of each LoRA layer.
        entries: For a Table: the diagonal terms, and an empty entry for any other low-rank term.
        lost: The terms, of any kind, whose parameter or layer is gone.
    """

    def __init__(
        self,
        diagonal: DiagonalTerms,
        low_rank: LowRankTerms,
        kronecker: KroneckerTerms,
        lost: Iterable[Any] = (),
    ) -> None:
        self.diagonal, self.kronecker, self.lost = diagonal, kronecker, [*lost]
        self.low_rank = low_rank
        self.entries: Any = {param: StateEntry() for param in low_rank} | diagonal
        self.params_by_name = {term.location.name: param for param, term in diagonal.items()}
        self.groups = [{"params": [*self.entries], "maximize": False}]  # as a Table takes them
        self.diagonal_groups = [{"params": [*diagonal]}]
        # Walking the model at each step is slow, so only the modules above a term are watched.
        paths = (path for term in self._all() for path in term.location.paths)
        self._watched = [*map(vars, dict.fromkeys(module for path in paths for module, _ in path))]
        self._watcher: Any = _C.DictWatcher()
        self._watcher.changed(self._watched, MEMBER_KEYS)
        self._stale = bool(self.lost)  # a lost parameter may come back

    def is_stale(self) -> bool:
        """Whether a module or parameter on the way to any term may have been replaced."""
        self._stale = self._stale or self._watcher.changed(self._watched, MEMBER_KEYS)
        return self._stale

    def relocated(self, names: Names) -> "TermSet":
        """These terms, under the parameters and layers that the model has now."""
        diagonal, missing = _relocated(self.diagonal, names)
        low_rank, missing_low_rank = _relocated(self.low_rank, names)
        lost: list[Any] = [*missing, *missing_low_rank]
        for layer, layer_term in self.kronecker.items():
            if layer in names.modules:
                layer_term.location = names.modules[layer]
            else:
                lost.append(layer_term)
        return TermSet(diagonal, low_rank, self.kronecker, lost)

    def by_name(self) -> dict[str, Any]:
        """Lost terms come first and keep their names. A term whose name is taken gets a `'`.

        A parameter with both kinds of term is listed with the low-rank one.
        """
        named: dict[str, Any] = {}
        listed = *self.lost, *(self.diagonal | self.low_rank).values(), *self.kronecker.values()
        for term in {id(term): term for term in listed}.values():
            name = term.location.name
            while name in named:
                name += "'"
            named[name] = term
        return named

    def without(self, terms: Iterable[Any]) -> "TermSet":
        dropped = {*map(id, terms)}
        dropped |= {id(self.diagonal.get(p)) for p, t in self.low_rank.items() if id(t) in dropped}
        return TermSet(
            {param: term for param, term in self.diagonal.items() if id(term) not in dropped},
            {param: term for param, term in self.low_rank.items() if id(term) not in dropped},
            {layer: term for layer, term in self.kronecker.items() if id(term) not in dropped},
            [term for term in self.lost if id(term) not in dropped],
        )

    def _all(self) -> list[Any]:
        return [*self.diagonal.values(), *self.low_rank.values(), *self.kronecker.values()]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_watched": [], "_watcher": None, "_stale": True}


def _relocated(terms: dict[Tensor, Any], names: Names) -> tuple[dict[Tensor, Any], list[Any]]:
    """Parameters' terms under the parameters that the model has now, and those that are lost."""
    found, missing, taken = {}, {}, {*terms}
    for param, term in terms.items():
        params = replacement_params(param, term.location, names, taken)
        if not params or not all(buffers.fits_in(term.shape, p.shape) for p in params):
            missing[param] = term
            continue
        taken.update(params)
        found[params[0]] = term
        found |= {other: term.duplicate() for other in params[1:]}  # as after untying a weight
    return in_model_order(found, names) | missing, [*missing.values()]
