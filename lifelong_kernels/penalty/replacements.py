"""Which parameters a term belongs to, after the model has changed.

A term follows its Parameter, and failing that its slot in its module. Any other parameter inherits
it only by standing in the old one's place and carrying the old values on.
"""

from collections.abc import Container, Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn

from .._compat.modules import module_members
from .._native import buffers
from ..distributed import sharding
from .names import Names, Path, Place

_ORIGINAL, _COPIES = "original_module", "modules_to_save"  # PEFT freezes one, and trains the others


def heirs(param: Tensor, place: Place, names: Names, protected: Container[Tensor]) -> list[Tensor]:
    """Those that take on the term of `param`, which lay at `place`. None, if it is lost."""
    found = {param} & names.places.keys()
    for path in place.paths:
        for other, elsewhere in _successors(path, names):
            # Beside the old Parameter, or tied to other weights, it could be anything.
            shared = param in names.places or len(names.places[other].paths) > len(place.paths)
            certain = not (elsewhere or shared)
            if other not in protected and (certain or _carries(other, param)):
                found.add(other)

    for heir in [*found]:
        paths = names.places[heir].paths
        copies = {copy for path in paths for copy in _peft_copies(path) if copy not in protected}
        faithful = {copy for copy in copies if _carries(copy, heir)}
        wrapped = _count(paths, _ORIGINAL) > _count(place.paths, _ORIGINAL)
        rewritten = _count(paths, "parametrizations") > _count(place.paths, "parametrizations")
        if (wrapped and faithful != copies) or (rewritten and any(map(_is_rewritten, paths))):
            return []
        found |= faithful
        if wrapped and faithful and _count(paths, _ORIGINAL) == len(paths):
            found.remove(heir)  # nothing uses it any more
    return sorted(found, key=lambda heir: (heir is not param, names.places[heir].name))


def _count(paths: list[Path], key: str) -> int:
    return sum(key == own for path in paths for _, own in path)


def _successors(path: Path, names: Names) -> Iterator[tuple[Tensor, bool]]:
    """What lies where `path` led, and whether it is in another module."""
    owner, slot = path[-1]
    if owner in names.modules:
        children, params = module_members(owner)
        occupants = [params.get(slot), params.get(f"{slot}_orig")]  # as pruning renames it
        if "parametrizations" in children and slot in children["parametrizations"]:
            occupants.append(getattr(children["parametrizations"][slot], "original", None))
        yield from ((occupant, False) for occupant in occupants if occupant is not None)
    for depth, ((parent, key), (child, _)) in enumerate(pairwise(path), 1):
        siblings = module_members(parent)[0]
        module = siblings.get(key) if parent in names.modules else None
        if module is None or module is child or (key.isdigit() and child in siblings.values()):
            continue  # nothing has replaced it, or a list has only shifted
        prefix = sharding.strip_wrappers("".join(f"{key}." for _, key in path[depth:-1]))
        new, old = _parameters(module), dict(owner.named_parameters(recurse=False))
        if (occupant := new.get(prefix + slot)) is None:
            continue
        # Any two fresh biases are equal, so a constant counts only if its whole module is copied.
        if not _is_constant(occupant) or all(
            _carries(new.get(prefix + k), p) for k, p in old.items()
        ):
            yield occupant, True


def _parameters(module: nn.Module) -> dict[str, Tensor]:
    """By the names that they would have without PEFT."""
    named = module.named_parameters(remove_duplicate=False)
    return {sharding.strip_wrappers(name, "base_layer", _ORIGINAL): param for name, param in named}


def _peft_copies(path: Path) -> Iterator[Tensor]:
    """Each adapter's own copy of the parameter that `path` leads to."""
    for depth, (module, key) in enumerate(path, 1):
        if key in (_ORIGINAL, _COPIES) and {_ORIGINAL, _COPIES} <= {
            *module_members(module)[0].keys()
        }:
            name = ".".join(key for _, key in path[depth + (key == _COPIES) :])
            yield from (copy.get_parameter(name) for copy in getattr(module, _COPIES).values())


def _is_rewritten(path: Path) -> bool:
    """A parametrization's `right_inverse` puts the Parameter into other coordinates."""
    chain = path[-1][0]
    return isinstance(chain, nn.utils.parametrize.ParametrizationList) and any(
        hasattr(each, "right_inverse") and "SpectralNorm" not in type(each).__name__
        for each in chain
    )


def _has_values(param: Tensor) -> bool:
    return not (nn.parameter.is_lazy(param) or param.is_meta)


@torch.no_grad()
def _is_constant(param: Tensor) -> bool:
    values = sharding.full_tensor(param).flatten() if _has_values(param) else torch.empty(0)
    return bool((values == values[:1]).all())


@torch.no_grad()
def _carries(new: Tensor | None, old: Tensor) -> bool:
    """Whether `new` starts with the values of `old`."""
    if new is None or not (
        _has_values(new) and _has_values(old) and buffers.fits_in(old.shape, new.shape)
    ):
        return False
    start = sharding.full_tensor(new)[tuple(map(slice, old.shape))]
    return torch.equal(start, sharding.full_tensor(old).to(start))
