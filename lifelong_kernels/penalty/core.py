"""Any number of tasks, folded into one importance and one anchor for each weight."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._compat import dcp
from .._compat.compiler import uncompiled
from .._native import buffers, quantization, table
from .._native.extension import _C
from .._native.table import StateEntry, Table
from ..checkpoint import safetensors_file
from ..distributed import sharding
from . import folding, kronecker, kronecker_math, running_statistics, saving
from .diagonal import STREAMS, Term, Terms, check_number, is_trained, placed, refitted, specs_for
from .names import Names
from .summary import Summary, summarize
from .term_set import Tracker


class BasePenalty(Tracker):
    """`lk.Penalty`, but for what concerns optimizers."""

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
        super().__init__(model)
        self._on_device: Tensor | None = None  # the strength, for a CUDA graph to read
        self.strength = strength
        self.compact = quantization.check_compact(compact)
        self.backend = ops.check_backend(backend)
        self.tasks = 0  # how many have been consolidated
        self.budget_steps: int | None = None  # for how many a Budget has set the strength since
        self.applied = False  # whether any step has taken its gradient
        self.restored = False  # whether the terms, and that count, are as they were loaded
        self._values = Table("PenaltyValue", STREAMS, STREAMS)
        self._grads, self._folds = Table("PenaltyGrad", STREAMS), Table("Fold", STREAMS)

    @property
    def strength(self) -> float:
        return self._strength

    @strength.setter
    def strength(self, value: float) -> None:
        self._strength = check_number("strength", value, _C.max_strength)
        if self._on_device is not None:
            self._on_device.fill_(self._strength)

    @torch.no_grad()
    def consolidate(
        self,
        importance: Mapping[str, Any] | float,
        *,
        decay: float = 1.0,
        online: bool = False,
        floor: float = 0.0,
    ) -> None:
        """Adds a task that is anchored at the current weights. It takes effect whole or not at all.

        Args:
            importance: A tensor for each parameter name, or one number for every trainable weight.
                It may have `lk.kronecker`'s factors for each layer too, or instead.
            decay: Scales the earlier tasks.
            online: Moves the earlier tasks' anchor to the current weights too.
            floor: Adds this share of the mean importance to every weight's, so that none is free.
        """
        floor = check_number("floor", floor, 1e38)
        settings = {"decay": check_number("decay", decay, 1e38), "online": online, "uniform": 0.0}
        old, names = self.follow(), Names(self.model, self._named)
        additions: Mapping[Tensor, Tensor | None]
        if isinstance(importance, Mapping):
            additions, factors = folding.read(importance, names)
        else:
            settings["uniform"] = check_number("importance", importance, 1e38) * (1 + floor)
            additions, factors = dict.fromkeys(filter(is_trained, names.places)), {}
        if not (additions or factors):
            raise ValueError("importance covers no parameter")

        terms, layers = old, self._layers
        if factors or (layers and (decay != 1 or online)):
            layers = kronecker.consolidated(
                self.model, layers, factors, settings["decay"], online, floor
            )
            for layer, term in layers.items():
                term.place = names.modules[layer]
        if new := [param for param in additions if param not in old]:
            made = buffers.reuse_or_allocate([specs_for(param, {}, self.compact) for param in new])
            terms = placed(old | dict(zip(new, map(Term, made), strict=True)), names)
        others = [p for p in old if p not in additions] if decay != 1 or online else []
        stochastic = bool(self.compact and self.tasks)  # or a small task would be rounded away
        if stochastic:
            self._folds.rounding_seeds = [
                (self.tasks << 20) + i & 0xFFFFFFFF for i in range(len(terms))
            ]
        fold = folding.Fold(self._folds, terms, additions, others, self.prepare)
        fold.check(terms, self.backend)
        if floor and isinstance(importance, Mapping):
            settings["uniform"] = floor * folding.mean(additions)
        check_number("the floor's importance", settings["uniform"], 1e38)
        records = self._records if self.holds_statistics else {}
        records = running_statistics.recorded(self.model, names) | records

        tasks, kept = self.tasks + 1, 0.0 if online else settings["decay"]
        constants = {id(param): term.constant for param, term in terms.items()}

        def finish() -> None:
            leftovers = fold.run(settings, self.backend, stochastic)
            if new or layers is not self._layers:
                self._hold(terms, layers)
            self.tasks, self.revision = tasks, self.revision + 1
            self.budget_steps, self.restored = None, False
            self._keep(records, self.holds_statistics)
            for params, sums in leftovers:
                for position, leftover in table.sum_per_row(sums).items():
                    param = params[position]
                    terms[param].constant = kept * constants[id(param)] + leftover
            self._constant = sum(term.constant for term in terms.values())

        try:
            finish()
        except BaseException:
            finish()  # a fold in place cannot be undone, so an interrupted one is completed
            raise

    @uncompiled
    def value(self) -> Tensor:
        """The penalty at the current weights: 0-dim, float64, no graph. All ranks must call it."""
        value = self.distance(self._strength)
        return value.add_(self._strength * self._constant) if self._constant else value

    def distance(self, strength: float = 1.0) -> Tensor:
        """The value at this strength, less the constant that no move of the weights can change."""
        terms = self.follow()
        if self._layers:
            layers = kronecker_math.value(self.model, self._layers).mul_(strength)
            return (
                sharding.sum_scalars([self._diagonal_value(terms, strength), layers])
                if terms
                else layers
            )
        return self._diagonal_value(terms, strength)

    def _diagonal_value(self, terms: Terms, strength: float) -> Tensor:
        if not terms:
            device = next((p.device for p in self.model.parameters()), None)
            return torch.zeros((), dtype=torch.float64, device=device)
        copies: dict[Tensor, StateEntry] = {}  # reading converts no term for good

        def prepare(rows: list[tuple[Tensor, int]]) -> None:
            copies.update(refitted(terms, dict(rows), self.compact))

        work = self._values.collect_work(self._groups, (terms, copies), prepare)
        return table.sum_all_rows(work.run("PenaltyValue", self._groups, strength, self.backend))

    @uncompiled
    def add_to_grads(self) -> None:
        """Adds the penalty's gradient to `.grad`. Call it once a step, after any unscaling."""
        terms = self.pulls()
        groups = self._groups if terms is self._terms else [{"params": [*terms]}]
        work = self._grads.collect_work(groups, (terms,), self.prepare)
        work.run("PenaltyGrad", self._groups, self.step_strength(), self.backend)

    def summary(self) -> Summary:
        """For each tensor: its share of the importance, the share unprotected, and its drift."""
        terms, layers = self._read(), kronecker_math.sums(self.model, self._layers)
        return summarize(
            terms, layers, running_statistics.drifts(self._records), self.holds_statistics
        )

    def state_dict(self) -> dict[str, Any]:
        state, guard = self.pack(), dcp.guard()
        return state | {
            k: {n: quantization.map_tensors(guard, v) for n, v in state[k].items()} for k in STREAMS
        }

    def pack(self) -> dict[str, Any]:
        terms = self._read()
        notes = saving.Notes(self._records, self.holds_statistics, self.budget_steps)
        return saving.pack(terms, self._layers, self.strength, self.tasks, notes)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the penalty, strength included. If it raises, nothing has changed."""
        unpacked = self.unpack(state)
        if state["anchor"] and not state["constants"]:
            raise ValueError(
                "the checkpoint's penalty is empty and would erase this one; to mean that, call "
                "penalty.release(*penalty.terms)"
            )
        self.restore(unpacked)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file. All ranks of a sharded model must call it."""
        if not self.terms:
            raise ValueError("the penalty is empty; consolidate before you save it")
        safetensors_file.write(self.pack(), path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replaces the penalty by what `save` wrote. If it raises, nothing has changed."""
        self.restore(self.unpack(safetensors_file.read(path), grown=False))

    # What follows is for the code that applies the penalty.

    def step_strength(self) -> float | Tensor:
        """For a step's kernel. A captured one reads it from the device, as its replays must."""
        live, self.applied = self._on_device, True
        return live if live is not None and self._is_captured() else self._strength

    def pulls(self, stiff: bool = False) -> Mapping[Tensor, StateEntry]:
        """Diagonal terms with the whole penalty's gradient at the current weights, for one step."""
        terms = self.follow()
        if not self._layers:
            return terms

        def own(param: Tensor) -> StateEntry | None:
            if param in terms:
                self.prepare([(param, 0)])
            return terms.get(param)

        return {**terms, **kronecker_math.tangents(self.model, self._layers, own, stiff)}

    def prepare(self, rows: Iterable[tuple[Tensor, int]]) -> None:
        """Converts the terms of a table's rows to suit parameters that have moved or grown."""
        params = dict(rows)
        for param, tensors in refitted(self._terms, params, self.compact).items():
            self._terms[param].update(tensors)
        if self._on_device is None and (cards := [p.device for p in params if p.is_cuda]):
            with torch.inference_mode(False):
                scalar = buffers.allocate_bytes(8, cards[0]).view(torch.float64)[0]
            self._on_device = scalar.fill_(self._strength)

    def unpack(self, state: Mapping[str, Any], grown: bool = True) -> saving.Unpacked:
        """Checks and copies saved state, for `restore`. Parameters may have `grown` since."""
        return saving.unpack(state, Names(self.model), *self.held, self.compact, grown)

    def restore(self, state: saving.Unpacked) -> None:
        held = state.notes.held or self.holds_statistics
        self._hold(state.terms, state.layers)
        self.strength, self.tasks = state.strength, state.tasks
        self.budget_steps, self.restored = state.notes.budget_steps, True
        self._keep(state.notes.records, False)
        if held:
            self.hold_statistics()

    def _read(self) -> list[tuple[Tensor, Term, Mapping[str, Tensor]]]:
        """Each parameter with its term, and that term's tensors in a form that suits it."""
        terms = self.follow()
        copies = refitted(terms, terms, self.compact)
        return [(param, term, copies.get(param, term)) for param, term in terms.items()]

    def __repr__(self) -> str:
        count = len(self._terms) + len(self._layers)
        return f"Penalty(strength={self.strength}, protecting {count} tensors)"
