"""Where each parameter lies in a model, and its name in files and messages."""

from difflib import get_close_matches
from typing import NamedTuple

from torch import Tensor, nn

from .. import private, shards

Path = tuple[tuple[nn.Module, str], ...]  # from the root: a module, and the key that leads on
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}
_PREFIXES = ("module.", "base_model.model.")  # DDP's and PEFT's


def without_wrappers(name: str, *others: str) -> str:
    return ".".join(part for part in name.split(".") if part not in (*_WRAPPERS, *others))


class Place(NamedTuple):
    name: str  # a tied parameter goes by its first
    paths: list[Path]


class Names:
    """A model as it is now. Names leave out DDP, torch.compile and activation checkpointing."""

    def __init__(self, model: nn.Module) -> None:
        shards.reshard(model)
        self.places: dict[Tensor, Place] = {}
        self.params: dict[str, Tensor] = {}  # under every name
        self.modules: set[nn.Module] = set()
        self._visit(shards.unwrap(model), "", ())

    def _visit(self, module: nn.Module, prefix: str, path: Path) -> None:
        self.modules.add(module)
        children, params = private.members(module)
        for key, param in params.items():
            if param is not None:
                self.params[prefix + key] = param
                place = self.places.setdefault(param, Place(prefix + key, []))
                place.paths.append((*path, (module, key)))
        for key, child in children.items():
            if child is not None:
                inner = prefix if key in _WRAPPERS else f"{prefix}{key}."
                self._visit(child, inner, (*path, (module, key)))

    def find(self, given: str, argument: str) -> Tensor:
        name = given if given in self.params else without_wrappers(str(given))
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
