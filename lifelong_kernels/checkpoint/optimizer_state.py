"""Encodes a penalty inside an optimizer's state dict, so that any trainer saves it.

A parameter's importance and anchor go into its entry of "state", where they are sharded like the
moments. All else goes into a header, `param_groups[0]["penalty"]`. Each oddity of the encoding
answers a habit of torch.optim or torch.distributed.checkpoint (DCP):

- DCP loads only the keys that the loading side has, and demands all of them. So every trainable
  parameter saves a term, if only zeros, and the header has a fixed set of keys. A weight with just
  a low-rank term saves no zeros, and `_compat/dcp.py` keeps DCP from demanding them.
- DCP loads a tuple or a string whole, but a full state dict takes tuples apart and merges them with
  the loading side's. So what varies in length is one JSON string and one flat tuple of tensors.
- DCP drops the header if the loading optimizer has no penalty. So the format marker, which every
  one of our optimizers has, tells whether a penalty was saved.
- torch.optim keeps keys that it does not know, and writes "params" last in a group. So a header
  that comes before "params" has passed through an optimizer that did not apply the penalty.

The header's "constants" is that JSON string. It has the state dict's "format" and "constants",
the "names" and rounding seeds ("ids") of the optimizer's parameters, the floors of "kronecker"
terms, all of the "low_rank" terms but their tensors, and the names ("whose") of the diagonal terms
in the header's tuple of tensors ("others").
"""

import json
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import dcp
from .._native import quantization
from ..distributed import sharding
from .migrations import FORMAT, check_format, upgrade_header
from .schema import (
    LOW_RANK_KEYS,
    PART_KEYS,
    TERM_KEYS,
    SavedPenalty,
    from_state_dict,
    has_terms,
    to_state_dict,
)

StateDict = dict[str, Any]
Names = list[str | None]  # of an optimizer's parameters, by position; None outside the model

FORMAT_KEY, HEADER_KEY = "lifelong_format", "penalty"  # in a parameter group
_MARKER_KEY = "low_rank"  # in an entry of "state"
_WITH_PENALTY = " with a penalty"  # follows the number in the format marker


class Decoded(NamedTuple):
    """An optimizer's state dict, taken apart."""

    optimizer_state: StateDict  # torch.optim's part, in the order of the loading optimizer
    rounding_seeds: list[int]  # of its parameters, or empty for the default
    penalty: SavedPenalty | None
    had_terms: bool  # true even if a loader has dropped them
    is_current: bool  # false if an optimizer has carried the penalty along without applying it


class _PickledOnHost(Tensor):
    """Pickles as a CPU tensor. Otherwise every rank would unpickle the header onto one GPU."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.as_subclass(Tensor).clone()


def encode(
    state_dict: StateDict,
    saved: SavedPenalty,
    names: Names,
    rounding_seeds: list[int],
    entry_names: Mapping[Any, str],
    zero_terms: Mapping[str, Mapping[str, Any]],
) -> None:
    """Adds a penalty to a state dict that an optimizer has just made.

    Args:
        entry_names: The keys of "state" whose entries get a term, with their parameters' names.
        zero_terms: Zeros for those of these names that have no term.
    """
    header, guard = to_state_dict(saved), dcp.guard()
    by_key = {key: header.pop(key) for key in TERM_KEYS}
    for index, name in entry_names.items():
        entry = state_dict["state"][index] = {**state_dict["state"].get(index, {})}
        if name not in saved.terms and name in saved.low_rank:
            if not entry:  # DCP demands an entry, even from an optimizer that has no state
                entry[_MARKER_KEY] = dcp.optional(torch.zeros((), device="cpu"))
            continue
        for key, values in by_key.items():
            value = values.pop(name) if name in values else guard(zero_terms[name][key])
            entry[key] = dcp.optional(value)

    # The header takes the remaining terms, such as those of frozen parameters, unsharded.
    whose, layers = [*by_key["anchor"]], header.pop("kronecker", {})
    stored = (by_key[key][name] for name in whose for key in TERM_KEYS)
    others = [sharding.full_tensor(t) for value in stored for t in quantization.tensors_of(value)]
    for layer in layers.values():
        others += [part[key] for part in layer["parts"] for key in PART_KEYS]
        layer["parts"] = [part["floor"] for part in layer["parts"]]
    low_rank = header.pop("low_rank", {})
    for name, term in low_rank.items():
        others += [saved.low_rank[name].tensors[key] for key in LOW_RANK_KEYS]
        del term["tensors"]
    header["others"] = tuple(
        t.as_subclass(_PickledOnHost) if t.is_cuda and entry_names else t for t in others
    )
    manifest = {key: header.pop(key) for key in ("format", "constants")}
    manifest |= {"names": names, "ids": rounding_seeds, "whose": whose, "kronecker": layers}
    manifest["low_rank"] = low_rank
    header["constants"] = json.dumps(manifest, default=Tensor.tolist)

    first_group = state_dict["param_groups"][0]
    if saved.terms or saved.layers or saved.low_rank:
        # Only the key's presence counts: an empty penalty lacks it, so DCP refuses to load one.
        header["format"] = ()
        if FORMAT_KEY in first_group:
            first_group[FORMAT_KEY] = f"{FORMAT}{_WITH_PENALTY}"
    first_group.pop(HEADER_KEY, None)
    first_group[HEADER_KEY] = header  # after "params"


def decode(state_dict: StateDict, names: Names | None, sharded: bool) -> Decoded:
    """Undoes `encode`, for any format. It leaves `state_dict` as it is.

    Args:
        names: Those of the loading optimizer's parameters, or None if it takes no penalty.
        sharded: Whether any of those parameters is sharded.
    """
    state, groups = dict(state_dict["state"]), [{**group} for group in state_dict["param_groups"]]
    group_keys, header = [*groups[0]], groups[0].pop(HEADER_KEY, None)
    had_terms = str(groups[0].get(FORMAT_KEY)).endswith(_WITH_PENALTY)
    for group in groups:
        marker = group.pop(FORMAT_KEY, 1)
        check_format(FORMAT if str(marker).endswith(_WITH_PENALTY) else marker, "optimizer")

    penalty, seeds, is_current = None, list[int](), True
    if header is not None:
        header = upgrade_header(header, names)
        in_order = group_keys.index(HEADER_KEY) > group_keys.index("params")
        had_terms, is_current = has_terms(header["constants"]), header.get("is_current", in_order)
        terms = _terms_in_header(header, sharded)
        if names is not None:
            names, seeds = _match_by_name(state, groups, names, header)
        indices = [index for group in groups for index in group["params"]]
        ours = {*terms, _MARKER_KEY}
        for position, index in enumerate(indices):
            if isinstance(entry := state.get(index), Mapping):
                state[index] = {key: value for key, value in entry.items() if key not in ours}
                for key in terms.keys() & entry.keys() if names and had_terms else ():
                    terms[key].setdefault(names[position], entry[key])  # type: ignore[index]
        penalty = None if names is None else from_state_dict(header | terms)
    state = {i: entry for i, entry in state.items() if not isinstance(entry, Mapping) or entry}
    rest = {**state_dict, "state": state, "param_groups": groups}
    return Decoded(rest, seeds, penalty, had_terms, is_current)


def _terms_in_header(header: StateDict, sharded: bool) -> dict[str, dict[Any, Any]]:
    """Returns the diagonal terms in "others", and puts the other terms' tensors in place."""
    others = [header.get("others", [])]
    has_others = header["whose"] or header["kronecker"] or header["low_rank"]
    if (sharded or dcp.is_broadcasting()) and not isinstance(others[0], tuple) and has_others:
        # This was a full state dict, and broadcast_from_rank0 skips what the loading side lacks.
        others = [[tensor.as_subclass(_PickledOnHost) for tensor in others[0]]]
        dist.broadcast_object_list(others)
    tensors = (t.as_subclass(Tensor) if type(t) is _PickledOnHost else t for t in others[0])
    values = (  # 8-bit codes are followed by their scales
        dict(zip(quantization.KEYS, chain([t], tensors), strict=False))
        if t.dtype == torch.uint8
        else t
        for t in tensors
    )
    terms: dict[str, dict[Any, Any]] = {key: {} for key in TERM_KEYS}
    for name in header["whose"]:
        for key, value in zip(TERM_KEYS, values, strict=False):
            terms[key][name] = value
    for layer in header["kronecker"].values():
        floors = layer["parts"]
        layer["parts"] = [dict(zip(PART_KEYS, tensors, strict=False), floor=f) for f in floors]
    for term in header["low_rank"].values():
        term["tensors"] = dict(zip(LOW_RANK_KEYS, tensors, strict=False))
    return terms


def _match_by_name(
    state: StateDict, groups: list[StateDict], names: Names, header: StateDict
) -> tuple[Names, list[int]]:
    """Moves entries and group settings to the positions that their parameters have now.

    Returns the saved name and the rounding seed of the entry that is then at each position.
    """
    indices = [index for group in groups for index in group["params"]]
    saved_names = header["names"]
    saved_seeds = [*header["ids"], *range(len(header["ids"]), len(saved_names))]
    saved_position = {name: at for at, name in enumerate(saved_names) if name is not None}
    order = [saved_position.get(name, at) for at, name in enumerate(names)]
    is_permutation = sorted(order) == [*range(len(saved_names))]
    seeds = [saved_seeds[at] for at in order] if is_permutation else []
    if indices and isinstance(indices[0], str):  # DCP has matched the entries by name already
        return names, seeds
    if len(saved_names) != len(names):
        raise ValueError(
            f"the checkpoint lists {len(names)} parameters but its penalty names "
            f"{len(saved_names)}, so they cannot be matched; load a state dict that was not edited"
        )
    if not is_permutation:
        return saved_names, seeds
    source = dict(zip(indices, (indices[at] for at in order), strict=True))
    state |= {index: state.pop(old) for index, old in source.items() if old in state}
    group_of = {index: group for group in groups for index in group["params"]}
    for number, group in enumerate(groups):
        settings, *others = [group_of[source[index]] for index in group["params"]] or [group]
        if any(other is not settings for other in others):
            raise ValueError(
                f"the parameters of group {number} were saved in different groups; "
                "group them as they were when saving"
            )
        groups[number] = {**settings, "params": group["params"]}
    return [saved_names[at] for at in order], seeds
