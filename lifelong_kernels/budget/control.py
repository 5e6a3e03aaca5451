"""From measurements of the KL to a strength. It knows no tensor. docs/budget.md explains it.

The KL is costly to measure, and noisy. The penalty's own `distance` is cheap and smooth, and their
ratio changes slowly. So measurements keep track of the ratio, and a PI loop holds the distance at
`budget / ratio`. The loop works on the penalty's value in nats, which has the same size whatever
the scale of the importance is.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from math import exp, log
from statistics import fmean
from typing import NamedTuple

from .ratio import Ratio
from .stalls import CAPPED, SQUEEZED, Judge, Sample, Signs

START = 0.1  # nats: the value of a penalty that holds an ordinary loss back
_LEAST, _MOST = log(1e-6), log(1e4)  # such values
_SLIGHT = log(0.02)  # the least while the weights are still on their way out
_PROPORTIONAL, _INTEGRAL = 2.5, 0.08  # the latter for each step
_BOOST = 6  # a further proportional gain, on a distance that the run has not reached before
_EAGER, _SHARE = 12, 0.6  # after these steps the strength goes that share of its way at a time
_FAR = 0.1  # the log of KL / budget, beyond which an error is more than noise


class Reading(NamedTuple):
    step: int  # counted from the controller's start
    kls: list[float]  # of no share of the batches, of the one whose turn it is, or of all
    distance: float
    strength: float  # as the optimizer has left it


def _clip(x: float, low: float, high: float) -> float:
    return max(low, min(x, high))


@dataclass
class Control:
    ratio: Ratio
    judge: Judge
    turns: int = 0  # how many measurements there have been
    value: float = log(START)  # the integrator: the log of the penalty's value on target
    step: int = 0  # of the last reading
    strength: float = 0.0  # that it led to
    side: float = 0.0  # the last error that was far from zero
    pace: float = 1.0  # scales the gains, and falls whenever that error changes its sign
    farthest: float = 0.0  # distance

    def estimate(self, distance: float) -> float:
        """The KL now."""
        return self.ratio.value * distance if distance else self.judge.samples[-1].kl

    def update(self, reading: Reading, budget: float | None, flawed: Callable[[], bool]) -> float:
        """The next strength. `flawed` tells whether the penalty leaves something free."""
        step, kls, distance, applied = reading
        if kls:
            self.judge.add(Sample(step, fmean(kls), distance, applied))
            if len(kls) > 1 and any(kls) and distance:
                self.ratio.calibrate(step, [kl / distance for kl in kls])
            elif kls[0] and distance:
                self.ratio.observe(step, self.turns % len(self.ratio.offsets), kls[0] / distance)
            self.turns += 1
        if budget is None:
            return applied
        capped = applied < self.strength
        if capped and applied * distance:
            self.value = min(self.value, log(applied * distance))
        if self.judge.best and self.judge.stalled not in ("", CAPPED):
            self.strength = self._held(self.judge.best, distance)
        else:
            self.strength = self._steered(reading, budget)
        self.step = step
        if kls:
            signs = Signs(self.ratio.value, capped, self.value >= _MOST, flawed)
            self.judge.rule(self.strength, budget, signs)
        return self.strength

    def _held(self, best: Sample, distance: float) -> float:
        strength = best.strength
        if self.judge.stalled == SQUEEZED:  # about what a budget of the KL so far would need
            strength = min(strength, START / 2 * self.judge.lowest / best.kl)
        if strength * distance:  # so that leaving the stall is no jolt
            self.value = _clip(log(strength * distance), _LEAST, _MOST)
        return strength

    def _steered(self, reading: Reading, budget: float) -> float:
        step, _, distance, applied = reading
        if not (distance and (kl := self.estimate(distance))):
            return 0.0
        error, growth = log(kl / budget), self.judge.growth()
        if abs(error) > _FAR:
            # Momentum makes the weights a spring, which a strength that swings with them drives.
            swung, self.side = error * self.side < 0, error
            self.pace = _clip(self.pace * (0.5 if swung else 1.1), 0.05, 1)
        # While the weights are on their way out, an error below zero says little of the strength
        # that they will need, and would only wind the integrator down.
        if error > -1 or growth < 0.5:
            least = min(self.value, _SLIGHT) if growth > 0.2 else _LEAST
            change = self.pace * _INTEGRAL * min(step - self.step, _EAGER) * _clip(error, -1, 1)
            self.value = _clip(self.value + change, least, _MOST)
        if step > _EAGER and 0 < error < 1 and distance > self.farthest > 0:
            # Slow weights would take as long to come back, so new ground over the budget is dear.
            self.value = min(self.value + _BOOST * min(log(distance / self.farthest), 0.15), _MOST)
        self.farthest = max(self.farthest, distance)
        wanted = exp(self.value + _PROPORTIONAL * min(error, 2)) / distance
        if step <= _EAGER or not applied:
            return wanted
        return applied * (wanted / applied) ** (self.pace * _SHARE)

    def saved(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def of(cls, saved: str) -> "Control":
        own = json.loads(saved)
        return cls(Ratio(**own.pop("ratio")), Judge(**own.pop("judge")), **own)
