"""`Budget`: when to measure the KL, when to warn, and what to save."""

import warnings
from collections.abc import Iterable, Mapping
from math import isfinite
from typing import Any, NamedTuple

from .._checks import check_count, check_number
from .._compat.compiler import uncompiled
from .._native.extension import _C
from ..checkpoint.migrations import BUDGET_WITH_DIGESTS, FORMAT, check_format
from ..execution import Forward
from ..penalty import Penalty
from . import causes
from .control import START, Control, Reading
from .ratio import Ratio
from .reference import Reference
from .stalls import CAPPED, STIFF, Judge

# The batches are split into shares, and most measurements take one share, in rotation.
_MAX_SHARES = 8
_SPACING, _MAX_INTERVAL = 12, 64  # the next measurement comes after min(steps / 12, 64) steps
_FULL_MEASUREMENTS = (14, 32)  # the numbers of the measurements that take all shares
_DISTANCE_INTERVAL = 4  # steps between two readings of the penalty's distance
# Attributes that are saved as they are, without the underscore.
_SAVED = ("kl", "steps", "every", "tasks", "reason", "_shares", "_began", "_due", "_off_anchor")


class Row(NamedTuple):
    """One measurement in `budget.history`."""

    step: int
    kl: float
    strength: float  # as it was set after the measurement


class Budget:
    """Sets `penalty.strength` during training, so predictions on old data change by about `kl`.

    The model's predictions when the Budget is made are its *reference*. All ranks must make the
    same calls. docs/budget.md says how closely the budget is held.

    Args:
        penalty: The penalty whose strength is set. An optimizer must apply it.
        batches: Old data that the importance was not estimated on. Each rank may pass its own.
        kl: The mean KL(reference || current), in nats for each sample or valid position. With
            None, the Budget only measures.
        forward: `(model, batch) -> logits`, as in `lk.ewc`.
        every: Measure all batches at this interval. By default a share of them is measured at
            growing intervals.
        likelihood: "softmax" or "bernoulli", as in `lk.ewc`.
        restart: Take a new reference, although the penalty was saved under another Budget.
        group: The process group that trains this model, if it is not the default group.

    Attributes:
        history: A row `(step, kl, strength)` for each measurement.
        reason: Why the budget cannot be met, or None.

    Raises:
        ValueError: If `kl` is not above 0, or `batches` has no sample or too many positions.

    Example:
        >>> model = torch.nn.Linear(4, 3)
        >>> penalty = lk.Penalty(model, strength=1.0)
        >>> penalty.consolidate(1.0)
        >>> optimizer = lk.AdamW(model.parameters(), penalty=penalty)
        >>> budget = lk.Budget(penalty, [torch.randn(64, 4)], kl=0.1)
        >>> model(torch.ones(4))[0].backward()
        >>> optimizer.step()
        >>> budget.step()
        >>> budget.measure() < 0.1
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
        likelihood: str | None = None,
        restart: bool = False,
        group: Any = None,
    ) -> None:
        if not isinstance(penalty, Penalty):
            raise TypeError(f"penalty must be an lk.Penalty, not {type(penalty).__name__}")
        self.penalty, self.kl, self.steps = penalty, kl, 0
        self.every = None if every is None else check_count("every", every)
        self._reference = Reference(penalty.model, batches, forward, likelihood, group)
        self._shares = self._reference.split(1 if every else _MAX_SHARES)
        self.history: list[Row] = []
        self._warned: set[str] = set()
        self._saved_capped = False  # whether the strength was capped in the state that was loaded
        distance = self._start_task()
        if restart:
            penalty.record_budget(penalty.usage.budget_steps)
        self._made_after_load = penalty.usage.loaded
        if self.kl is not None and not self._penalty_is_from_another_run():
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

    @uncompiled
    def measure(self) -> float:
        """Returns the KL from the reference now, on all batches. It changes nothing."""
        return self._reference.kl()

    @uncompiled
    def step(self) -> None:
        """Call it after each optimizer step. At some steps it measures, and sets the strength.

        Raises:
            ValueError: If the penalty is empty.
            RuntimeError: If the penalty was loaded from a checkpoint, and this Budget was not.
            FloatingPointError: If the predictions or the weights are NaN or inf.
        """
        penalty = self.penalty
        if penalty.usage.loaded or self._made_after_load:
            self._check_resume()
        if penalty.tasks != self.tasks:
            self._start_task()
        if not penalty.tasks:
            raise ValueError("the penalty is empty; call penalty.consolidate before budget.step")
        self.steps += 1
        if self.kl is not None:
            penalty.record_budget(self.steps)
        measures = self.steps >= self._due
        if not (measures or (self.kl is not None and self.steps % _DISTANCE_INTERVAL == 0)):
            return
        distance, age = self._distance(), self.steps - self._began
        kls = [*map(self._reference.kl, self._next_shares())] if measures else []
        if not isfinite(distance + sum(kls)):
            raise FloatingPointError("the model's predictions or weights are NaN or inf")
        capped, self._saved_capped = penalty.usage.capped or self._saved_capped, False
        reading = Reading(age, kls, distance, penalty.strength, capped)
        wanted = self._control.update(reading, self.kl, lambda: bool(self._causes()))
        if self.kl is not None:
            penalty.strength = min(wanted, _C.max_strength / 2)
        if kls:
            kl = kls[0] if len(self._shares) == 1 else self._control.estimate(distance)
            self.history.append(Row(self.steps, kl, penalty.strength))
            self._warn_if_out_of_reach()

    def state_dict(self, *, batches: bool = True) -> dict[str, Any]:
        """Returns the batches, the reference, the controller and the strength, on every rank.

        Args:
            batches: With False, the state has only the batches' digests. It then loads only into a
                Budget that was made with the same batches.
        """
        return {
            "format": FORMAT if batches else BUDGET_WITH_DIGESTS,
            **{key.lstrip("_"): getattr(self, key) for key in _SAVED},
            "strength": self.penalty.strength,
            "history": [*map(tuple, self.history)],
            "control": self._control.saved(),
            "reference": self._reference.state_dict(batches),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces this Budget's state, and the penalty's strength, by what `state_dict` returned.

        Raises:
            ValueError: If the state is incomplete or needs other batches. Nothing has changed then.
        """
        version = state.get("format") if isinstance(state, Mapping) else None
        check_format(version, "budget", BUDGET_WITH_DIGESTS)
        try:
            values = {key: state[key.lstrip("_")] for key in _SAVED}
            history, control = [Row(*row) for row in state["history"]], Control.of(state["control"])
            strength = check_number("the saved strength", state["strength"], _C.max_strength)
            check_budget(values["kl"])
            self._reference.load_state_dict(state["reference"])
        except KeyError as error:
            raise ValueError(f"the saved budget is incomplete: it has no {error}") from None
        for key, value in values.items():
            setattr(self, key, value)
        self.history, self._control, self.penalty.strength = history, control, strength
        self._saved_capped = strength < control.strength  # the format has no flag for it
        if self.kl is not None and not self.penalty.usage.loaded:
            self.penalty.record_budget(self.steps)

    def _start_task(self) -> float:
        """Restarts the controller, as `consolidate` rescales the distance. Returns the distance."""
        distance, ratio = self._distance(), Ratio([0.0] * len(self._shares))
        # Away from the anchor the ratio starts at zero, so its rise would not show a missing floor.
        judge = Judge(floorless=not distance and causes.lacks_floor(self.penalty))
        self._control = Control(ratio, judge)
        self._began, self._due = self.steps, self.steps + 1
        self.tasks, self._off_anchor = self.penalty.tasks, distance > 0
        self.reason: str | None = None
        return distance

    def _distance(self) -> float:
        """The penalty's distance. All ranks get the same bits, as their next steps depend on it."""
        distance = self.penalty.distance()
        self._reference.ranks.reduce(distance, how="MAX")
        return distance.item()

    def _next_shares(self) -> list[list[int]]:
        """Returns the shares of the batches to measure now, and schedules the next measurement."""
        age = self.steps - self._began
        if self.every:
            self._due = self.steps + min(age, self.every - self.steps % self.every)
        else:
            self._due = self.steps + max(min(round(age / _SPACING), _MAX_INTERVAL), 1)
        if self._control.turns in _FULL_MEASUREMENTS:
            return self._shares
        return [self._shares[self._control.turns % len(self._shares)]]

    def _penalty_is_from_another_run(self) -> bool:
        usage = self.penalty.usage
        return usage.loaded and usage.budget_steps not in (None, self.steps)

    def _check_resume(self) -> None:
        if self.kl is not None and self._penalty_is_from_another_run():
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

    def _causes(self) -> list[str]:
        return [*causes.penalty_problems(self.penalty, self._off_anchor)]

    def _warn_if_out_of_reach(self) -> None:
        stalled, kl = self._control.judge.stalled, self.history[-1].kl
        applied = self.penalty.usage.applied
        if not (stalled or (self.kl and kl > 2 * self.kl and not applied)):
            self.reason = None
        elif self.reason is None:
            found = self._causes()
            if not found or (stalled in (STIFF, CAPPED) and applied):
                found.append(causes.LEARNING_RATE)
            self.reason = ". Also, ".join(found)
            if self.reason not in self._warned:
                self._warned.add(self.reason)
                warnings.warn(
                    f"the budget of {self.kl:g} cannot be met: the KL is {kl:.3g}, and more "
                    f"strength does not lower it. The cause: {self.reason}",
                    RuntimeWarning,
                    stacklevel=4,
                )


def check_budget(kl: Any) -> float | None:
    """Returns `kl` as a float, or None."""
    if kl is not None and not check_number("the budget", kl):
        raise ValueError("the budget must be above 0; to forget nothing, freeze the model")
    return kl if kl is None else float(kl)
