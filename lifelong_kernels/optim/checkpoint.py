"""Saving and loading an optimizer, as hooks around torch's own. See docs/checkpoints.md."""

from typing import Any

import torch
from torch import Tensor

from ..penalty import saving
from . import state

FORMAT_KEY = "lifelong_format"


def complete(optimizer: Any, packed: dict[str, Any]) -> None:
    """Brings a new state dict up to date with the parameters, and adds the penalty."""
    wanted = {}
    for group, saved in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        for key, param in zip(saved["params"], group["params"], strict=True):
            entry = packed["state"].get(key, {})
            grown = any(entry.get(m, param).shape != param.shape for m in _shaped(optimizer))
            # torch.optim.Adam takes any entry for a complete one, so one with a penalty must be.
            if grown or (optimizer.penalty and param.requires_grad and not entry):
                needs = optimizer.needs(group)
                wanted[key] = state.slots_for(param, needs, optimizer.compact, entry)
    packed["state"].update(zip(wanted, state.build([*wanted.values()], copy=True), strict=True))
    if optimizer.penalty:
        saving.embed(optimizer.penalty, optimizer, packed)


def _shaped(optimizer: Any) -> tuple[str, ...]:
    """The keys of the state that has its parameter's shape."""
    return *optimizer.moments, state.CORRECTION


class Load:
    """torch would cast our state to each parameter's dtype, so it is handed only the groups."""

    def stage(self, optimizer: Any, packed: dict[str, Any]) -> dict[str, Any]:
        params = saving.numbered(optimizer, packed)
        for saved in packed["param_groups"]:
            saving.check_format(saved.get(FORMAT_KEY, 1), "optimizer")
        rest, self._commit_penalty = saving.extract(optimizer.penalty, optimizer, packed)
        if strays := rest["state"].keys() - params.keys():
            raise ValueError(f"the checkpoint has state for {strays.pop()!r}, which is in no group")
        groups, wanted = [], {}
        for own, saved in zip(optimizer.param_groups, rest["param_groups"], strict=True):
            groups.append(_merge_group(optimizer, own, saved))
            for key in saved["params"]:
                if entry := rest["state"].get(key):
                    needs = _check_entry(optimizer, groups[-1], key, entry, params[key])
                    wanted[params[key]] = state.slots_for(
                        params[key], needs, optimizer.compact, entry
                    )
        self._state = dict(zip(wanted, state.build([*wanted.values()], copy=True), strict=True))
        self._rates = [group["lr"] for group in optimizer.param_groups]
        return {"state": {}, "param_groups": groups}

    @torch.no_grad()
    def commit(self, optimizer: Any) -> None:
        optimizer.state.update({param: entry for param, entry in self._state.items() if entry})
        filled: dict[Tensor, float] = {}
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            if isinstance(rate, Tensor):  # it stays the tensor that its owner changes in place
                saved = float(group["lr"])
                shared_unequally = filled.setdefault(rate, saved) != saved
                group["lr"] = (rate.clone() if shared_unequally else rate).fill_(saved)
        self._commit_penalty()


def _merge_group(optimizer: Any, own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    if missing := [key for key in optimizer.required if key not in saved]:
        raise ValueError(
            f"this is no saved {type(optimizer).__name__}: its groups lack {missing[0]!r}"
        )
    group = {**own, **saved, FORMAT_KEY: saving.FORMAT}
    optimizer.check_group(group)
    return group


def _check_entry(
    optimizer: Any, group: dict[str, Any], key: Any, entry: dict[str, Any], param: Tensor
) -> state.Needs:
    """Returns what must be kept of a parameter's saved state."""
    label = f"the saved state of parameter {key!r}"
    if unknown := entry.keys() - {*_shaped(optimizer), state.STEP}:
        raise ValueError(f"{label} has {min(unknown)!r}, which {type(optimizer).__name__} does not")
    if missing := [field for field in optimizer.required_state if entry.get(field) is None]:
        raise ValueError(f"{label} is incomplete: it has no {missing[0]!r}")
    for field, value in entry.items():
        if field == state.STEP:
            if torch.as_tensor(value).numel() != 1 or not 0 <= float(value) < torch.inf:
                raise ValueError(f"{label} has the step count {value}")
        elif value is not None and getattr(value, "shape", None) != param.shape:
            raise ValueError(
                f"{label} has no {field} of the parameter's shape {tuple(param.shape)}"
            )
    moments = tuple(field for field in optimizer.moments if entry.get(field) is not None)
    return state.Needs(moments, state.STEP in entry or optimizer.needs(group).step)
