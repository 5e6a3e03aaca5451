"""The penalty inside any optimizer's saved state.

docs/checkpoints.md has the format, and the habits of other loaders that shape it.
"""

import json
from collections.abc import Callable, Container, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any

import torch.distributed as dist
from torch import Tensor, uint8

from .._compat import dcp
from .._native import buffers, quantization
from ..distributed import sharding
from ..optim.penalized import Packed, Protected, numbered
from ..penalty import BasePenalty
from ..penalty.diagonal import STREAMS, specs_for
from ..penalty.kronecker import KEYS
from ..penalty.names import Names
from ..penalty.saving import FORMAT, check_format

FORMAT_KEY, _WITH_PENALTY = "lifelong_format", " with a penalty"


class _PickledOnHost(Tensor):
    """A tuple is pickled whole, and every rank would unpickle CUDA tensors onto the same card."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.as_subclass(Tensor).clone()


def _names(optimizer: Protected, penalty: BasePenalty) -> list[str | None]:
    places = Names(penalty.model).places
    params = (param for group in optimizer.param_groups for param in group["params"])
    return [place.name if (place := places.get(param)) else None for param in params]


def embed(optimizer: Protected, packed: Packed, riders: Container[Any], ids: list[int]) -> None:
    """Puts the penalty into a state dict that the optimizer has just made."""
    if (penalty := optimizer.saved_penalty) is None:
        return
    header, names = penalty.pack(), _names(optimizer, penalty)
    tensors = {key: header.pop(key) for key in STREAMS}
    wanted = {}
    for (key, param), name in zip(numbered(optimizer, packed), names, strict=True):
        if name is not None and key in riders and key not in wanted:
            held = {stream: own.pop(name) for stream, own in tensors.items() if name in own}
            wanted[key] = specs_for(param, held, penalty.compact)
    guard = dcp.guard()
    for key, entry in zip(wanted, buffers.reuse_or_allocate([*wanted.values()]), strict=True):
        entry = {stream: quantization.map_tensors(guard, value) for stream, value in entry.items()}
        packed["state"][key] = {**packed["state"].get(key, {}), **entry}
    manifest = {key: header.pop(key) for key in ("format", "constants")}
    whose, layers = [*tensors["anchor"]], header.pop("kronecker", {})
    stored = (own[name] for name in whose for own in tensors.values())
    others = [sharding.full_tensor(t) for value in stored for t in quantization.tensors_of(value)]
    others += [part[key] for own in layers.values() for part in own["parts"] for key in KEYS]
    header["others"] = tuple(
        t.as_subclass(_PickledOnHost) if t.is_cuda and riders else t for t in others
    )
    floors = {
        name: {**own, "parts": [part["floor"] for part in own["parts"]]}
        for name, own in layers.items()
    }
    manifest |= {"names": names, "ids": ids, "whose": whose, "kronecker": floors}
    header["constants"] = json.dumps(manifest, default=Tensor.tolist)
    first = packed["param_groups"][0]
    if manifest["constants"]:
        header["format"] = ()  # a key that an empty penalty lacks, so that loading one fails
        if FORMAT_KEY in first:
            first[FORMAT_KEY] = f"{FORMAT}{_WITH_PENALTY}"
    first.pop("penalty", None)
    first["penalty"] = header  # last; see _is_stale


def extract(optimizer: Protected, packed: Packed) -> tuple[Packed, list[int], Callable[[], None]]:
    """Undoes `embed`. Returns the rest, the rows' ids, and what puts the penalty in place."""
    keys, penalty = [key for key, _ in numbered(optimizer, packed)], optimizer.saved_penalty
    first, state = packed["param_groups"][0], dict(packed["state"])
    groups = [{**group} for group in packed["param_groups"]]
    sharded = any(
        sharding.is_sharded(p) for group in optimizer.param_groups for p in group["params"]
    )
    groups[0].pop("penalty", None)
    if _is_marked(first):
        groups[0][FORMAT_KEY] = FORMAT
    header, names, ids = _read_header(first, sharded), list[Any](), list[int]()
    if header and penalty:
        names, ids = _match_by_name(state, groups, _names(optimizer, penalty), header)
    held: dict[str, dict[Any, Any]] = {stream: {} for stream in STREAMS}
    for name, *tensors in header.get("others", ()):
        for own, tensor in zip(held.values(), tensors, strict=False):
            own[name] = tensor
    for index, key in enumerate(keys):
        if header and isinstance(entry := state.get(key), Mapping):
            for stream in STREAMS.keys() & entry.keys() if names else ():
                held[stream].setdefault(names[index], entry[stream])
            state[key] = {field: v for field, v in entry.items() if field not in STREAMS}
    if penalty:
        groups[0]["penalty"] = None
    state = {key: entry for key, entry in state.items() if not _is_blank(entry)}
    rest = {**packed, "state": state, "param_groups": groups}
    return rest, ids, _staged(penalty, first, {**header, **held} if header else {})


def _is_marked(group: Packed) -> bool:
    return str(group.get(FORMAT_KEY)).endswith(_WITH_PENALTY)


def _is_blank(entry: Any) -> bool:
    return isinstance(entry, Mapping) and not entry


def _read_header(group: Packed, sharded: bool) -> Packed:
    """The saved penalty's description in any format, or nothing if there is none."""
    if (header := group.get("penalty")) is None:
        return {}
    if not isinstance(header, Mapping) or "constants" not in header:
        raise ValueError("the saved penalty is incomplete: it has no 'constants'")
    if isinstance(version := header.get("format"), int):
        check_format(version, "penalty")
    if not isinstance(header["constants"], str):
        return {"format": 1, **header}
    header = {**header, **json.loads(header["constants"])}
    check_format(header["format"], "penalty")
    others = [header.get("others", [])]
    if sharded and not isinstance(others[0], tuple) and (header["whose"] or header["kronecker"]):
        # It was a full state dict, and broadcast_from_rank0 leaves out what the loading side lacks.
        others = [[tensor.as_subclass(_PickledOnHost) for tensor in others[0]]]
        dist.broadcast_object_list(others)
    tensors = (t.as_subclass(Tensor) if type(t) is _PickledOnHost else t for t in others[0])
    values = (
        dict(zip(quantization.KEYS, chain([t], tensors), strict=False)) if t.dtype == uint8 else t
        for t in tensors
    )
    header["others"] = [(name, *islice(values, len(STREAMS))) for name in header["whose"]]
    for own in header["kronecker"].values():
        floors = own["parts"] if header["format"] > 2 else [0.0] * own["parts"]
        own["parts"] = [dict(zip(KEYS, tensors, strict=False), floor=floor) for floor in floors]
    return header


def _match_by_name(
    state: Packed, groups: list[Packed], own: list[str | None], header: Packed
) -> tuple[list[str | None], list[int]]:
    """Moves entries and settings to where their parameters are now. Returns the name and the row
    id that each position's entry then has."""
    keys = [key for group in groups for key in group["params"]]
    saved = header.get("names", own)  # format 1 has only positions
    ids = [*header.get("ids", ()), *range(len(header.get("ids", ())), len(saved))]
    place = {name: index for index, name in enumerate(saved) if name is not None}
    order = [place.get(name, index) for index, name in enumerate(own)]
    by_name = sorted(order) == [*range(len(saved))]
    ids = [ids[index] for index in order] if by_name else []
    if keys and isinstance(keys[0], str):  # torch.distributed.checkpoint has matched them
        return own, ids
    if len(saved) != len(own):
        raise ValueError("the checkpoint's parameters were edited, so its penalty cannot be placed")
    if not by_name:
        return saved, ids
    source = dict(zip(keys, (keys[index] for index in order), strict=True))
    state |= {key: state.pop(old) for key, old in source.items() if old in state}
    settings = {key: group for group in groups for key in group["params"]}
    for index, group in enumerate(groups):
        old, *others = [settings[source[key]] for key in group["params"]] or [group]
        if any(other is not old for other in others):
            raise ValueError(f"the parameters of group {index} were saved in different groups")
        groups[index] = {**old, "params": group["params"]}
    return [saved[index] for index in order], ids


def _is_stale(group: Packed) -> bool:
    """Whether the penalty rode along in an optimizer that did not apply it.

    torch keeps keys that it does not know, and saves each group with "params" last.
    """
    keys = [*group]
    return keys.index("penalty") < keys.index("params")


def _staged(penalty: BasePenalty | None, group: Packed, saved: Packed) -> Callable[[], None]:
    """Checks and copies the saved penalty. Nothing changes until the result is called."""
    full = bool(saved["constants"]) if saved else _is_marked(group)
    if full and not (penalty and saved):
        raise ValueError(
            "the checkpoint carries a penalty, which would be lost; "
            "make the optimizer with penalty=lk.Penalty(model, 0.0) to receive it"
        )
    if not (penalty and saved):
        return lambda: None
    if saved["format"] > 1 and _is_stale(group) and (penalty.terms or not full):
        return lambda: None
    if penalty.terms and not full:
        raise ValueError(
            "the checkpoint's penalty is empty and would erase this one. To reset the optimizer, "
            "make a new one; to roll the penalty back, first call penalty.release(*penalty.terms)"
        )
    return partial(penalty.restore, penalty.unpack(saved))
