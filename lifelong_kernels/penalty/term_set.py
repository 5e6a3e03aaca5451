"""Keeps each term with its parameter or layer while the model changes."""

from collections.abc import Iterable
from typing import Any

import torch

from .._compat.modules import MEMBER_KEYS
from .._native import buffers, quantization
from .._native.extension import _C
from .diagonal import DiagonalTerm, DiagonalTerms, in_model_order
from .kronecker import KroneckerTerms
from .names import Names
from .replacements import replacement_params


class TermSet:
    """A penalty's terms, for the model as it was at one moment. A change makes a new TermSet.

    Attributes:
        diagonal: The term of each parameter.
        kronecker: The term of each LoRA layer.
        lost: The terms, of either kind, whose parameter or layer is gone.
    """

    def __init__(
        self, diagonal: DiagonalTerms, kronecker: KroneckerTerms, lost: Iterable[Any] = ()
    ) -> None:
        self.diagonal, self.kronecker, self.lost = diagonal, kronecker, [*lost]
        self.params_by_name = {term.location.name: param for param, term in diagonal.items()}
        self.groups = [{"params": [*diagonal], "maximize": False}]  # as a Table takes them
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
        found, missing, taken = {}, {}, {*self.diagonal}
        for param, term in self.diagonal.items():
            params = replacement_params(param, term.location, names, taken)
            if not params or not all(buffers.fits_in(term.anchor.shape, p.shape) for p in params):
                missing[param] = term
                continue
            taken.update(params)
            found[params[0]] = term
            for other in params[1:]:  # as after untying a weight
                copies = {k: quantization.map_tensors(torch.clone, v) for k, v in term.items()}
                found[other] = DiagonalTerm(copies)
                found[other].constant = term.constant
        lost: list[Any] = [*missing.values()]
        for layer, layer_term in self.kronecker.items():
            if layer in names.modules:
                layer_term.location = names.modules[layer]
            else:
                lost.append(layer_term)
        return TermSet(in_model_order(found, names) | missing, self.kronecker, lost)

    def by_name(self) -> dict[str, Any]:
        """Lost terms come first and keep their names. A term whose name is taken gets a `'`."""
        named: dict[str, Any] = {}
        for term in {id(term): term for term in (*self.lost, *self._all())}.values():
            name = term.location.name
            while name in named:
                name += "'"
            named[name] = term
        return named

    def without(self, terms: Iterable[Any]) -> "TermSet":
        dropped = {*map(id, terms)}
        return TermSet(
            {param: term for param, term in self.diagonal.items() if id(term) not in dropped},
            {layer: term for layer, term in self.kronecker.items() if id(term) not in dropped},
            [term for term in self.lost if id(term) not in dropped],
        )

    def _all(self) -> list[Any]:
        return [*self.diagonal.values(), *self.kronecker.values()]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_watched": [], "_watcher": None, "_stale": True}
