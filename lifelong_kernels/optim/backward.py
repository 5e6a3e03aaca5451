"""Stepping each parameter as soon as its gradient is complete, so that no gradient is kept."""

from collections.abc import Mapping
from copy import copy
from threading import Lock
from typing import Any, Self
from weakref import WeakSet

from torch import Tensor

from .._compat import backward
from .._compat.optimizers import is_priming_step
from .._native.table import StateEntry, Table
from ..distributed import sharding
from ..penalty.diagonal import is_trained


def refusal(obstacle: str) -> RuntimeError:
    return RuntimeError(f"step_in_backward does not work with {obstacle}; use the ordinary step")


SCALER = "a loss scaler (GradScaler), which must see every gradient before the first weight moves"
_ACTIVE: WeakSet["StepInBackward"] = WeakSet()


def check_rivals(optimizer: Any) -> None:
    """An optimizer that steps in backward goes on doing so after its last name is gone."""
    for handle in _ACTIVE or ():
        own = (param for group in optimizer.param_groups for param in group["params"])
        if handle._optimizer is not optimizer and any(param in handle._hooks for param in own):
            raise RuntimeError(
                "another optimizer steps these parameters in backward; remove() its handle first"
            )


class StepInBackward:
    """What `optimizer.step_in_backward()` returns. `remove()` ends it, as does leaving `with`."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._lock = optimizer, Lock()  # autograd has a thread for each device
        self._hooks: dict[Tensor, Any] = {}
        self._tables: dict[Tensor | None, Table] = {}  # for each parameter, and for `finish`
        self._places: dict[Tensor, tuple[int, int]] = {}  # each one's group and row id
        self._stepped: set[Tensor] = set()
        self._terms: Mapping[Tensor, StateEntry] | None = None  # from first gradient to `finish`
        self._revision: int | None = None  # the penalty's, when the terms were taken
        check_rivals(optimizer)
        self._survey()
        starts = [
            part.data_ptr()
            for p in self._places
            if is_trained(p) and (part := sharding.local(p)).numel()
        ]
        if len({*starts}) < len(starts):
            raise refusal("parameters that share memory; tie them as one Parameter")
        backward.watch_ddp_forward()
        self._refuse_ddp()
        self._follow()
        self.active = True
        _ACTIVE.add(self)

    def remove(self) -> None:
        """Parameters that have stepped already are still left out of the next `step()`."""
        self.active = False
        _ACTIVE.discard(self)
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._tables.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.remove()
        if error:
            self.forget()

    def forget(self) -> None:
        """Gives up a step that has begun. What has moved stays moved."""
        self._stepped, self._terms = set(), None

    @property
    def pending(self) -> bool:
        return self.active or bool(self._stepped)

    def finish(self) -> None:
        """Steps whatever the backward pass did not reach."""
        if hasattr(self._optimizer, "found_inf"):
            raise refusal(SCALER)
        self._survey()
        if self._lacks_terms():
            self._terms = self._optimizer._terms(self._optimizer.stiff)
        rest = [param for param in self._places if param not in self._stepped]
        self._step(rest, None, not self._stepped and is_priming_step(self._optimizer))
        self.forget()
        if self.active:
            self._follow()

    def _on_gradient(self, param: Tensor) -> None:
        with self._lock:
            if backward.scaled_passes:
                param.grad = None
                raise refusal(SCALER)
            if param in self._stepped:
                param.grad = None
                raise refusal(
                    "a second gradient for a parameter before step(), as from gradient "
                    "accumulation, reentrant checkpointing or a backward pass that raised"
                )
            if self._lacks_terms():
                self._begin()
            if param in self._places:
                self._step([param], param)
                self._stepped.add(param)
                param.grad = None

    def _lacks_terms(self) -> bool:
        penalty = self._optimizer.penalty
        return self._terms is None or self._revision != (penalty and penalty.revision)

    def _begin(self) -> None:
        """Kronecker terms depend on several weights, so they are taken before any has moved."""
        optimizer = self._optimizer
        self._survey()
        self._refuse_ddp()  # a model is often wrapped after its optimizer is made
        if optimizer.penalty and any(map(sharding.is_sharded, self._places)):
            # FSDP2 shows gathered copies in the model now, so the terms must not look at it.
            self._terms, layers = optimizer.penalty.held
            if layers:
                self._terms = None
                raise refusal("Kronecker terms under FSDP2")
        else:
            self._terms = optimizer._terms(optimizer.stiff)
        self._revision = optimizer.penalty and optimizer.penalty.revision

    def _step(self, params: list[Tensor], owner: Tensor | None, priming: bool = False) -> None:
        optimizer, groups = self._optimizer, dict[int, Any]()
        for param in params:
            index = self._places[param][0]
            if index not in groups:
                groups[index] = {**optimizer.param_groups[index], "params": []}
            groups[index]["params"].append(param)
        if (table := self._tables.get(owner)) is None:
            table = self._tables[owner] = copy(optimizer.table)
        table.rounding_seeds = [self._places[param][1] for param in params]
        optimizer._apply(table, [*groups.values()], self._terms, priming)

    def _survey(self) -> None:
        optimizer = self._optimizer
        if optimizer.max_grad_norm is not None:
            raise refusal("max_grad_norm, which needs all the gradients at once")
        ids, groups = optimizer.table.rounding_seeds, enumerate(optimizer.param_groups)
        self._places = {}
        for row, (index, param) in enumerate(
            (i, p) for i, group in groups for p in group["params"]
        ):
            self._places.setdefault(param, (index, ids[row] if row < len(ids) else row))

    def _follow(self) -> None:
        """Hooks the parameters that are new or have thawed, and lets the terms find theirs."""
        if self._optimizer.penalty:
            self._optimizer.penalty.follow()
        for param in self._places:
            if param not in self._hooks and is_trained(param):
                self._hooks[param] = param.register_post_accumulate_grad_hook(self._on_gradient)

    def _refuse_ddp(self) -> None:
        wrapped = (param for ddp in backward.ddp_wrappers for param in ddp.parameters())
        if any(param in self._places for param in wrapped):
            raise refusal("DistributedDataParallel (DDP), which averages gradients after the pass")
