"""Which parameters a term belongs to, after the model has changed.

A term follows its Parameter, and failing that its slot in its module. A new module in the old
one's place inherits it only by carrying the old values on.
"""

from collections.abc import Container
from itertools import pairwise

import torch
from torch import Tensor

from .. import buffers, private, shards
from .names import Names, Path, Place, without_wrappers


def heirs(param: Tensor, place: Place, names: Names, protected: Container[Tensor]) -> list[Tensor]:
    """Those that take on the term of `param`, which lay at `place`. None, if it is lost."""
    found = {param} & names.places.keys()
    for path in place.paths:
        owner, key = path[-1]
        occupant = private.members(owner)[1].get(key) if owner in names.modules else None
        if occupant is None or occupant in protected or occupant in found:
            continue
        # Beside the old Parameter, or tied to other weights, it could be anything.
        doubtful = param in names.places or len(names.places[occupant].paths) > len(place.paths)
        if not doubtful or _carries(occupant, param):
            found.add(occupant)

    for path in place.paths:
        newcomers = _newcomers(path, names)
        wrapped = found & newcomers.keys()
        if found and not wrapped:
            continue  # its module has moved elsewhere, and the term with it
        others = [p for p in newcomers if p not in found and p not in protected]
        copies = [p for p in others if _carries(p, param)]
        trained = [p for p in copies if p.requires_grad]
        # PEFT's modules_to_save freezes the original, and trains a copy that stands in for it.
        if wrapped and not any(p.requires_grad for p in wrapped):
            if trained:
                found -= wrapped
            elif any(p.requires_grad and "modules_to_save" in newcomers[p] for p in others):
                return []
        found.update(trained or copies)
    return sorted(found, key=lambda heir: (heir is not param, names.places[heir].name))


def _newcomers(path: Path, names: Names) -> dict[Tensor, str]:
    """Where another module has taken a place on `path`: its parameters whose names end alike."""
    found = {}
    for depth, ((parent, key), (child, _)) in enumerate(pairwise(path), 1):
        module = private.members(parent)[0].get(key)
        if parent in names.modules and module is not None and module is not child:
            ending = "." + without_wrappers(".".join(key for _, key in path[depth:]))
            for name, param in module.named_parameters(remove_duplicate=False):
                if f".{without_wrappers(name)}".endswith(ending):
                    found[param] = name
    return found


@torch.no_grad()
def _carries(new: Tensor, old: Tensor) -> bool:
    """Whether `new` starts with the values of `old`."""
    if torch.nn.parameter.is_lazy(new) or new.is_meta or old.is_meta:
        return False
    if not buffers.fits_in(old.shape, new.shape):
        return False
    start = shards.whole(new)[tuple(map(slice, old.shape))]
    return torch.equal(start, shards.whole(old).to(start))
