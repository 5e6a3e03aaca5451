"""`Budget`: when to measure, what to say, and what to save."""

import warnings
from collections.abc import Iterable, Mapping
from math import isfinite
from typing import Any, NamedTuple

from .._compat.compiler import uncompiled
from .._native.extension import _C
from ..execution import Forward
from ..penalty import BasePenalty
from ..penalty.diagonal import check_number
from ..penalty.saving import FORMAT, check_format
from . import causes
from .control import START, Control, Reading
from .ratio import Ratio
from .reference import Reference
from .stalls import CAPPED, STIFF, Judge

_TURNS = 8  # at most, into which the batches are dealt
_SPACING, _LONGEST = 12, 64  # a turn comes after 1/12 of the steps so far, and at most after 64
_ROUNDS = (14, 32)  # the measurements that take all shares
_WITH_DIGESTS = 4  # the format of a state that leaves the batches out
_READING = 4  # steps between two readings of the distance
_SAVED = ("kl", "steps", "every", "tasks", "reason", "_shares", "_began", "_due", "_off_anchor")


class Row(NamedTuple):
    step: int
    kl: float
    strength: float  # as it was then set


class Budget:
    """Sets `penalty.strength` so that the model's predictions change by `kl` and no more.

    Args:
        batches: Old data that the importance was not taken on. Each rank may pass its own.
        kl: The mean KL(reference || current), in nats for each sample or valid position. The
            reference is what the model predicts now. With None, the strength is left alone.
        every: Measure all batches at this interval. By default they take turns, ever more rarely.
        restart: Take a new reference although the penalty was saved under another Budget.
        group: The ranks that train this model, if they are not all that there are.

    `forward` and `likelihood` are as in `lk.ewc`. All ranks must make the same calls.
    """

    def __init__(
        self,
        penalty: BasePenalty,
        batches: Iterable[Any],
        *,
        kl: float | None,
        forward: Forward | None = None,
        every: int | None = None,
        likelihood: str | None = None,
        restart: bool = False,
        group: Any = None,
    ) -> None:
        if not isinstance(penalty, BasePenalty):
            raise TypeError(f"penalty must be an lk.Penalty, not {type(penalty).__name__}")
        if every is not None and (not isinstance(every, int) or every < 1):
            raise ValueError(f"every must be a whole number of at least 1, not {every!r}")
        self.penalty, self.kl, self.every = penalty, kl, every
        self._reference = Reference(penalty.model, batches, forward, likelihood, group)
        self._shares = self._reference.dealt(1 if every else _TURNS)
        self.steps = 0
        self.history: list[Row] = []
        self._said: set[str] = set()
        distance = self._start()
        if restart:
            penalty.restored = False
        if self.kl is not None and not self._is_resumed():
            penalty.budget_steps = 0
            if distance:  # one stiff step would inflate Adam's second moment for thousands more
                penalty.strength = min(penalty.strength, START / distance)

    @property
    def kl(self) -> float | None:
        return self._kl

    @kl.setter
    def kl(self, value: float | None) -> None:
        self._kl = check_budget(value)

    @uncompiled
    def measure(self) -> float:
        """The KL now, on all batches. It changes nothing."""
        return self._reference.kl()

    @uncompiled
    def step(self) -> None:
        """Call it after each optimizer step. Now and then it measures, and sets the strength."""
        penalty = self.penalty
        if penalty.restored:
            self._check_resume()
        if penalty.tasks != self.tasks:
            self._start()
        if not penalty.tasks:
            raise ValueError("the penalty is empty, so no strength protects; consolidate first")
        self.steps += 1
        if self.kl is not None:
            penalty.budget_steps, penalty.restored = self.steps, False
        measures = self.steps >= self._due
        if not (measures or (self.kl is not None and self.steps % _READING == 0)):
            return
        distance, age = self._distance(), self.steps - self._began
        kls = [*map(self._reference.kl, self._take_turn())] if measures else []
        if not isfinite(distance + sum(kls)):
            raise FloatingPointError("the model's predictions or weights are NaN or inf")
        wanted = self._control.update(
            Reading(age, kls, distance, penalty.strength), self.kl, lambda: bool(self._flaws())
        )
        penalty.strength = min(wanted, _C.max_strength / 2)
        if kls:
            whole = kls[0] if len(self._shares) == 1 else self._control.estimate(distance)
            self.history.append(Row(self.steps, whole, penalty.strength))
            self._explain()

    def state_dict(self, *, batches: bool = True) -> dict[str, Any]:
        """All of it, on every rank: the batches, the reference and the controller.

        With `batches=False` it has their digests instead, and loads only into a `Budget` that was
        made with the same batches.
        """
        return {
            "format": FORMAT if batches else _WITH_DIGESTS,
            **{key.lstrip("_"): getattr(self, key) for key in _SAVED},
            "strength": self.penalty.strength,
            "history": [*map(tuple, self.history)],
            "control": self._control.saved(),
            "reference": self._reference.state_dict(batches),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces all of it, and the penalty's strength. If it raises, nothing has changed."""
        version = state.get("format") if isinstance(state, Mapping) else None
        check_format(version, "budget", _WITH_DIGESTS)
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
        if self.kl is not None and not self.penalty.restored:
            self.penalty.budget_steps = self.steps

    def _start(self) -> float:
        """The distance means something else after each `consolidate`. Returns it."""
        distance, ratio = self._distance(), Ratio([0.0] * len(self._shares))
        # Off the anchor the ratio starts from zero, so its rise would prove nothing.
        judge = Judge(floorless=not distance and causes.has_free_weights(self.penalty))
        self._control = Control(ratio, judge)
        self._began, self._due = self.steps, self.steps + 1
        self.tasks, self._off_anchor = self.penalty.tasks, distance > 0
        self.reason: str | None = None  # why the budget cannot be met, while it cannot
        return distance

    def _distance(self) -> float:
        """The very same number on every rank, as what they do next depends on it."""
        distance = self.penalty.distance()
        self._reference.ranks.reduce(distance, how="MAX")
        return distance.item()

    def _take_turn(self) -> list[list[int]]:
        """The shares of the batches to measure now. It sets when the next turn is due."""
        age = self.steps - self._began
        if self.every:
            self._due = self.steps + min(age, self.every - self.steps % self.every)
        else:
            self._due = self.steps + max(min(round(age / _SPACING), _LONGEST), 1)
        if self._control.turns in _ROUNDS:
            return self._shares
        return [self._shares[self._control.turns % len(self._shares)]]

    def _is_resumed(self) -> bool:
        """Whether the penalty was loaded from the middle of another budget's run."""
        return self.penalty.restored and self.penalty.budget_steps not in (None, self.steps)

    def _check_resume(self) -> None:
        if self.kl is not None and self._is_resumed():
            raise RuntimeError(
                f"the penalty was saved after {self.penalty.budget_steps} steps of a Budget, and "
                f"this one has taken {self.steps}. To resume, call budget.load_state_dict; to take "
                "the model as it is now for the reference, make the Budget with restart=True"
            )
        if not self.steps and self._off_anchor and self.penalty.tasks == 1:
            warnings.warn(
                "the model had left the loaded penalty's anchor when this Budget took its "
                "reference, so what it forgot before does not count. To resume, call "
                "budget.load_state_dict; if it is meant, pass restart=True",
                RuntimeWarning,
                stacklevel=4,
            )

    def _flaws(self) -> list[str]:
        return [*causes.in_the_penalty(self.penalty, self._off_anchor)]

    def _explain(self) -> None:
        stalled, kl = self._control.judge.stalled, self.history[-1].kl
        if not (stalled or (self.kl and kl > 2 * self.kl and not self.penalty.applied)):
            self.reason = None
        elif self.reason is None:
            found = self._flaws()
            if not found or (stalled in (STIFF, CAPPED) and self.penalty.applied):
                found.append(causes.LEARNING_RATE)
            self.reason = ". Also, ".join(found)
            if self.reason in self._said:
                return
            self._said.add(self.reason)
            warnings.warn(
                f"the budget of {self.kl:g} cannot be met: the KL is {kl:.3g}, and more strength "
                f"does not lower it. The cause: {self.reason}",
                RuntimeWarning,
                stacklevel=4,
            )


def check_budget(kl: Any) -> float | None:
    if kl is not None and not check_number("the budget", kl):
        raise ValueError("the budget must be above 0; to forget nothing, freeze the model")
    return kl if kl is None else float(kl)
