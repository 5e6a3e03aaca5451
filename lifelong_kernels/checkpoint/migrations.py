"""Upgrades saved state to the current format. No other module knows an older format.

A new format needs a branch in each function that it affects, a fixture in tests/fixtures, and a
paragraph in docs/checkpoints.md.
"""

import json
from collections.abc import Mapping
from math import exp
from typing import Any

FORMAT = 4  # of a penalty and an optimizer
BUDGET_FORMAT = 5


def check_format(version: Any, what: str, newest: int = FORMAT) -> int:
    """Returns `version`, if this release can read a saved `what` of that format."""
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"this is no saved {what}: it lacks the format key of a state_dict()")
    if version > newest:
        raise ValueError(
            f"the {what} was saved in format {version}, and this release reads up to {newest}; "
            "upgrade lifelong_kernels"
        )
    return version


def upgrade_penalty(state: Any) -> Mapping[str, Any]:
    """Upgrades the result of `penalty.state_dict()`."""
    if check_format(state.get("format") if isinstance(state, Mapping) else None, "penalty") < 3:
        layers = {
            name: {**layer, "parts": [{**part, "floor": 0.0} for part in layer["parts"]]}
            for name, layer in state.get("kronecker", {}).items()
        }
        return {**state, "kronecker": layers}
    return state


def upgrade_budget(state: Any) -> Mapping[str, Any]:
    """Upgrades the result of `budget.state_dict()`. Formats 3 and 4 have no reference weights."""
    version = state.get("format") if isinstance(state, Mapping) else None
    if check_format(version, "budget", BUDGET_FORMAT) == BUDGET_FORMAT:
        return state
    entries = [[{**e, "gaussian": False} for e in batch] for batch in state["reference"]["entries"]]
    control, shares = json.loads(state["control"]), state["shares"]
    positions = [sum(e["positions"] for index in share for e in entries[index]) for share in shares]
    zeros = [0.0] * len(shares)
    return {
        **state,
        "format": BUDGET_FORMAT,
        "shrinks": 0,
        "warned": False,
        "adaptive": False,
        "watchful_until": 0,
        "weights": None,
        "capped": state["strength"] < control["strength"],
        "control": {"value": exp(control["value"]), "step": state["steps"]},
        "probes": {"batches": shares, "positions": positions, "latest": zeros, "offsets": [*zeros]},
        "reference": {**state["reference"], "entries": entries, "variance": 1.0},
    }


def upgrade_header(header: Any, names: list[str | None] | None) -> dict[str, Any]:
    """Upgrades the penalty's entry in an optimizer's first group, and expands its JSON string.

    Format 1 has no names for the optimizer's parameters, so the current `names` stand in.
    """
    if not isinstance(header, Mapping) or "constants" not in header:
        raise ValueError("the saved penalty is incomplete: it has no 'constants'")
    if isinstance(header.get("format"), int):
        check_format(header["format"], "penalty")
    if not isinstance(header["constants"], str):  # format 1
        terms = header.get("others", ())
        whose = [name for name, *_ in terms]
        others = tuple(tensor for _, *tensors in terms for tensor in tensors)
        added: Any = {"names": names, "whose": whose, "others": others}
        # In format 1 the order of a group's keys does not show whether the penalty is current.
        added |= {"ids": [], "kronecker": {}, "low_rank": {}, "is_current": True}
        return {**header, **added, "format": FORMAT}
    header = {**header, **json.loads(header["constants"])}
    if check_format(header["format"], "penalty") == 2:
        for layer in header["kronecker"].values():
            layer["parts"] = [0.0] * layer["parts"]  # from a count of parts to each one's floor
    return {"low_rank": {}, **header, "format": FORMAT}  # formats 2 and 3 have no such terms
