"""The controller, which turns measurements of the KL into a strength, on plain numbers.

The KL is costly to measure, and noisy. The penalty's *distance*, its value at a strength of 1, is
cheap and smooth, and their ratio changes slowly. So measurements track the ratio, and a PI loop
holds the distance at `budget / ratio`. The loop works on the penalty's value in nats, which is free
of the scale of the importance. The dataclasses' field names are part of the saved format.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from math import exp, log
from statistics import fmean
from typing import NamedTuple

from .ratio import Ratio
from .stalls import CAPPED, SQUEEZED, Judge, Sample, Signs

START = 0.1  # nats: a penalty value that is large enough to compete with an ordinary loss
_LEAST, _MOST = log(1e-6), log(1e4)  # the range of the log of that value
_SLIGHT = log(0.02)  # its lower limit while the weights still move away from the anchor
_PROPORTIONAL, _INTEGRAL = 2.5, 0.08  # the gains; the integral gain is for each step
_BOOST = 6  # an extra gain, for when the distance passes its maximum so far
_EAGER, _SHARE = 12, 0.6  # after 12 steps, an update moves the strength only 0.6 of the way
_FAR = 0.1  # the log of KL / budget, beyond which an error is more than noise


class Reading(NamedTuple):
    step: int  # counted from the controller's start
    kls: list[float]  # one for each share of the batches that was measured: none, one or all
    distance: float
    strength: float  # the one that the last step applied
    capped: bool  # whether an attached optimizer had the strength lowered to stay stable


def _clip(x: float, low: float, high: float) -> float:
    return max(low, min(x, high))


@dataclass
class Control:
    ratio: Ratio
    judge: Judge
    turns: int = 0  # how many measurements there have been
    value: float = log(START)  # the integrator: the log of the penalty's value on target
    step: int = 0  # of the last reading
    strength: float = 0.0  # the one that the last reading led to
    side: float = 0.0  # the last error that was far from zero
    pace: float = 1.0  # scales the gains, and falls whenever that error changes its sign
    farthest: float = 0.0  # the largest distance so far

    def estimate(self, distance: float) -> float:
        """The current KL, estimated from the distance."""
        return self.ratio.value * distance if distance else self.judge.samples[-1].kl

    def update(self, reading: Reading, budget: float | None, flawed: Callable[[], bool]) -> float:
        """The next strength. `flawed` tells whether the penalty leaves anything unprotected."""
        step, kls, distance, applied, capped = reading
        if kls:
            self.judge.add(Sample(step, fmean(kls), distance, applied))
            if len(kls) > 1 and any(kls) and distance:
                self.ratio.calibrate(step, [kl / distance for kl in kls])
            elif kls[0] and distance:
                self.ratio.observe(step, self.turns % len(self.ratio.offsets), kls[0] / distance)
            self.turns += 1
        if budget is None:
            return applied
        capped = capped and self.strength > 0  # a cap on the user's first strength says nothing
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
        if strength * distance:  # so that the strength does not jump when the stall ends
            self.value = _clip(log(strength * distance), _LEAST, _MOST)
        return strength

    def _steered(self, reading: Reading, budget: float) -> float:
        step, _, distance, applied, _ = reading
        if not (distance and (kl := self.estimate(distance))):
            return 0.0
        error, growth = log(kl / budget), self.judge.growth()
        if abs(error) > _FAR:
            # With momentum the weights oscillate, and a strength that follows them adds to that.
            swung, self.side = error * self.side < 0, error
            self.pace = _clip(self.pace * (0.5 if swung else 1.1), 0.05, 1)
        # While the weights still move away from the anchor, a KL below the budget says little
        # about the strength that they will need, so it must not lower the integrator.
        if error > -1 or growth < 0.5:
            least = min(self.value, _SLIGHT) if growth > 0.2 else _LEAST
            change = self.pace * _INTEGRAL * min(step - self.step, _EAGER) * _clip(error, -1, 1)
            self.value = _clip(self.value + change, least, _MOST)
        if step > _EAGER and 0 < error < 1 and distance > self.farthest > 0:
            # The KL is over the budget and the distance is at a new maximum. Weights that drift out
            # slowly also return slowly, so the strength is raised before the integrator reacts.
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
