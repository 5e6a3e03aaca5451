"""What a saved penalty holds, and its layout in `penalty.state_dict()`.

To save one more value:

1. Add a field with a default to `Extras`, and the matching attribute to `Penalty.__init__`.
2. Set the field in `Penalty.export`, and assign it inside `commit` in `Penalty.prepare_load`.
3. If the value means nothing without terms, list it in `_RESET_WHEN_EMPTY` too.

Every kind of checkpoint then carries the field, and older ones open with the default. (`save` still
refuses a penalty with no terms.) Any other change needs a new format; see `migrations`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._checks import check_number
from .._compat import dcp
from .._native import quantization
from .._native.extension import _C
from .migrations import FORMAT, upgrade_penalty

TERM_KEYS = ("importance", "anchor")
# The tensors of one task in a Kronecker term. `lk.kronecker` returns the first four.
PART_KEYS = ("inputs", "input_diagonal", "outputs", "output_diagonal", "anchor_up", "anchor_down")
LOW_RANK_KEYS = ("directions", "importance", "anchor")  # the tensors of a low-rank term
_LOW_RANK_MARK = "/low_rank"  # follows a parameter's name in "constants"
# A new key would make torch.distributed.checkpoint reject older checkpoints, as it demands every
# key that the loading side has. It loads a tuple whole, though. So the extras are one more item of
# the tuple "constants", under a name that no parameter can have.
_EXTRAS_NAME = "."
_RESET_WHEN_EMPTY: Any = {"statistics": {}, "held": False, "budget_steps": None}


class SavedTerm(NamedTuple):
    """The diagonal term of one parameter."""

    tensors: Mapping[str, quantization.MaybeQuantized]  # by TERM_KEYS; None if one is missing
    constant: float


class SavedLayer(NamedTuple):
    """The Kronecker term of one LoRA layer."""

    rewriting: tuple[str, ...]  # the adapters that had rewritten the base weight, as PiSSA does
    parts: tuple[Mapping[str, Any], ...]  # for each task, the tensors of PART_KEYS and a "floor"


class SavedLowRank(NamedTuple):
    """The low-rank term of one parameter. `penalty/low_rank.py` describes the fields."""

    tensors: Mapping[str, Any]  # by LOW_RANK_KEYS
    shape: tuple[int, ...]
    stacked: bool
    transposed: bool
    roles: tuple[int, ...]
    digest: int | None


class Extras(NamedTuple):
    """What a penalty saves besides its terms. Each value must survive a round trip through JSON,
    in which tensors and tuples become lists."""

    statistics: Mapping[str, Mapping[str, Any]] = {}  # each layer's running mean and variance
    held: bool = False  # whether `hold_statistics` is on
    budget_steps: int | None = None  # for how many steps a Budget had set the strength


class SavedPenalty(NamedTuple):
    """A penalty's state in the current format, by the names of parameters and layers."""

    strength: float
    tasks: int
    terms: dict[str, SavedTerm]
    layers: dict[str, SavedLayer]
    low_rank: dict[str, SavedLowRank]
    extras: Extras


def to_state_dict(saved: SavedPenalty) -> dict[str, Any]:
    """The result of `penalty.state_dict()`. It shares memory with `saved`."""
    constants: list[Any] = [(name, term.constant) for name, term in saved.terms.items()]
    constants += [(name, 0.0) for name in saved.layers]
    constants += [(name + _LOW_RANK_MARK, 0.0) for name in saved.low_rank]
    # Statistics and a budget's steps belong to the terms, so an empty penalty does not save them.
    extras = saved.extras if constants else saved.extras._replace(**_RESET_WHEN_EMPTY)
    if extras != Extras():
        constants.append((_EXTRAS_NAME, extras._asdict()))
    state: dict[str, Any] = {"format": FORMAT, "strength": saved.strength, "tasks": saved.tasks}
    state["constants"], guard = tuple(constants), dcp.guard()
    for key in TERM_KEYS:
        state[key] = {name: guard(term.tensors[key]) for name, term in saved.terms.items()}
    if saved.layers:
        state["kronecker"] = {name: layer._asdict() for name, layer in saved.layers.items()}
    if saved.low_rank:
        state["low_rank"] = {
            name: term._replace(tensors=guard(dict(term.tensors)))._asdict()
            for name, term in saved.low_rank.items()
        }
    return state


def has_terms(constants: Any) -> bool:
    """Whether the "constants" of a state dict list any term."""
    return any(name != _EXTRAS_NAME for name, _ in constants)


def from_state_dict(state: Any) -> SavedPenalty:
    """Reads any format. Whether the tensors fit a model is for `Penalty.prepare_load` to check."""
    state = upgrade_penalty(state)
    if missing := [k for k in ("strength", "tasks", "constants", *TERM_KEYS) if k not in state]:
        raise ValueError(f"the saved penalty is incomplete: it has no {missing[0]!r}")
    if (state["anchor"] or state.get("low_rank")) and not has_terms(state["constants"]):
        raise empty_checkpoint_error()  # a partial distributed load leaves such a state
    # "constants" lists what was saved. A partial distributed load leaves other keys around it.
    constants = dict(state["constants"])
    extras = constants.pop(_EXTRAS_NAME, {})
    layers = {
        name: SavedLayer(layer["rewriting"], layer["parts"])
        for name, layer in state.get("kronecker", {}).items()
        if constants.pop(name, None) is not None
    }
    unguard = dcp.unguard(value for key in TERM_KEYS for value in state[key].values())
    low_rank = {}
    for name in [name for name in constants if name.endswith(_LOW_RANK_MARK)]:
        del constants[name]
        term = state.get("low_rank", {}).get(name := name.removesuffix(_LOW_RANK_MARK), {})
        if missing := [field for field in SavedLowRank._fields if field not in term]:
            raise ValueError(f"the saved low-rank term of {name!r} has no {missing[0]!r}")
        fields = {field: term[field] for field in SavedLowRank._fields}
        low_rank[name] = SavedLowRank(**fields | {"tensors": unguard(dict(term["tensors"]))})
    terms = {
        name: SavedTerm(
            {key: unguard(state[key].get(name)) for key in TERM_KEYS},
            check_number("a saved constant", constant),
        )
        for name, constant in constants.items()
    }
    return SavedPenalty(
        check_number("the saved strength", state["strength"], _C.max_strength),
        int(check_number("the saved count of tasks", state["tasks"])),
        terms,
        layers,
        low_rank,
        Extras(**{field: extras[field] for field in Extras._fields if field in extras}),
    )


def empty_checkpoint_error() -> ValueError:
    return ValueError(
        "the checkpoint's penalty is empty and would erase this one. To reset the optimizer, "
        "make a new one; to roll the penalty back, first call penalty.release(*penalty.terms)"
    )
