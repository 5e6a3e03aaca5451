"""A penalty as saved state: on its own, and riding in an optimizer's. See docs/checkpoints.md.

Two habits of torch.distributed.checkpoint shape this. It fills only the entries that the loading
side already has, but it saves and loads a tuple whole. So a tensor has a place, zero if need be,
wherever one could be saved, and whatever varies in number is a tuple.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import buffers, shards
from .names import Names
from .terms import Term, check_number, check_shape, check_values

if TYPE_CHECKING:
    from .core import Penalty

FORMAT = 1
STREAMS = ("importance", "anchor")
Commit = Callable[[], None]


def check_format(version: Any, what: str) -> None:
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"this is no saved {what}: it has no format version")
    if version > FORMAT:
        raise ValueError(
            f"the {what} was saved in format {version}, and this release reads up to {FORMAT}; "
            "upgrade lifelong_kernels"
        )


def state_dict(penalty: "Penalty") -> dict[str, Any]:
    bound = penalty.bind()
    return {
        "format": FORMAT,
        "strength": penalty.strength,
        "tasks": penalty.tasks,
        "constants": tuple((entry.name, penalty.terms[entry.name].constant) for entry in bound),
        "importance": {entry.name: entry.importance for entry in bound},
        "anchor": {entry.name: entry.anchor for entry in bound},
    }


def stage(penalty: "Penalty", state: Mapping[str, Any]) -> Commit:
    """Checks and copies `state`. Nothing changes until the result is called."""
    check_format(state.get("format") if isinstance(state, Mapping) else None, "penalty")
    if missing := [key for key in ("strength", "tasks", "constants", *STREAMS) if key not in state]:
        raise ValueError(f"the saved penalty is incomplete: it has no {missing[0]!r}")
    strength, names = check_number("the saved strength", state["strength"]), Names(penalty.model)
    tasks = int(check_number("the saved count of tasks", state["tasks"]))
    constants = {saved: check_number("a saved constant", c) for saved, c in state["constants"]}
    own = [names.resolve(saved, "the saved penalty") for saved in constants]
    streams = []
    for stream in STREAMS:
        slots = {}
        for saved, name in zip(constants, own, strict=True):
            label = f"the saved {stream} of {saved!r}"
            if saved not in state[stream]:
                raise ValueError(
                    f"{label} is missing. With torch.distributed.checkpoint, save the penalty in "
                    "its optimizer's state, without flatten_optimizer_state_dict"
                )
            check_shape(label, state[stream][saved], names.params[name])
            slots[label] = penalty.slot(names.params[name], state[stream][saved])
        streams.append(buffers.allocate(list(slots.values())))
        check_values(dict(zip(slots, streams[-1], strict=True)), signed=stream == "anchor")

    def commit() -> None:
        penalty.strength, penalty.tasks = strength, tasks
        penalty.replace(dict(zip(own, map(Term, *streams, constants.values()), strict=True)))

    return commit


def numbered(optimizer: torch.optim.Optimizer, packed: Mapping[str, Any]) -> dict[Any, Tensor]:
    """The optimizer's parameters, under the keys that they have in a state dict."""
    if not isinstance(packed, Mapping) or not {"state", "param_groups"} <= packed.keys():
        raise ValueError("this is no saved optimizer: it lacks 'state' or 'param_groups'")
    own = [group["params"] for group in optimizer.param_groups]
    saved = [group.get("params", ()) for group in packed["param_groups"]]
    if list(map(len, own)) != list(map(len, saved)):
        raise ValueError(
            f"the saved optimizer has parameter groups of sizes {list(map(len, saved))}, "
            f"but this one has {list(map(len, own))}"
        )
    pairs = zip(saved, own, strict=True)
    return {key: param for keys, params in pairs for key, param in zip(keys, params, strict=True)}


def embed(penalty: "Penalty", optimizer: torch.optim.Optimizer, packed: dict[str, Any]) -> None:
    """Puts the penalty into a state dict that `optimizer` has just made."""
    header, names = state_dict(penalty), Names(penalty.model)
    streams = {stream: header.pop(stream) for stream in STREAMS}
    riders = {
        key: param
        for key, param in numbered(optimizer, packed).items()
        if param.requires_grad and param in names.of
    }
    for stream, tensors in streams.items():
        slots = [penalty.slot(p, tensors.pop(names.of[p], None)) for p in riders.values()]
        for key, tensor in zip(riders, buffers.conform(slots), strict=True):
            packed["state"][key] = {**packed["state"].get(key, {}), stream: tensor}
    header["others"] = tuple(
        (name, *(shards.whole(streams[stream][name]) for stream in STREAMS))
        for name in streams["anchor"]
    )
    packed["param_groups"][0]["penalty"] = header


def extract(
    penalty: "Penalty | None", optimizer: torch.optim.Optimizer, packed: Mapping[str, Any]
) -> tuple[dict[str, Any], Commit]:
    """Undoes `embed`: the optimizer's own state dict, and the staged penalty if there was one."""
    params = numbered(optimizer, packed)
    header = packed["param_groups"][0].get("penalty")
    own = {
        key: {field: value for field, value in entry.items() if field not in STREAMS}
        for key, entry in packed["state"].items()
    }
    rest = {
        **packed,
        "state": {key: entry for key, entry in own.items() if entry},
        "param_groups": [{**group, "penalty": None} for group in packed["param_groups"]],
    }
    if header is None or (penalty is None and not header.get("constants")):
        return rest, lambda: None
    if penalty is None:
        raise ValueError(
            "the checkpoint carries a penalty, which would be lost; "
            "make the optimizer with penalty=lk.Penalty(model, 0.0) to receive it"
        )
    if penalty.terms and header.get("constants") == ():
        raise ValueError(
            "the checkpoint's penalty is empty and would erase this one. To reset the optimizer, "
            "make a new one; to roll the penalty back, first call penalty.release(*penalty.terms)"
        )
    names, state = Names(penalty.model), dict(header)
    for index, stream in enumerate(STREAMS):
        state[stream] = {other[0]: other[1 + index] for other in header.get("others", ())}
        for key, entry in packed["state"].items():
            if stream in entry and params.get(key) in names.of:
                state[stream][names.of[params[key]]] = entry[stream]
    return rest, stage(penalty, state)


def is_priming_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether torch.distributed.checkpoint is stepping only to make the state exist.

    It does so at a rate of zero with zero gradients. The penalty must not enter the moments then.
    """
    if optimizer.state:
        return False
    rates = [group.get("lr", 1) for group in optimizer.param_groups]
    if any((isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0 for lr in rates):
        return False
    grads = (param.grad for group in optimizer.param_groups for param in group["params"])
    return not any(grad is not None and shards.local(grad).any() for grad in grads)
