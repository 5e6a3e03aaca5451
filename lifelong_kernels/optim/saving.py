"""Saving and loading an optimizer, as hooks around torch's own. See docs/checkpoints.md."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._native import buffers, quantization
from .._native.table import StateEntry
from ..checkpoint.optimizer_state import FORMAT_KEY, embed, extract
from ..distributed import sharding
from ..penalty.saving import FORMAT, check_format
from .penalized import Packed, numbered
from .state import CORRECTION, STEP, Needs, specs_for


def complete(optimizer: Any, packed: Packed) -> None:
    """Brings a new state dict up to date with the parameters, and adds the penalty."""
    state, riders = packed["state"], optimizer.riders(packed)
    shaped, wanted = _shaped(optimizer), {}
    for group, saved in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        for key, param in zip(saved["params"], group["params"], strict=True):
            if entry := state.get(key, {}):
                state[key] = {**entry}
            grown = any(
                quantization.shape_of(entry[m]) != param.shape
                for m in shaped
                if entry.get(m) is not None
            )
            # torch.optim.Adam takes any entry for a complete one, so one with a penalty must be.
            if grown or (key in riders and not entry):
                wanted[key] = specs_for(param, optimizer.needs(group), optimizer.compact, entry)
            elif not entry:
                state.pop(key, None)
    for key, tensors in zip(wanted, buffers.reuse_or_allocate([*wanted.values()]), strict=True):
        state[key] = {**state.get(key, {}), **tensors}
    embed(optimizer, packed, riders, optimizer.table.rounding_seeds)


def _shaped(optimizer: Any) -> tuple[str, ...]:
    """The keys of the state that has its parameter's shape."""
    return *optimizer.moments, CORRECTION


class Load:
    """torch would cast our state to each parameter's dtype, so it is handed only the rest."""

    def stage(self, optimizer: Any, packed: Packed) -> Packed:
        params = dict(numbered(optimizer, packed))
        rest, self._ids, self._commit_penalty = extract(optimizer, packed)
        ours, groups, wanted = {*_shaped(optimizer), STEP}, [], {}
        state, self._extras = rest["state"], {}
        # accelerate passes a new optimizer its own state, and may then replace its parameters.
        new = optimizer.penalty and not (optimizer.state or optimizer.penalty.terms)
        for own, saved in zip(optimizer.param_groups, rest["param_groups"], strict=True):
            groups.append(_merge_group(optimizer, own, saved))
            for key in saved["params"]:
                if not (entry := state.pop(key, None)):
                    continue
                param, needs = (
                    params[key],
                    _check_entry(optimizer, groups[-1], key, entry, params[key]),
                )
                # What wrappers such as SWA and Lookahead keep beside ours.
                if extras := {field: v for field, v in entry.items() if field not in ours}:
                    self._extras[param] = extras
                if (needs.moments or entry.keys() & {STEP, CORRECTION}) and not (
                    new and _is_unused(entry)
                ):
                    wanted[param] = specs_for(param, needs, optimizer.compact, entry)
        live = [optimizer.state.get(param, {}) for param in wanted]
        self._state = dict(
            zip(wanted, buffers.reuse_or_allocate([*wanted.values()], live), strict=True)
        )
        self._rates = [group["lr"] for group in optimizer.param_groups]
        return {"state": state, "param_groups": groups}

    @torch.no_grad()
    def commit(self, optimizer: Any) -> None:
        optimizer.state.update(
            {param: StateEntry(own) for param, own in self._state.items() if own}
        )
        for param, extras in self._extras.items():
            optimizer.state[param].update(
                {k: v.to(param.device) if isinstance(v, Tensor) else v for k, v in extras.items()}
            )
        optimizer.table.rounding_seeds = self._ids
        filled: dict[Tensor, float] = {}
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            if isinstance(rate, Tensor):  # it stays the tensor that its owner changes in place
                saved = float(group["lr"])
                shared_unequally = filled.setdefault(rate, saved) != saved
                group["lr"] = (rate.clone() if shared_unequally else rate).fill_(saved)
        self._commit_penalty()


def _merge_group(optimizer: Any, own: Packed, saved: Packed) -> Packed:
    check_format(saved.get(FORMAT_KEY, 1), "optimizer")
    if missing := [key for key in optimizer.required if key not in saved]:
        raise ValueError(
            f"this is no saved {type(optimizer).__name__}: its groups lack {missing[0]!r}"
        )
    group = {**own, **saved, FORMAT_KEY: FORMAT}
    optimizer.check_options(group)
    return group


def _is_unused(entry: Mapping[str, Any]) -> bool:
    """Whether it holds just the zeros that `complete` made up."""
    tensors = [
        entry.get(STEP),
        *(t for value in entry.values() for t in quantization.tensors_of(value)),
    ]
    return not any(
        value is not None
        and (not isinstance(value, Tensor) or sharding.is_sharded(value) or value.any())
        for value in tensors
    )


def _check_entry(optimizer: Any, group: Packed, key: Any, entry: Packed, param: Tensor) -> Needs:
    """Returns what must be kept of a parameter's saved state."""
    label, shaped = f"the saved state of parameter {key!r}", _shaped(optimizer)
    missing = [field for field in optimizer.required_state if entry.get(field) is None]
    if 0 < len(missing) < len(optimizer.required_state):
        raise ValueError(f"{label} is incomplete: it has no {missing[0]!r}")
    count = entry.get(STEP, 0)
    if (isinstance(count, Tensor) and count.numel() != 1) or not 0 <= float(count) < torch.inf:
        raise ValueError(f"{label} has the step count {count}")
    present = [field for field in shaped if entry.get(field) is not None]
    for field in present:
        if quantization.shape_of(entry[field]) != param.shape:
            raise ValueError(
                f"{label} has no {field} of the parameter's shape {tuple(param.shape)}"
            )
    moments = tuple(field for field in present if field != CORRECTION)
    return Needs(moments, STEP in entry or optimizer.needs(group).step)
