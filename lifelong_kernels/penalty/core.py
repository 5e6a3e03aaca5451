"""`Penalty`: it owns the terms and the strength, and lends them to optimizers and budgets."""

import os
from collections.abc import Callable, Iterable, Mapping
from itertools import starmap
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import ops
from .._checks import check_number, is_trainable
from .._compat import rwkv
from .._compat.compiler import uncompiled
from .._native import buffers, quantization
from .._native.extension import _C
from .._native.table import StateEntry, Table, sum_all_rows
from ..checkpoint import safetensors_file
from ..checkpoint.schema import Extras, SavedPenalty, SavedTerm, from_state_dict, to_state_dict
from ..distributed import sharding
from ..optim.attach import attach
from ..optim.projections import Factors, add_to_grad
from ..optim.protocols import TERM_STREAMS, Group, Terms, Usage
from . import diagonal, folding, kronecker, kronecker_math, low_rank, low_rank_tasks
from .names import Names
from .running_statistics import RunningStatistics
from .summary import Summary, summarize
from .term_set import TermSet

_MAX_IMPORTANCE = 1e38  # within float32's range


class Penalty:
    """Holds a model's weights near where earlier tasks left them, as EWC, MAS and SCP do.

    The penalty is `strength * sum(importance * (weight - anchor)**2)`, summed over the tasks that
    `consolidate` has added. Do not add it to the loss: pass it to an optimizer as `penalty=`, or
    call `attach`. Each parameter's share is its *term*. A term stays with its parameter when the
    model is moved, cast, wrapped, sharded or grown.

    Args:
        model: The model to protect.
        strength: The lambda of the formula, which has no factor 1/2. It can be set at any time.
        compact: True keeps the importance in bfloat16, and "8bit" in 8 bits. Both keep the anchor
            in its weight's dtype. See docs/storage.md.
        backend: "native" (C++ or CUDA), "triton", or "auto" for whichever can run.

    Attributes:
        tasks: How many tasks have been consolidated.
        revision: A number that changes whenever the terms do.

    Raises:
        TypeError: If `model` is no `nn.Module`, or `strength` is no number.
        ValueError: If `strength` is negative, NaN, or 1e38 or more.

    Example:
        >>> model = torch.nn.Linear(4, 3)
        >>> old_batches = [(torch.randn(8, 4), torch.randint(3, (8,)))]
        >>> penalty = lk.Penalty(model, strength=100.0)
        >>> penalty.consolidate(lk.ewc(model, old_batches))
        >>> optimizer = lk.AdamW(model.parameters(), penalty=penalty)
    """

    _is_captured = staticmethod(torch.cuda.is_current_stream_capturing)

    def __init__(
        self,
        model: nn.Module,
        strength: float,
        *,
        compact: quantization.Compact = False,
        backend: str = "auto",
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._device_strength: Tensor | None = None  # a copy that a CUDA graph can read
        self.model, self.usage, self.tasks, self.revision = model, Usage(), 0, 0
        self.strength = strength
        self.compact = quantization.check_compact(compact)
        self.backend = ops.check_backend(backend)
        self._set_terms(TermSet({}, {}, {}))
        self._statistics = RunningStatistics(model)
        self._follows_saved_hold = True
        self._optimizers: Any = ()  # a WeakSet once there is one
        self._anchor_users: Any = ()  # likewise
        self._value_table = Table("PenaltyValue", TERM_STREAMS, TERM_STREAMS)
        self._grad_table = Table("PenaltyGrad", TERM_STREAMS)
        self._fold_table = Table("Fold", TERM_STREAMS)

    @property
    def strength(self) -> float:
        """The lambda of the formula. A new value takes effect at the next step."""
        return self._strength

    @strength.setter
    def strength(self, value: float) -> None:
        self._strength = check_number("strength", value, _C.max_strength)
        self.usage = self.usage._replace(capped=False)
        if self._device_strength is not None:
            self._device_strength.fill_(self._strength)

    @torch.no_grad()
    def consolidate(
        self,
        importance: Mapping[str, Any] | float,
        *,
        decay: float = 1.0,
        online: bool = False,
        floor: float = 0.0,
        low_rank_floor: float | None = None,
    ) -> None:
        """Adds a task, anchored at the current weights. Call it when training on that task ends.

        Diagonal terms of all tasks are folded into one, so they cost the same for any number of
        tasks. All ranks of a sharded model must call it.

        Args:
            importance: `{parameter name: tensor}`, as from `lk.ewc`, `lk.mas` or `lk.scp`; the
                result of `lk.kronecker`, or both merged; or one number for every trainable weight.
            decay: Multiplies the importance of the earlier tasks.
            online: Moves the anchor of the earlier tasks to the current weights too.
            floor: Adds this share of the mean importance to each weight, so that none is free.
            low_rank_floor: Takes the place of `floor` for low-rank terms. Above 0, it costs those
                weights an importance and an anchor each, as a diagonal term does.

        Raises:
            ValueError: For an unknown name, a wrong shape, or NaN, inf or a negative importance.
                The penalty is then unchanged.

        Example:
            >>> model = torch.nn.Linear(4, 3)
            >>> penalty = lk.Penalty(model, strength=1.0)
            >>> penalty.consolidate({"weight": torch.ones(3, 4)})
            >>> list(penalty.terms)
            ['weight']
        """
        floor = check_number("floor", floor, _MAX_IMPORTANCE)
        low_rank_floor = floor if low_rank_floor is None else low_rank_floor
        low_rank_floor = check_number("low_rank_floor", low_rank_floor, _MAX_IMPORTANCE)
        decay = check_number("decay", decay, _MAX_IMPORTANCE)
        rwkv.restore_training_scale(self.model)
        terms = self.term_set()
        names = Names(self.model, terms.params_by_name)
        additions: Mapping[Tensor, Tensor | None]
        if isinstance(importance, Mapping):
            (additions, entries, factors), uniform = folding.read_importance(importance, names), 0.0
        else:
            uniform = check_number("importance", importance, _MAX_IMPORTANCE) * (1 + floor)
            additions, entries, factors = (
                dict.fromkeys(filter(is_trainable, names.locations)),
                {},
                {},
            )
        if not (additions or entries or factors):
            raise ValueError("importance covers no parameter")

        changes_earlier, layers = decay != 1 or online, terms.kronecker
        if factors or (layers and changes_earlier):
            layers = kronecker.consolidated(names, layers, factors, decay, online, floor)
        weights, constants = terms.low_rank, {}
        if entries or (weights and changes_earlier):
            weights, means = low_rank_tasks.consolidated(names, weights, entries, decay, online)
            constants = {p: low_rank_floor * mean for p, mean in means.items() if low_rank_floor}
        check_number("the floor's importance", max(constants.values(), default=0), _MAX_IMPORTANCE)
        new = [param for param in (*additions, *constants) if param not in terms.diagonal]
        if new or layers is not terms.kronecker or weights is not terms.low_rank:
            by_param = terms.diagonal | diagonal.zero_terms(new, self.compact)
            terms = TermSet(diagonal.in_model_order(by_param, names), weights, layers)
        if changes_earlier:
            constants = {p: 0.0 for p in terms.diagonal if p not in additions} | constants
        # Rounding to nearest would drop a small task from a compact importance.
        seed = self.tasks if self.compact else 0
        fold = folding.Fold(self._fold_table, terms.diagonal, additions, constants, self, seed)
        if floor and isinstance(importance, Mapping):
            uniform = floor * folding.mean(additions)
        check_number("the floor's importance", uniform, _MAX_IMPORTANCE)
        records, tasks = self._statistics.current(names), self.tasks + 1
        self._recall_anchors()

        def commit() -> None:
            fold.run(decay, online, uniform)
            self._set_terms(terms)
            self._statistics.replace(records, self._statistics.held)
            self.tasks, self.usage = tasks, self.usage._replace(budget_steps=None, loaded=False)

        try:
            commit()
        except BaseException:
            commit()  # a fold in place cannot be undone, so an interrupted one is completed
            raise

    def attach(self, optimizer: Optimizer, *, save: bool = True) -> None:
        """Makes any torch optimizer apply the penalty at each step.

        The penalty's gradient is added to `.grad` just before the step. `lk.SGD`, `lk.Adam` and
        `lk.AdamW` fuse it into the step instead, and take the penalty as `penalty=` too.

        Args:
            optimizer: Its class is changed to a subclass, which cannot be copied or pickled.
            save: Whether the optimizer's `state_dict()` includes the penalty.

        Raises:
            ValueError: If the optimizer applies a penalty already.

        Example:
            >>> model = torch.nn.Linear(4, 3)
            >>> lk.Penalty(model, strength=1.0).attach(torch.optim.RMSprop(model.parameters()))
        """
        self._optimizers = WeakSet([*self._optimizers, attach(self, optimizer, save)])

    @uncompiled
    def add_to_grads(self) -> None:
        """Adds the penalty's gradient to `.grad`, for an optimizer that does not apply the penalty.

        Call it once a step, after any unscaling and clipping.

        Raises:
            RuntimeError: If an optimizer applies this penalty too.
        """
        if any(optimizer.penalty is self for optimizer in self._optimizers):
            raise RuntimeError(
                "an optimizer applies this penalty already, so it would count twice. If that "
                "optimizer is no longer in use, delete it and call gc.collect()"
            )
        terms = self.step_terms()
        groups = self._terms.groups if terms is self._terms.entries else [{"params": [*terms]}]
        work = self._grad_table.collect_work(groups, (terms,), self.prepare_rows)
        work.run("PenaltyGrad", self._terms.groups, self.step_strength(), self.backend)
        self.add_low_rank_gradients(groups)

    @uncompiled
    def value(self) -> Tensor:
        """Returns the penalty at the current weights, for logging.

        The result is a 0-dim float64 tensor with no autograd graph. All ranks must call it.
        """
        value = self.distance(self._strength)
        return value.add_(self._strength * self._constant) if self._constant else value

    def summary(self) -> Summary:
        """Returns a table of where the importance lies, and how far the weights have drifted.

        It is a dict with a row for each term and running statistic. All ranks must call it.

        Example:
            >>> penalty = lk.Penalty(torch.nn.Linear(3, 1), strength=1.0)
            >>> penalty.consolidate(1.0)
            >>> print(penalty.summary())
            parameter  importance  unprotected     drift
            weight          75.0%         0.0%  0.00e+00
            bias            25.0%         0.0%  0.00e+00
        """
        terms = self.term_set()
        layers = [*kronecker_math.totals(self.model, terms.kronecker)]
        layers += starmap(low_rank.totals, terms.low_rank.items())
        return summarize(diagonal.readable(terms.diagonal, self.compact), layers, self._statistics)

    @property
    def terms(self) -> dict[str, Any]:
        """Each term, by the name of its parameter or LoRA layer. Lost terms are included."""
        return self.term_set(allow_lost=True).by_name()

    @property
    def lost(self) -> list[str]:
        """The names of the terms whose parameter has shrunk, left the model or been replaced.

        Every step raises while there is one. To drop them, call `release(*penalty.lost)`.
        """
        self._follow_model()  # always, as a parameter can shrink in place
        return [*self.terms][: len(self._terms.lost)]  # lost terms come first

    def release(self, *names: str) -> None:
        """Stops protecting these parameters or LoRA layers, and frees their terms.

        Raises:
            ValueError: If a name is neither a term's nor a parameter's.
        """
        terms = self.terms
        if unknown := {*names} - terms.keys() - Names(self.model).params.keys():
            raise ValueError(f"the penalty does not protect {unknown.pop()!r}")
        self._recall_anchors()
        self._set_terms(self._terms.without(terms[name] for name in names if name in terms))

    def hold_statistics(self, hold: bool = True) -> None:
        """Makes BatchNorm and the like normalize with the statistics that `consolidate` recorded.

        Running statistics have no gradient, so no term can protect them. Held layers stay in
        evaluation mode, whatever `model.train()` says. `hold=False` releases them.
        """
        has_terms = bool(self.terms)
        self._statistics.hold(bool(hold), has_terms)

    @property
    def holds_statistics(self) -> bool:
        """Whether `hold_statistics` is on."""
        return self._statistics.held

    def state_dict(self) -> dict[str, Any]:
        """Returns the terms and the strength, without copying them.

        An optimizer's state includes them too. With torch.distributed.checkpoint, save the
        optimizer instead: that loader fills only tensors that exist, and an empty penalty has none.
        """
        return to_state_dict(self.export())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the terms and the strength by a copy of what `state_dict` returned.

        Raises:
            ValueError: If the state is damaged or fits another model. Nothing has changed then.
        """
        self.prepare_load(from_state_dict(state))()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the penalty to one safetensors file, to publish beside a model.

        The file is written atomically. All ranks of a sharded model must call it.

        Raises:
            ValueError: If the penalty is empty.
        """
        if not self.terms:
            raise ValueError("the penalty is empty; consolidate before you save it")
        params: Any = self._terms.entries
        meshes = {param.device_mesh for param in params if sharding.is_sharded(param)}
        safetensors_file.write(self.state_dict(), path, meshes)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replaces the terms and the strength by those in a file that `save` wrote.

        Raises:
            ValueError: If the file is damaged or fits another model. Nothing has changed then.
        """
        self.prepare_load(from_state_dict(safetensors_file.read(path)), may_have_grown=False)()

    # The remaining methods are for this package's optimizers and budget, not for users.

    def term_set(self, allow_lost: bool = False) -> TermSet:
        """Internal. The terms, under the model's current parameters and layers."""
        if self._terms.is_stale():
            self._follow_model()
            if self._terms.lost and not allow_lost:
                raise diagonal.lost_error(self._terms.lost)
        return self._terms

    def weight_terms(self, follow_model: bool = True) -> Terms:
        """Internal. Each parameter's diagonal term, or an empty entry if its term is low-rank."""
        return (self.term_set() if follow_model else self._terms).entries

    def has_low_rank_terms(self) -> bool:
        """Internal. Like the next two methods, it does not look at the model."""
        return bool(self._terms.low_rank)

    def low_rank_factors(self, param: Tensor) -> Factors | None:
        """Internal. The parameter's low-rank term, for this rank's shard."""
        term = self._terms.low_rank.get(param)
        return term.follow(param) if term else None

    def add_low_rank_gradients(self, groups: list[Group], scale: Any = None) -> None:
        """Internal. Completes the rule PenaltyGrad, which has made these gradients writable."""
        for group in groups if self._terms.low_rank else ():
            for param in dict.fromkeys(group["params"]):
                if param.requires_grad and (factors := self.low_rank_factors(param)):
                    add_to_grad(factors, param, self.step_strength(), scale, group.get("maximize"))

    def is_at_anchor(self) -> bool:
        """Internal. Whether nothing has moved since `consolidate`. All ranks must call it."""
        has_drift = any(row.drift for row in self.summary().values())
        anchored = [term.is_anchored_at(param) for param, term in self._terms.low_rank.items()]
        return all(anchored) and not has_drift

    def has_kronecker_terms(self) -> bool:
        """Internal. It does not look at the model, so a hook of the backward pass may call it."""
        return bool(self._terms.kronecker)

    def parameter_names(self) -> dict[Tensor, str]:
        """Internal. The name that each of the model's parameters has in saved state."""
        return {param: location.name for param, location in Names(self.model).locations.items()}

    def step_terms(self, bound_curvature: bool = False) -> Terms:
        """Internal. Diagonal terms that have the whole penalty's gradient at the current weights.

        With `bound_curvature`, their importance is also an upper bound on the curvature.
        """
        terms = self.term_set()
        if not terms.kronecker:
            return terms.entries
        lora = kronecker_math.as_diagonal_terms(self, self.model, terms, bound_curvature)
        return terms.entries | lora

    def step_strength(self) -> float | Tensor:
        """Internal. The strength for a step's kernel: a device tensor during CUDA graph capture."""
        if not self.usage.applied:
            self.usage = self.usage._replace(applied=True)
        on_device = self._device_strength
        return on_device if on_device is not None and self._is_captured() else self._strength

    def cap_strength(self, strength: float) -> None:
        """Internal. Lowers the strength to what an attached optimizer is stable under."""
        self.strength = strength
        self.usage = self.usage._replace(capped=True)

    def record_budget(self, steps: int | None) -> None:
        """Internal. Notes that a Budget has set the strength for `steps` steps, or none does."""
        self.usage = self.usage._replace(budget_steps=steps, loaded=False)

    def lend_anchors(self, user: Any) -> None:
        """Internal. Calls `user.copy_anchors(loading)` before any anchor changes or is dropped."""
        self._anchor_users = WeakSet([*self._anchor_users, user])

    def recorded_statistics(self) -> dict[Tensor, Tensor]:
        """Internal. The value that each running statistic had at the last `consolidate`."""
        return self._statistics.recorded()

    def ignore_saved_hold(self) -> None:
        """Internal. From now on, a load does not switch `hold_statistics` on."""
        self._follows_saved_hold = False

    def distance(self, strength: float = 1.0) -> Tensor:
        """Internal. The value at this strength, less the constant that folding tasks leaves."""
        terms, values = self.term_set(), []
        if terms.diagonal:
            copies: dict[Tensor, StateEntry] = {}  # a model may be cast just for an evaluation

            def convert(rows: list[tuple[Tensor, int]]) -> None:
                copies.update(diagonal.converted(terms.diagonal, dict(rows), self.compact))

            work = self._value_table.collect_work(
                terms.diagonal_groups, (terms.diagonal, copies), convert
            )
            values += [sum_all_rows(work.run("PenaltyValue", terms.groups, strength, self.backend))]
        if terms.kronecker:
            values += [kronecker_math.value(self.model, terms.kronecker).mul_(strength)]
        values += [low_rank.value(*each).mul_(strength) for each in terms.low_rank.items()]
        if values:
            return sharding.sum_scalars(values)
        device = next((param.device for param in self.model.parameters()), None)
        return torch.zeros((), dtype=torch.float64, device=device)

    def prepare_rows(self, rows: Iterable[tuple[Tensor, int]]) -> None:
        """Internal. Converts the terms of a table's rows whose parameters have moved or grown."""
        params, terms = dict(rows), self._terms.diagonal
        for param, tensors in diagonal.converted(terms, params, self.compact).items():
            terms[param].update(tensors)
        if self._device_strength is None and (gpus := [p.device for p in params if p.is_cuda]):
            with torch.inference_mode(False):
                scalar = buffers.allocate_bytes(8, gpus[0]).view(torch.float64)[0]
            self._device_strength = scalar.fill_(self._strength)

    def placeholder_term(self, param: Tensor) -> dict[str, Any]:
        """Internal. A diagonal term of zeros in this penalty's storage, which takes no memory."""
        specs = diagonal.specs_for(param, {}, self.compact)
        return {key: buffers.zeros_without_memory(spec) for key, spec in specs.items()}

    def export(self) -> SavedPenalty:
        """Internal. Everything that is saved, by name. The tensors are not copied."""
        terms = self.term_set()
        rows = diagonal.readable(terms.diagonal, self.compact)
        saved = {term.location.name: SavedTerm(tensors, term.constant) for _, term, tensors in rows}
        layers = {term.location.name: term.export() for term in terms.kronecker.values()}
        extras = Extras(
            statistics=self._statistics.export(),
            held=self._statistics.held,
            budget_steps=self.usage.budget_steps,
        )
        for param, term in terms.low_rank.items():
            if term.shape != param.shape:
                term.follow(param)
        weights = {term.location.name: term.export() for term in terms.low_rank.values()}
        return SavedPenalty(self.strength, self.tasks, saved, layers, weights, extras)

    def prepare_load(
        self, saved: SavedPenalty, may_have_grown: bool = True, assign: bool = False
    ) -> Callable[[], None]:
        """Internal. Checks and copies saved state, and returns the function that loads it."""
        names, fits = Names(self.model), buffers.fits_in if may_have_grown else torch.Size.__eq__
        records = self._statistics.read(saved.extras.statistics, names, fits)
        layers = kronecker.read_saved(saved.layers, names, self._terms.kronecker)
        weights = low_rank_tasks.read_saved(saved.low_rank, names, fits)
        live = None if assign else self._terms.diagonal
        loaded = diagonal.read_saved(saved.terms, names, live, self.compact, fits)

        def commit() -> None:
            held = self._statistics.held or (saved.extras.held and self._follows_saved_hold)
            kept = self._terms.diagonal.items()
            if not all(p in loaded and loaded[p].anchor is term.anchor for p, term in kept):
                self._recall_anchors(loading=True)
            self._set_terms(TermSet(loaded, weights, layers))
            self.strength, self.tasks = saved.strength, saved.tasks
            self.usage = self.usage._replace(budget_steps=saved.extras.budget_steps, loaded=True)
            self._statistics.replace(records, False)
            if held:
                self.hold_statistics()

        return commit

    def _recall_anchors(self, loading: bool = False) -> None:
        for user in self._anchor_users:
            user.copy_anchors(loading)

    def _follow_model(self) -> None:
        names = Names(self.model)
        self._set_terms(self._terms.relocated(names))
        self._statistics.relocate(names)

    def _set_terms(self, terms: TermSet) -> None:
        self._terms, self.revision = terms, self.revision + 1
        self._constant = sum(term.constant for term in terms.diagonal.values())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_optimizers": (), "_anchor_users": ()}

    def __repr__(self) -> str:
        count = len(self._terms.entries) + len(self._terms.kronecker)
        return f"Penalty(strength={self.strength}, protecting {count} tensors)"
