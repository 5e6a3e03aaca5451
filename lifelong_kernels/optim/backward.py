"""Updates each parameter as soon as its gradient is complete, so that no gradient is kept."""

from copy import copy
from threading import Lock
from typing import Any, Self
from weakref import WeakSet

from torch import Tensor

from .._checks import is_trainable
from .._compat import backward
from .._compat.optimizers import is_state_init_step
from .._native.table import Table
from ..distributed import sharding
from .penalized import all_params
from .protocols import FusedOptimizerLike, Group, Terms

_SCALER = "a loss scaler (GradScaler), which must see every gradient before the first weight moves"
_active_handles: WeakSet["StepInBackward"] = WeakSet()


def _refusal(obstacle: str) -> RuntimeError:
    return RuntimeError(f"step_in_backward does not work with {obstacle}; use the ordinary step")


def refuse_shared_params(optimizer: FusedOptimizerLike) -> None:
    """Raises if another optimizer's hooks update these parameters. Hooks outlive their variable."""
    for handle in _active_handles or ():
        params = all_params(optimizer.param_groups)
        if handle._optimizer is not optimizer and any(param in handle._hooks for param in params):
            raise RuntimeError(
                "another optimizer steps these parameters in backward; remove() its handle first"
            )


class StepInBackward:
    """The handle that `optimizer.step_in_backward()` returns. Leaving `with` calls `remove()`."""

    def __init__(self, optimizer: FusedOptimizerLike) -> None:
        self._optimizer, self._lock = optimizer, Lock()  # autograd has a thread for each device
        self._hooks: dict[Tensor, Any] = {}
        self._tables: dict[Tensor | None, Table] = {}  # None has the table of `finish_step`
        self._group_and_seed: dict[Tensor, tuple[int, int]] = {}
        self._stepped: set[Tensor] = set()
        self._terms: Terms | None = None  # from a step's first gradient until `finish_step`
        self._revision: int | None = None  # of the penalty, when the terms were taken
        refuse_shared_params(optimizer)
        self._read_groups()
        shards = (sharding.local(param) for param in self._group_and_seed if is_trainable(param))
        addresses = [shard.data_ptr() for shard in shards if shard.numel()]
        if len({*addresses}) < len(addresses):
            raise _refusal("parameters that share memory; tie them as one Parameter")
        backward.watch_ddp_forward()
        backward.watch_loss_scaling()
        self._refuse_ddp()
        self._add_hooks()
        _active_handles.add(self)

    def remove(self) -> None:
        """Stops stepping in backward. The next `step()` skips parameters that have moved."""
        _active_handles.discard(self)
        backward.forget_loss_scaling()  # a refused scaler never reaches its `update`
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._tables.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.remove()
        if error:
            self.abandon_step()

    @property
    def pending(self) -> bool:
        """Whether `optimizer.step()` must go through `finish_step`."""
        return self in _active_handles or bool(self._stepped)

    def abandon_step(self) -> None:
        """Gives up a step that has begun. Weights that have moved stay moved."""
        self._stepped, self._terms = set(), None

    def finish_step(self) -> None:
        """Updates the parameters that the backward pass did not reach."""
        optimizer: Any = self._optimizer
        if hasattr(optimizer, "found_inf"):
            raise _refusal(_SCALER)
        self._read_groups()
        if self._lacks_terms():
            self._terms = optimizer.step_terms()
        rest = [param for param in self._group_and_seed if param not in self._stepped]
        self._update(rest, None, dry_run=not self._stepped and is_state_init_step(optimizer))
        self.abandon_step()
        if self in _active_handles:
            self._add_hooks()

    def _on_gradient(self, param: Tensor) -> None:
        sharding.wait_for_offloaded_grad(param)
        with self._lock:
            if backward.loss_is_scaled() or param in self._stepped:
                param.grad = None
                raise _refusal(
                    _SCALER
                    if backward.loss_is_scaled()
                    else "a second gradient for a parameter before step(), as from gradient "
                    "accumulation, reentrant checkpointing or a backward pass that raised"
                )
            if self._lacks_terms():
                self._begin_step()
            if param in self._group_and_seed:
                self._update([param], param)
                self._stepped.add(param)
                param.grad = None

    def _lacks_terms(self) -> bool:
        penalty = self._optimizer.penalty
        return self._terms is None or self._revision != (penalty and penalty.revision)

    def _begin_step(self) -> None:
        """A Kronecker term depends on several weights, so terms are taken before any has moved."""
        penalty = self._optimizer.penalty
        self._read_groups()
        self._refuse_ddp()  # a model is often wrapped after its optimizer is made
        if penalty and any(map(sharding.is_sharded, self._group_and_seed)):
            if penalty.has_kronecker_terms():
                raise _refusal("Kronecker terms under FSDP2")
            # During a pass, FSDP2 puts gathered copies in the place of the model's parameters.
            self._terms = penalty.weight_terms(follow_model=False)
        else:
            self._terms = self._optimizer.step_terms()
        self._revision = penalty.revision if penalty else None

    def _update(self, params: list[Tensor], key: Tensor | None, dry_run: bool = False) -> None:
        optimizer, groups = self._optimizer, dict[int, Group]()
        for param in params:
            number = self._group_and_seed[param][0]
            if number not in groups:
                groups[number] = {**optimizer.param_groups[number], "params": []}
            groups[number]["params"].append(param)
        if (table := self._tables.get(key)) is None:
            table = self._tables[key] = copy(optimizer.table)
        table.rounding_seeds = [self._group_and_seed[param][1] for param in params]
        optimizer.update(table, [*groups.values()], self._terms or {}, dry_run)

    def _read_groups(self) -> None:
        """Finds each parameter's group, and the rounding seed that the ordinary step gives it."""
        optimizer = self._optimizer
        if optimizer.max_grad_norm is not None:
            raise _refusal("max_grad_norm, which needs all the gradients at once")
        seeds, groups = optimizer.table.rounding_seeds, enumerate(optimizer.param_groups)
        rows = ((number, param) for number, group in groups for param in group["params"])
        self._group_and_seed = {}
        for row, (number, param) in enumerate(rows):
            seed = seeds[row] if row < len(seeds) else row
            self._group_and_seed.setdefault(param, (number, seed))

    def _add_hooks(self) -> None:
        """Hooks the parameters that are new or were unfrozen."""
        if self._optimizer.penalty:
            self._optimizer.penalty.weight_terms()  # follows the model, which a hook may not
        for param in self._group_and_seed:
            if param not in self._hooks and is_trainable(param):
                self._hooks[param] = param.register_post_accumulate_grad_hook(self._on_gradient)

    def _refuse_ddp(self) -> None:
        wrappers = (ddp for ddp in backward.ddp_wrappers if hasattr(ddp, "module"))
        if any(param in self._group_and_seed for ddp in wrappers for param in ddp.parameters()):
            raise _refusal("DistributedDataParallel (DDP), which averages gradients after the pass")
