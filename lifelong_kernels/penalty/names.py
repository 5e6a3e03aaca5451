"""Parameter names that stay the same under DDP, torch.compile and activation checkpointing."""

from difflib import get_close_matches

from torch import Tensor, nn

from .. import shards

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class Names:
    """A model's parameters as they are now. A tied one goes by its first name."""

    def __init__(self, model: nn.Module) -> None:
        shards.reshard(model)
        self.params: dict[str, Tensor] = {}
        self.of: dict[Tensor, str] = {}
        self._aliases: dict[str, str] = {}
        for raw, param in shards.unwrap(model).named_parameters(remove_duplicate=False):
            name = _without_wrappers(raw)
            first = self._aliases[name] = self.of.setdefault(param, name)
            self.params[first] = param

    def resolve(self, given: str, argument: str) -> str:
        name = _without_wrappers(str(given))
        while name not in self._aliases and name.startswith("module."):
            name = name.removeprefix("module.")
        if name not in self._aliases:
            hint = "".join(
                f"; did you mean {c!r}?" for c in get_close_matches(name, self._aliases, 1)
            )
            raise ValueError(
                f"{argument} names {given!r}, which is no parameter of the model{hint}"
            )
        return self._aliases[name]
