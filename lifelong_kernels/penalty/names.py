"""Where each parameter lies in a model, and its name in files and messages."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._compat import peft
from .._compat.modules import module_members
from ..distributed import sharding

Path = tuple[tuple[nn.Module, str], ...]  # from the root: a module, and the key that leads on
_PREFIXES = ("module.", "base_model.model.")  # DDP's and PEFT's


class Place(NamedTuple):
    name: str  # a tied parameter goes by its first
    paths: list[Path]


class Names:
    """A model as it is now. Names leave out DDP, torch.compile and activation checkpointing."""

    places: dict[Tensor, Place]
    params: dict[str, Tensor]  # under every name
    modules: dict[nn.Module, Place]  # named as in the base model

    def __init__(self, model: nn.Module, known: Mapping[str, Tensor] | None = None) -> None:
        """The walk can take longer than the work, so it waits for a name that is not `known`."""
        self._model, self._known = model, known or {}

    def __getattr__(self, name: str) -> Any:
        if name not in ("places", "params", "modules"):
            raise AttributeError(name)
        sharding.reshard(self._model)
        self.places, self.params, self.modules = {}, {}, {}
        self._visit(sharding.unwrap(self._model), "", ())
        return getattr(self, name)

    def _visit(self, module: nn.Module, prefix: str, path: Path) -> None:
        self.modules.setdefault(module, Place(peft.base_name(prefix)[:-1], [path]))
        children, params = module_members(module)
        for key, param in params.items():
            if param is not None:
                self.params[prefix + key] = param
                place = self.places.setdefault(param, Place(prefix + key, []))
                place.paths.append((*path, (module, key)))
        for key, child in children.items():
            if child is not None:
                inner = prefix if key in sharding.WRAPPERS else f"{prefix}{key}."
                self._visit(child, inner, (*path, (module, key)))

    @cached_property
    def layers(self) -> dict[str, nn.Module]:
        """The innermost module of each name."""
        return {place.name: module for module, place in self.modules.items()}

    def find_layer(self, given: str, argument: str) -> nn.Module:
        if (layer := self.layers.get(peft.base_name(str(given)))) is None:
            raise ValueError(f"{argument} names {given!r}, which is no layer of the model")
        return layer

    def find(self, given: str, argument: str) -> Tensor:
        if given in self._known:
            return self._known[given]
        name = given if given in self.params else sharding.strip_wrappers(str(given))
        while name not in self.params and name.startswith(_PREFIXES):
            name = name.removeprefix(next(filter(name.startswith, _PREFIXES)))
        if name not in self.params:
            hint = "".join(
                f"; did you mean {c!r}?" for c in get_close_matches(name, self.params, 1)
            )
            raise ValueError(
                f"{argument} names {given!r}, which is no parameter of the model{hint}"
            )
        return self.params[name]
