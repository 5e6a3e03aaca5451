"""Saves and loads a fused optimizer's own state, in hooks around torch.optim's methods."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._native import buffers, quantization
from .._native.table import StateEntry
from ..checkpoint.migrations import FORMAT
from ..checkpoint.optimizer_state import FORMAT_KEY, StateDict
from ..distributed import sharding
from .penalized import params_by_index
from .protocols import FusedOptimizerLike, Group
from .state import CORRECTION, STEP, Needs, specs_for


def complete_state_dict(optimizer: FusedOptimizerLike, state_dict: StateDict) -> None:
    """Pads the state of parameters that have grown, and adds the penalty."""
    state, with_terms, specs = state_dict["state"], optimizer.params_with_terms(state_dict), {}
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for index, param in zip(saved["params"], group["params"], strict=True):
            if entry := state.get(index, {}):
                state[index] = {**entry}
            shapes = (quantization.shape_of(entry[key]) for key in _shaped_keys(optimizer, entry))
            # torch.optim.Adam treats any non-empty entry as initialized, and would skip creating
            # its moments. So an entry that is about to get a term needs moments too.
            if any(shape != param.shape for shape in shapes) or (index in with_terms and not entry):
                specs[index] = specs_for(param, optimizer.needs(group), optimizer.compact, entry)
            elif not entry:
                state.pop(index, None)
    for index, tensors in zip(specs, buffers.reuse_or_allocate([*specs.values()]), strict=True):
        state[index] = {**state.get(index, {}), **tensors}
    optimizer.add_penalty_to(state_dict, with_terms, optimizer.table.rounding_seeds)


def prepare_load(
    optimizer: FusedOptimizerLike, state_dict: StateDict, assign: bool
) -> tuple[StateDict, Callable[[], None]]:
    """Checks saved state, and copies it unless `assign` is set. Nothing changes yet.

    torch would cast the state to each parameter's dtype. So this returns the remainder, for torch
    to load, and a function to call afterwards that puts the state and the penalty in place.
    """
    params = params_by_index(optimizer.param_groups, state_dict)
    rest, seeds, commit_penalty = optimizer.take_penalty_from(state_dict, assign)
    state, groups, specs, foreign = rest["state"], [], {}, {}
    # accelerate hands a new optimizer its own state dict, and may then replace the parameters.
    is_new = optimizer.penalty and not (optimizer.state or optimizer.penalty.terms)
    known_keys = {*optimizer.moments, CORRECTION, STEP}
    for live_group, saved_group in zip(optimizer.param_groups, rest["param_groups"], strict=True):
        groups.append(_merged_group(optimizer, live_group, saved_group))
        for index in saved_group["params"]:
            if not (entry := state.pop(index, None)):
                continue
            param = params[index]
            needs = _check_entry(optimizer, groups[-1], index, entry, param)
            if entry.keys() - known_keys:  # left by wrappers such as SWA and Lookahead
                foreign[param] = {key: entry[key] for key in entry if key not in known_keys}
            has_state = needs.moments or entry.keys() & {STEP, CORRECTION}
            if has_state and not (is_new and _is_all_zeros(entry)):
                specs[param] = specs_for(param, needs, optimizer.compact, entry)
    live_entries = None if assign else [optimizer.state.get(param, {}) for param in specs]
    entries = buffers.reuse_or_allocate([*specs.values()], live_entries)
    live_rates = [group["lr"] for group in optimizer.param_groups]

    @torch.no_grad()
    def commit() -> None:
        optimizer.state.update({p: StateEntry(e) for p, e in zip(specs, entries, strict=True) if e})
        for param, values in foreign.items():
            for key, value in values.items():
                moved = value.to(param.device) if isinstance(value, Tensor) else value
                optimizer.state[param][key] = moved
        optimizer.table.rounding_seeds = seeds
        filled: dict[Tensor, float] = {}
        for group, rate in zip(optimizer.param_groups, live_rates, strict=True):
            if isinstance(rate, Tensor):  # a scheduler or a CUDA graph refers to this very tensor
                saved = float(group["lr"])
                is_taken = filled.setdefault(rate, saved) != saved  # by a group with another rate
                group["lr"] = (rate.clone() if is_taken else rate).fill_(saved)
        commit_penalty()

    return {"state": state, "param_groups": groups}, commit


def _shaped_keys(optimizer: FusedOptimizerLike, entry: Mapping[str, Any]) -> list[str]:
    """The keys of `entry` whose values have the parameter's shape."""
    return [key for key in (*optimizer.moments, CORRECTION) if entry.get(key) is not None]


def _merged_group(optimizer: FusedOptimizerLike, live: Group, saved: Group) -> Group:
    if missing := [key for key in optimizer.required_settings if key not in saved]:
        raise ValueError(
            f"this is no saved {type(optimizer).__name__}: its groups lack {missing[0]!r}"
        )
    group = {**live, **saved, FORMAT_KEY: FORMAT}
    optimizer.check_options(group)
    return group


def _is_all_zeros(entry: Mapping[str, Any]) -> bool:
    """Whether `entry` holds only the zeros that `complete_state_dict` makes for a new optimizer."""
    values = [entry.get(STEP), *(t for v in entry.values() for t in quantization.tensors_of(v))]
    values = [value for value in values if value is not None]
    return all(isinstance(v, Tensor) and not (sharding.is_sharded(v) or v.any()) for v in values)


def _check_entry(
    optimizer: FusedOptimizerLike, group: Group, index: Any, entry: StateDict, param: Tensor
) -> Needs:
    """Checks a parameter's saved state, and returns which parts of it to keep."""
    label = f"the saved state of parameter {index!r}"
    missing = [key for key in optimizer.required_state if entry.get(key) is None]
    if 0 < len(missing) < len(optimizer.required_state):
        raise ValueError(f"{label} is incomplete: it has no {missing[0]!r}")
    count = entry.get(STEP, 0)
    if (isinstance(count, Tensor) and count.numel() != 1) or not 0 <= float(count) < torch.inf:
        raise ValueError(f"{label} has the invalid step count {count}")
    present = _shaped_keys(optimizer, entry)
    for key in present:
        if quantization.shape_of(entry[key]) != param.shape:
            raise ValueError(f"{label} has no {key} of the parameter's shape {tuple(param.shape)}")
    moments = tuple(key for key in present if key != CORRECTION)
    return Needs(moments, STEP in entry or optimizer.needs(group).step)
