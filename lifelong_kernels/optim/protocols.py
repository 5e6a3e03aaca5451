"""What the modules of this folder need from a penalty, and from a fused optimizer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from torch import Tensor
from torch.optim import Optimizer

from .._native.quantization import Compact
from .._native.table import StateEntry, Table
from ..checkpoint.optimizer_state import StateDict
from ..checkpoint.schema import TERM_KEYS, SavedPenalty
from .projections import Factors
from .state import Needs

Group = dict[str, Any]  # one of `param_groups`
Terms = Mapping[Tensor, StateEntry]  # each parameter's importance and anchor, if it has them
TERM_STREAMS = {key: key for key in TERM_KEYS}  # the kernels' stream for each key of a term


class Usage(NamedTuple):
    """How a penalty has been used. Only the penalty changes this; others read `penalty.usage`."""

    budget_steps: int | None = None  # for how many steps a Budget has set the strength, if one does
    loaded: bool = False  # whether a checkpoint was loaded, and no Budget has taken over since
    applied: bool = False  # whether any step has used the penalty's gradient
    capped: bool = False  # whether `cap_strength` has lowered the strength since it was last set


@runtime_checkable
class PenaltyLike(Protocol):
    """`lk.Penalty`, whose docstrings describe these members."""

    strength: float
    backend: str
    revision: int
    usage: Usage

    @property
    def terms(self) -> Mapping[str, Any]: ...
    def value(self) -> Tensor: ...
    def attach(self, optimizer: Optimizer) -> None: ...
    def parameter_names(self) -> dict[Tensor, str]: ...
    def has_kronecker_terms(self) -> bool: ...
    def weight_terms(self, follow_model: bool = True) -> Terms: ...
    def low_rank_factors(self, param: Tensor) -> Factors | None: ...
    def has_low_rank_terms(self) -> bool: ...
    def add_low_rank_gradients(self, groups: list[Group], scale: Any = None) -> None: ...
    def step_terms(self, bound_curvature: bool = False) -> Terms: ...
    def step_strength(self) -> float | Tensor: ...
    def cap_strength(self, strength: float) -> None: ...
    def prepare_rows(self, rows: Iterable[tuple[Tensor, int]]) -> None: ...
    def placeholder_term(self, param: Tensor) -> dict[str, Any]: ...
    def export(self) -> SavedPenalty: ...
    def prepare_load(self, saved: SavedPenalty, *, assign: bool = False) -> Callable[[], None]: ...


class FusedOptimizerLike(Protocol):
    """`FusedOptimizer`, whose docstrings describe these members."""

    moments: ClassVar[tuple[str, ...]]
    required_settings: ClassVar[tuple[str, ...]]
    required_state: ClassVar[tuple[str, ...]]
    param_groups: list[Group]
    state: Any
    penalty: PenaltyLike | None
    max_grad_norm: float | None
    compact: Compact
    table: Table

    def needs(self, group: Group) -> Needs: ...
    def check_options(self, group: Group) -> None: ...
    def step_terms(self) -> Terms: ...
    def update(self, table: Table, groups: list[Group], terms: Terms, dry_run: bool) -> None: ...
    def params_with_terms(self, state_dict: StateDict) -> dict[Any, Tensor]: ...
    def add_penalty_to(self, state_dict: StateDict, params: Any, seeds: list[int]) -> None: ...
    def take_penalty_from(
        self, state_dict: StateDict, assign: bool
    ) -> tuple[StateDict, list[int], Any]: ...
