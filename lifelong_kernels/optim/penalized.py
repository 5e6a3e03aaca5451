"""The base class of every optimizer that applies a penalty, ours or attached."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from .._checks import is_trainable
from ..checkpoint.optimizer_state import HEADER_KEY, StateDict, decode, encode
from ..checkpoint.schema import empty_checkpoint_error
from ..distributed import sharding
from .protocols import Group, PenaltyLike, Terms


def all_params(groups: list[Group]) -> list[Any]:
    """The "params" of all groups: tensors in an optimizer, and indices in its state dict."""
    return [param for group in groups for param in group["params"]]


def params_by_index(groups: list[Group], state_dict: Any) -> dict[Any, Tensor]:
    """The parameters of an optimizer's `groups`, by the keys that they have in `state_dict`."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError("this is no saved optimizer: it lacks 'state' or 'param_groups'")
    sizes = [len(group["params"]) for group in groups]
    saved_sizes = [len(group.get("params", ())) for group in state_dict["param_groups"]]
    if sizes != saved_sizes:
        raise ValueError(
            f"the saved optimizer has parameter groups of sizes {saved_sizes}, "
            f"but this one has {sizes}"
        )
    return dict(zip(all_params(state_dict["param_groups"]), all_params(groups), strict=True))


class PenalizedOptimizer(Optimizer):
    """Gets the penalty's terms for each step, and saves the penalty in the optimizer's state."""

    # Whether the update rule needs an upper bound on the penalty's curvature to stay stable.
    needs_curvature_bound: ClassVar[bool] = False
    penalty: PenaltyLike | None = None
    _saves_penalty = True
    _has_stepped = False
    _checked_revision: int | None = None  # of the penalty, when it last covered some parameter

    def set_penalty(self, penalty: PenaltyLike, save: bool) -> None:
        """Internal. The optimizer's side of `penalty.attach`."""
        self.penalty, self._saves_penalty = penalty, save
        # Some loaders keep only the keys that they find in the live group.
        self.param_groups[0][HEADER_KEY] = None

    def step_terms(self) -> Terms:
        """Internal. The terms for the step that begins now."""
        self._has_stepped = True
        if (penalty := self.penalty) is None:
            return {}
        terms = penalty.step_terms(self.needs_curvature_bound)
        if self._checked_revision != penalty.revision:
            covered = terms if penalty.terms else penalty.parameter_names()
            if {*all_params(self.param_groups)}.isdisjoint(covered):
                raise ValueError(
                    "the penalty protects none of the optimizer's parameters; build both from the "
                    "same model, and the optimizer after anything that replaces parameters"
                )
            self._checked_revision = penalty.revision
        return terms

    def params_with_terms(self, state_dict: StateDict) -> dict[Any, Tensor]:
        """Internal. The parameters whose entries in `state_dict` get an importance and an anchor.

        A new optimizer has none: its terms go into the header. So nothing is allocated when
        accelerate saves and reloads the optimizer at once.
        """
        if self.penalty is None or not self._saves_penalty:
            return {}
        sharded = any(map(sharding.is_sharded, self.penalty.weight_terms()))
        if not (self._has_stepped or self.state or sharded) and self.penalty.terms:
            return {}
        params = params_by_index(self.param_groups, state_dict)
        return {index: param for index, param in params.items() if is_trainable(param)}

    def add_penalty_to(
        self, state_dict: StateDict, params: dict[Any, Tensor], seeds: list[int]
    ) -> None:
        """Internal. Encodes the penalty into a new state dict, given `params_with_terms`."""
        if self.penalty is None or not self._saves_penalty:
            return
        saved, names = self.penalty.export(), self.penalty.parameter_names()
        entry_names = {index: names[param] for index, param in params.items() if param in names}
        covered = saved.terms.keys() | saved.low_rank.keys()
        bare = {name: params[i] for i, name in entry_names.items() if name not in covered}
        zeros = {name: self.penalty.placeholder_term(param) for name, param in bare.items()}
        by_position = [*map(names.get, all_params(self.param_groups))]
        encode(state_dict, saved, by_position, seeds, entry_names, zeros)

    def take_penalty_from(
        self, state_dict: StateDict, assign: bool = False
    ) -> tuple[StateDict, list[int], Callable[[], None]]:
        """Internal. Checks and copies the penalty in a saved state dict. Nothing changes yet.

        Returns the rest of the state dict, the rounding seeds, and the function that puts the
        saved penalty in place of the live one.
        """
        params_by_index(self.param_groups, state_dict)  # raises if the groups do not match
        params, penalty = all_params(self.param_groups), self.penalty
        names = None
        if penalty is not None and self._saves_penalty:
            names = [*map(penalty.parameter_names().get, params)]
        sharded = any(map(sharding.is_sharded, params))
        rest, seeds, saved, had_terms, is_current = decode(state_dict, names, sharded)
        if names is not None:
            rest["param_groups"][0][HEADER_KEY] = None
        if saved is None and had_terms:
            raise ValueError(
                "the checkpoint carries a penalty, which would be lost; "
                "make the optimizer with penalty=lk.Penalty(model, 0.0) to receive it"
            )
        # If the saving optimizer did not apply the penalty, the saved one may be out of date. It is
        # then loaded only if the live one is empty.
        if (
            penalty is None
            or saved is None
            or not (is_current or (had_terms and not penalty.terms))
        ):
            return rest, seeds, lambda: None
        if penalty.terms and not had_terms:
            raise empty_checkpoint_error()
        return rest, seeds, penalty.prepare_load(saved, assign=assign)
