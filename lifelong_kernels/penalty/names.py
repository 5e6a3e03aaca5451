"""Where each parameter is in a model, and its name in files and messages."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._compat import peft
from .._compat.modules import WRAPPERS, module_members, strip_wrappers, unwrap
from ..distributed import sharding

# The way from the root to a parameter or module: each module on it, and the key that is followed.
Path = tuple[tuple[nn.Module, str], ...]
_PREFIXES = ("module.", "base_model.model.")  # DDP's and PEFT's
_ADAPTER_COPY = re.compile(r"modules_to_save\.[^.]+\.")


class Location(NamedTuple):
    name: str  # the first name, if the parameter is tied
    paths: list[Path]


class Names:
    """An index of a model as it is now. Names leave out DDP, torch.compile and checkpoint wrappers.

    Walking the model can take longer than the work that needs a name. So the walk happens on the
    first use of an attribute, and `find` looks in `known` first.
    """

    locations: dict[Tensor, Location]
    params: dict[str, Tensor]  # a tied parameter is under each of its names
    modules: dict[nn.Module, Location]  # named as in the base model, without PEFT's prefix

    def __init__(self, model: nn.Module, known: Mapping[str, Tensor] | None = None) -> None:
        self.model, self._known = model, known or {}

    def __getattr__(self, name: str) -> Any:
        if name not in ("locations", "params", "modules"):
            raise AttributeError(name)
        sharding.reshard(self.model)
        self.locations, self.params, self.modules = {}, {}, {}
        self._visit(unwrap(self.model), "", ())
        return getattr(self, name)

    def _visit(self, module: nn.Module, prefix: str, path: Path) -> None:
        self.modules.setdefault(module, Location(peft.base_name(prefix)[:-1], [path]))
        children, params = module_members(module)
        for key, param in params.items():
            if param is not None:
                self.params[prefix + key] = param
                location = self.locations.setdefault(param, Location(prefix + key, []))
                location.paths.append((*path, (module, key)))
        for key, child in children.items():
            if child is not None:
                inner = prefix if key in WRAPPERS else f"{prefix}{key}."
                self._visit(child, inner, (*path, (module, key)))

    @cached_property
    def layers(self) -> dict[str, nn.Module]:
        """Each module by name. Where a wrapper shares a name, the innermost module has it."""
        return {location.name: module for module, location in self.modules.items()}

    def find_layer(self, given: str, argument: str) -> nn.Module:
        """The module that a user's `argument` calls `given`."""
        if (layer := self.layers.get(peft.base_name(str(given)))) is None:
            raise ValueError(f"{argument} names {given!r}, which is no layer of the model")
        return layer

    def find(self, given: str, argument: str) -> Tensor:
        """The parameter that a user's `argument` calls `given`, with or without a prefix."""
        if given in self._known:
            return self._known[given]
        name = given if given in self.params else strip_wrappers(str(given))
        while name not in self.params and name.startswith(_PREFIXES):
            name = name.removeprefix(next(filter(name.startswith, _PREFIXES)))
        if name in self.params:
            return self.params[name]
        if (merged := _ADAPTER_COPY.sub("", str(given))) != str(
            given
        ):  # the copy has become the module
            return self.find(merged, argument)
        hint = "".join(f"; did you mean {c!r}?" for c in get_close_matches(name, self.params, 1))
        raise ValueError(f"{argument} names {given!r}, which is no parameter of the model{hint}")
