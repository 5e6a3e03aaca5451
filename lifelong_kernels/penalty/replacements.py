"""Decides which parameters a diagonal term belongs to, after the model has changed.

A term follows its Parameter object, and failing that its attribute in the same module. Any other
parameter gets the term only if it is in the old one's place and starts with the old one's values.
docs/interface.md lists the cases.
"""

from collections.abc import Container, Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn

from .._compat.modules import module_members, strip_wrappers
from .._native import buffers
from ..distributed import sharding
from .names import Location, Names, Path

# For `modules_to_save`, PEFT freezes the original module and trains a copy for each adapter.
_ORIGINAL, _COPIES = "original_module", "modules_to_save"
_PARAMETRIZED = "parametrizations"  # the child in which torch keeps a parametrized weight


def replacement_params(
    param: Tensor, location: Location, names: Names, protected: Container[Tensor]
) -> list[Tensor]:
    """The parameters that get the term of `param`, which was at `location`. Empty if it is lost."""
    found = {param} & names.locations.keys()
    for path in location.paths:
        for other, in_new_module in _params_now_at(path, names):
            # An equal path does not prove a replacement if the old Parameter is still in the model,
            # or if the new one is tied to more weights.
            tied = len(names.locations[other].paths) > len(location.paths)
            certain = not (in_new_module or param in names.locations or tied)
            if other not in protected and (certain or _starts_with(other, param)):
                found.add(other)

    for candidate in [*found]:
        paths = names.locations[candidate].paths
        copies = {copy for path in paths for copy in _peft_copies(path) if copy not in protected}
        equal_copies = {copy for copy in copies if _starts_with(copy, candidate)}
        newly_copied = _count(paths, _ORIGINAL) > _count(location.paths, _ORIGINAL)
        parametrized = _count(paths, _PARAMETRIZED) > _count(location.paths, _PARAMETRIZED)
        if newly_copied and equal_copies != copies:
            return []
        if parametrized and any(map(_changes_coordinates, paths)):
            return []
        found |= equal_copies
        if newly_copied and equal_copies and _count(paths, _ORIGINAL) == len(paths):
            found.remove(candidate)  # only the copies are used now
    return sorted(found, key=lambda each: (each is not param, names.locations[each].name))


def _count(paths: list[Path], wanted: str) -> int:
    return sum(key == wanted for path in paths for _, key in path)


def _params_now_at(path: Path, names: Names) -> Iterator[tuple[Tensor, bool]]:
    """The parameters where `path` used to lead, and whether each is in another module object."""
    owner, attribute = path[-1]
    if owner in names.modules:
        children, params = module_members(owner)
        found = [params.get(attribute), params.get(f"{attribute}_orig")]  # pruning renames it
        if _PARAMETRIZED in children and attribute in children[_PARAMETRIZED]:
            found.append(getattr(children[_PARAMETRIZED][attribute], "original", None))
        yield from ((param, False) for param in found if param is not None)
    for depth, ((parent, key), (child, _)) in enumerate(pairwise(path), 1):
        siblings = module_members(parent)[0]
        module = siblings.get(key) if parent in names.modules else None
        if module is None or module is child or (key.isdigit() and child in siblings.values()):
            continue  # nothing has replaced the child, or a list has only shifted
        prefix = strip_wrappers("".join(f"{key}." for _, key in path[depth:-1]))
        new, old = _params_without_peft(module), owner.named_parameters(recurse=False)
        if (param := new.get(prefix + attribute)) is None:
            continue
        # Any two new biases are equal, so a constant counts only if its whole module was copied.
        if not _is_constant(param) or all(_starts_with(new.get(prefix + k), p) for k, p in old):
            yield param, True


def _params_without_peft(module: nn.Module) -> dict[str, Tensor]:
    """A module's parameters, by the names that they would have without PEFT's wrappers."""
    named = module.named_parameters(remove_duplicate=False)
    return {strip_wrappers(name, "base_layer", _ORIGINAL): param for name, param in named}


def _peft_copies(path: Path) -> Iterator[Tensor]:
    """Each adapter's copy of the parameter that `path` leads to."""
    for depth, (module, key) in enumerate(path, 1):
        if key in (_ORIGINAL, _COPIES) and {_ORIGINAL, _COPIES} <= module_members(module)[0].keys():
            name = ".".join(key for _, key in path[depth + (key == _COPIES) :])
            yield from (copy.get_parameter(name) for copy in getattr(module, _COPIES).values())


def _changes_coordinates(path: Path) -> bool:
    """Whether a parametrization's `right_inverse` has rewritten the Parameter's values."""
    chain = path[-1][0]
    return isinstance(chain, nn.utils.parametrize.ParametrizationList) and any(
        hasattr(each, "right_inverse") and "SpectralNorm" not in type(each).__name__
        for each in chain
    )


def _has_values(param: Tensor) -> bool:
    return not (nn.parameter.is_lazy(param) or param.is_meta)


@torch.no_grad()
def _is_constant(param: Tensor) -> bool:
    if not _has_values(param):
        return True
    values = sharding.full_tensor(param).flatten()
    return bool((values == values[:1]).all())


@torch.no_grad()
def _starts_with(new: Tensor | None, old: Tensor) -> bool:
    """Whether `new` holds the values of `old`, followed by any rows or columns that were added."""
    if new is None or not (_has_values(new) and _has_values(old)):
        return False
    if not buffers.fits_in(old.shape, new.shape):
        return False
    start = sharding.full_tensor(new)[tuple(map(slice, old.shape))]
    return torch.equal(start, sharding.full_tensor(old).to(start))
