"""`Budget`: when to measure the KL, when to shrink, when to warn, and what to save."""

import os
import warnings
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import asdict
from itertools import count
from math import isfinite
from typing import Any, NamedTuple

from .._checks import check_count, check_number
from .._compat.compiler import uncompiled
from .._native.extension import _C
from ..checkpoint import budget_file
from ..checkpoint.migrations import BUDGET_FORMAT, upgrade_budget
from ..execution import Forward
from ..penalty import Penalty
from . import causes
from .bound import Bound
from .control import START, Control
from .probes import Probes
from .reference import Reference
from .weights import ReferenceWeights

_DEFAULT_PROBES, _DEFAULT_POSITIONS = 8, 512  # the most probes, and the least positions in each
_ADAPTIVE_STEPS = 16  # momentum goes on pushing for about so long after a shrinking
# Attributes that are saved as they are, without the underscore.
_SAVED = (
    *("_kl", "steps", "every", "adaptive", "tasks", "reason", "shrinks"),
    *("_watchful_until", "_warned", "_off_anchor"),
)


class Row(NamedTuple):
    """One measurement in `budget.history`."""

    step: int
    kl: float  # after any shrinking
    strength: float  # as it was set after the measurement


class Budget:
    """Bounds how far a model's predictions on old data may change during training.

    The model's predictions and weights when the Budget is made are its *reference*. The Budget
    sets `penalty.strength` so that the KL from the reference stays a little below `kl`. If the KL
    passes `kl`, the Budget *shrinks* the change: it moves the weights toward the reference. All
    ranks must make the same calls. docs/budget.md has the details.

    Args:
        penalty: The penalty whose strength is set. An optimizer must apply it.
        batches: Old data that the importance was not estimated on. Each rank may pass its own.
        kl: The mean KL(reference || current), in nats for each sample or valid position. With
            None, the Budget only measures.
        forward: `(model, batch) -> logits`, as in `lk.ewc`.
        every: The steps from one measurement to the next. By default each step measures.
        probes: Into how many parts the batches are split, at most. A measurement takes one part.
            The default is 1 if `every` is given, and else up to 8 parts of 512 positions or more.
        adaptive: After a shrinking, each of the next 16 steps measures, whatever `every` is.
        likelihood: "softmax", "bernoulli" or "gaussian", as in `lk.ewc`.
        restart: Take a new reference, although the penalty was saved under another Budget.
        group: The process group that trains this model, if it is not the default group.

    Attributes:
        history: A row `(step, kl, strength)` for each step that has measured.
        shrinks: How often the change has been shrunk.
        reason: The likely cause while shrinking does most of the work, and else None.

    Raises:
        ValueError: If `kl` is not above 0, or `batches` has no sample or too many positions.

    Example:
        >>> model = torch.nn.Linear(4, 3)
        >>> penalty = lk.Penalty(model, strength=1.0)
        >>> penalty.consolidate(1.0)
        >>> optimizer = lk.AdamW(model.parameters(), lr=1.0, penalty=penalty)
        >>> budget = lk.Budget(penalty, [torch.randn(64, 4)], kl=0.1)
        >>> model(torch.ones(4))[0].backward()
        >>> optimizer.step()
        >>> budget.step()
        >>> budget.enforce() <= 0.1
        True
    """

    def __init__(
        self,
        penalty: Penalty,
        batches: Iterable[Any],
        *,
        kl: float | None,
        forward: Forward | None = None,
        every: int | None = None,
        probes: int | None = None,
        adaptive: bool = False,
        likelihood: str | None = None,
        restart: bool = False,
        group: Any = None,
    ) -> None:
        if not isinstance(penalty, Penalty):
            raise TypeError(f"penalty must be an lk.Penalty, not {type(penalty).__name__}")
        self.penalty, self._kl, self.steps, self.shrinks = penalty, check_budget(kl), 0, 0
        self.every = None if every is None else check_count("every", every)
        self.adaptive, self._watchful_until = bool(adaptive), 0
        probes = None if probes is None else check_count("probes", probes)
        self.reference = Reference(penalty.model, batches, forward, likelihood, group)
        by_size = min(sum(self.reference.positions) // _DEFAULT_POSITIONS, _DEFAULT_PROBES)
        self.split_into(probes or (1 if every else by_size))
        self.history: list[Row] = []
        self.reason: str | None = None
        self._warned = self._saved_capped = False
        self._bound: Bound | None = None  # None until there is a budget to keep
        if self._kl is not None:
            self._bound = Bound(penalty.model, self.reference, ReferenceWeights(penalty))
            self.follow_model()
        distance = self._start_task()
        if restart:
            penalty.record_budget(penalty.usage.budget_steps)
        self._made_after_load = penalty.usage.loaded
        if self._kl is not None and not self._penalty_is_from_another_run():
            penalty.record_budget(0)
            if distance:  # one stiff step would inflate Adam's second moment for thousands more
                penalty.strength = min(penalty.strength, START / distance)

    @property
    def kl(self) -> float | None:
        """The budget, in nats. It can be set at any time."""
        return self._kl

    @kl.setter
    def kl(self, value: float | None) -> None:
        self._kl = check_budget(value)
        if self._kl is not None:
            self._ensure_bound()

    @uncompiled
    def measure(self) -> float:
        """Returns the KL from the reference now, on all batches. It changes nothing."""
        return self.reference.kl()

    @uncompiled
    def step(self) -> None:
        """Call it after each optimizer step. It measures, sets the strength, and may move weights.

        If a measurement suggests that the KL is over the budget, `step` does what `enforce` does.

        Raises:
            ValueError: If the penalty is empty.
            RuntimeError: If the penalty was loaded from a checkpoint and this Budget was not, or
                as `enforce` does.
            FloatingPointError: If the weights are NaN or inf.
        """
        penalty = self.penalty
        self._check_resume()
        if not penalty.tasks:
            raise ValueError("the penalty is empty; call penalty.consolidate before budget.step")
        if is_new_task := penalty.tasks != self.tasks:
            self._start_task()
        self.steps += 1
        if self._kl is not None:
            penalty.record_budget(self.steps)
        if not (is_new_task or self._is_due(self.steps)):
            return
        probes = self._probes
        kl, before = probes.record_turn(self.reference.summed_kls(probes.batches[probes.turn]))
        if (budget := self._kl) is not None:
            self._ensure_bound().follow_model(budget)
            after = before
            if probes.may_exceed(budget, before):
                before, after = self._hold(budget)
                kl = after
            self._steer(before / budget, after / budget)
        _check_finite(kl)
        self.history.append(Row(self.steps, kl, penalty.strength))

    @uncompiled
    def enforce(self) -> float:
        """Measures all batches, and shrinks the change if their KL is over the budget.

        Call it before you evaluate or save the model, and after the last step. With `kl=None` it
        only measures.

        Returns:
            The KL on all batches as the weights are now, which is at most the budget.

        Raises:
            RuntimeError: If no shrinking meets the budget, as when a frozen weight was changed.
                The message names the cause, and the weights are as they were.
            FloatingPointError: If the weights are NaN or inf.
        """
        self._check_resume()
        if (budget := self._kl) is None:
            return self.measure()
        self._ensure_bound().follow_model(budget)
        before, kl = self._hold(budget)
        if kl != before:
            self._control.last = kl / budget
        if self.history and self.history[-1].step == self.steps:
            self.history.pop()
        self.history.append(Row(self.steps, kl, self.penalty.strength))
        return kl

    def state_dict(self, *, batches: bool = True) -> dict[str, Any]:
        """Returns the batches, the reference, the controller and the strength. Any rank may ask.

        It leaves out over 256 MiB of reference weights that FSDP2 has sharded. `save` does not.

        Args:
            batches: With False, the state has only the batches' digests. It then loads only into a
                Budget that was made with the same batches.
        """
        weights = self._bound.weights.state_dict() if self._bound else None
        if self._bound and not weights:
            warnings.warn(
                "this state lacks the reference weights, which are sharded, so a resumed run may "
                "be unable to keep its budget; call budget.save on all ranks instead",
                RuntimeWarning,
                stacklevel=2,
            )
        return self._state(batches, weights)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces this Budget's state, and the penalty's strength, by what `state_dict` returned.

        Raises:
            ValueError: If the state is incomplete or needs other batches. Nothing has changed then.
        """
        penalty, bound = self.penalty, None
        try:
            state = upgrade_budget(state)
            values = {key: state[key.lstrip("_")] for key in _SAVED}
            history, capped = [Row(*row) for row in state["history"]], state["capped"]
            control, probes = Control(**state["control"]), Probes(**deepcopy(state["probes"]))
            strength = check_number("the saved strength", state["strength"], _C.max_strength)
            check_budget(state["kl"])
            if state["weights"] is not None:
                weights = ReferenceWeights.from_state_dict(penalty, state["weights"])
                bound = Bound(penalty.model, self.reference, weights)
            self.reference.load_state_dict(state["reference"])
        except KeyError as error:
            raise ValueError(f"the saved budget is incomplete: it has no {error}") from None
        vars(self).update(values)
        self.history, self._control, self._probes, self._bound = history, control, probes, bound
        penalty.strength, self._saved_capped = strength, capped
        if self._kl is not None and not penalty.usage.loaded:
            penalty.record_budget(self.steps)

    def save(self, path: str | os.PathLike[str], *, batches: bool = True) -> None:
        """Writes the state to one file, with whole reference weights. All ranks must call it.

        The first rank writes, atomically. The file loads on any number of ranks.

        Args:
            path: The file.
            batches: As for `state_dict`.
        """
        ranks = self.reference.ranks
        state = self.gathered_state_dict(batches, keep=not ranks.rank)
        with ranks.failing_together():
            if not ranks.rank:
                budget_file.write(state, path, must_load=True)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Loads a file that `save` wrote. All ranks must call it.

        Raises:
            ValueError: If the file is damaged, or as `load_state_dict` does. Nothing has changed.
        """
        with self.reference.ranks.failing_together():
            state = budget_file.read(path)
        self.load_state_dict(state)

    # The next three methods, and the attribute `reference`, are for `protect` and not for users.

    def follow_model(self) -> None:
        """Internal. Takes the reference of new weights, which must not have stepped yet."""
        if self._kl is not None:
            self._ensure_bound().follow_model(self._kl, stepped=False)

    def split_into(self, probes: int) -> int:
        """Internal. Splits the batches anew, into at most so many probes. Returns their number."""
        self._probes = Probes.dealt(self.reference.positions, probes, self.reference.ranks.size)
        return len(self._probes.batches)

    def gathered_state_dict(self, batches: bool, keep: bool) -> dict[str, Any]:
        """Internal. The state with whole weights, on the ranks that `keep` it. It is collective."""
        if self._kl is not None:
            self._ensure_bound().follow_model(self._kl)
        weights = self._bound.weights.gathered_state_dict(keep) if self._bound else None
        return self._state(batches, weights)

    def _state(self, batches: bool, weights: dict[str, Any] | None) -> dict[str, Any]:
        return {
            "format": BUDGET_FORMAT,
            **{key.lstrip("_"): getattr(self, key) for key in _SAVED},
            "strength": self.penalty.strength,
            "capped": self.penalty.usage.capped or self._saved_capped,
            "history": [*map(tuple, self.history)],
            "control": asdict(self._control),
            "probes": asdict(self._probes),
            "reference": self.reference.state_dict(batches),
            "weights": weights,
        }

    def _is_due(self, step: int) -> bool:
        """Weights move fastest at the start, so steps 1, 2, 4, ... before `every` measure too."""
        every = self.every or 1
        is_early = step < every and step.bit_count() == 1
        return not step % every or is_early or (self.adaptive and step <= self._watchful_until)

    def _ensure_bound(self) -> Bound:
        if self._bound is None:
            weights = ReferenceWeights.from_anchors(self.penalty, not self._off_anchor)
            self._bound = Bound(self.penalty.model, self.reference, weights)
        return self._bound

    def _hold(self, budget: float) -> tuple[float, float]:
        """Returns the KL on all batches, before and after any shrinking."""

        def measure() -> float:
            everything = range(len(self.reference.batches))
            return self._probes.record_all(self.reference.summed_kls(everything))

        bound = self._ensure_bound()
        bound.share_buffers()
        if (before := measure()) <= budget:
            return before, before
        after = bound.shrink(measure, before, budget, seed=self.shrinks)
        self.shrinks, self._watchful_until = self.shrinks + 1, self.steps + _ADAPTIVE_STEPS
        return before, after

    def _steer(self, before: float, after: float) -> None:
        penalty, control = self.penalty, self._control
        capped, self._saved_capped = penalty.usage.capped or self._saved_capped, False
        _check_finite(distance := self._distance())
        wait = next(wait for wait in count(1) if self._is_due(self.steps + wait))
        wanted = control.update(self.steps, wait, before, after, distance, capped)
        penalty.strength = min(wanted, _C.max_strength / 2)
        if not control.relies_on_shrinking:
            self.reason = None
            return
        self.reason = self.reason or causes.likely_causes(penalty, self._off_anchor)
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"the budget of {self._kl:g} is kept mostly by shrinking the change of the "
                f"weights, which learns less than a penalty would. The likely cause: {self.reason}",
                RuntimeWarning,
                stacklevel=4,
            )

    def _start_task(self) -> float:
        """Restarts the controller, as `consolidate` rescales the distance. Returns the distance."""
        distance, self._control = self._distance(), Control(step=self.steps)
        self.tasks, self._off_anchor = self.penalty.tasks, distance > 0
        return distance

    def _distance(self) -> float:
        """The penalty's distance. All ranks get the same bits, as their next steps depend on it."""
        distance = self.penalty.distance()
        self.reference.ranks.reduce(distance, how="MAX")
        return distance.item()

    def _penalty_is_from_another_run(self) -> bool:
        usage = self.penalty.usage
        return usage.loaded and usage.budget_steps not in (None, self.steps)

    def _check_resume(self) -> None:
        if not (self.penalty.usage.loaded or self._made_after_load):
            return
        if self._kl is not None and self._penalty_is_from_another_run():
            raise RuntimeError(
                f"the penalty was saved after {self.penalty.usage.budget_steps} steps of a Budget, "
                f"and this one has taken {self.steps}. To resume, call budget.load_state_dict; to "
                "take the model as it is now for the reference, make the Budget with restart=True"
            )
        if not self.steps and self._off_anchor and self.penalty.tasks == 1:
            warnings.warn(
                "the model had left the loaded penalty's anchor when this Budget took its "
                "reference, so only later forgetting is measured. To resume, call "
                "budget.load_state_dict; if that is intended, pass restart=True",
                RuntimeWarning,
                stacklevel=4,
            )


def check_budget(kl: Any) -> float | None:
    """Returns `kl` as a float, or None."""
    if kl is not None and not check_number("the budget", kl):
        raise ValueError("the budget must be above 0; to forget nothing, freeze the model")
    return kl if kl is None else float(kl)


def _check_finite(number: float) -> None:
    if not isfinite(number):
        raise FloatingPointError("the model's predictions or weights are NaN or inf")
