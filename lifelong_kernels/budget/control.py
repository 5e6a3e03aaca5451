"""From measurements of the KL to a strength. It knows no tensor. docs/budget.md explains it.

The KL is costly to measure, and noisy. The penalty's own `distance` is cheap and smooth, and their
ratio changes slowly. So measurements keep track of the ratio, and a PI loop holds the distance at
`budget / ratio`. The loop works on the penalty's value in nats, which has the same size whatever
the scale of the importance is.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from math import exp, inf, log
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

START = 0.1  # nats: the value of a penalty that holds an ordinary loss back
_VALUES = log(1e-6), log(1e4)
_PROPORTIONAL, _INTEGRAL = 2.5, 0.08  # the latter for each step
_EAGER = 12  # steps. After them the strength goes half way at a time, or fast weights would ring.
_STEEPEST = 1.5  # power of the step that the ratio may follow
_SQUEEZE = 10  # times its lowest, that the ratio may rise where there is no floor
_TOLERATED = 1.25  # times the budget

# Why more strength does not lower the KL.
SQUEEZED = "squeezed"  # it drives the learning into weights that have no importance
BLIND = "blind"  # the distance falls, and the KL does not
STIFF = "stiff"  # neither falls
CAPPED = "capped"  # the optimizer takes no more


class Sample(NamedTuple):
    step: float
    kl: float
    distance: float
    strength: float  # as it was then set

    @property
    def ratio(self) -> float:
        return self.kl / self.distance if self.distance else 0.0


def _clip(x: float, low: float, high: float) -> float:
    return max(low, min(x, high))


def _mean(samples: list[Sample]) -> Sample:
    steps, *others = zip(*samples, strict=True)
    return Sample(geometric_mean(steps), *map(fmean, others))


@dataclass
class Control:
    """Its steps count from its own start."""

    window: int  # measurements that are averaged
    floorless: bool  # whether it must fear SQUEEZED
    samples: list[Sample] = field(default_factory=list)  # of the last two windows
    value: float = log(START)  # the integrator: the log of the penalty's value on target
    last: tuple[int, float, float] = (0, 0.0, 0.0)  # the last reading: step, distance, strength
    lowest: float = inf  # ratio
    best: Sample | None = None  # while the KL is too high: the last mean that was an advance
    stalled: str = ""
    hopeless: bool = False  # whether the stall has a known cause, so that no new try is due

    def estimate(self, step: int, distance: float) -> float:
        """The KL now. A mean lags, so the ratio's trend is carried on as a power of the step."""
        earlier, recent = self._windows()
        if not (ratio := (now := _mean(recent)).ratio):
            return now.kl
        if len(earlier) == self.window and (then := _mean(earlier)).ratio:
            slope = log(ratio / then.ratio) / log(now.step / then.step)
            ratio *= (step / now.step) ** _clip(slope, -_STEEPEST, _STEEPEST)
        return ratio * distance

    def update(
        self, step: int, distance: float, kl: float | None, applied: float, budget: float | None
    ) -> float:
        """The next strength, after a reading of the distance and perhaps a measurement."""
        if kl is not None:
            self.samples = [*self.samples, Sample(step, kl, distance, 0)][-2 * self.window :]
        if budget is None:
            return applied
        capped = applied < self.last[2]
        if capped and applied * distance:
            self.value = min(self.value, log(applied * distance))
        strength = self._strength(step, distance, applied, budget)
        self.last = step, distance, strength
        if kl is not None:
            self.samples[-1] = self.samples[-1]._replace(strength=strength)
            self._judge(_mean(self._windows()[1]), budget, capped)
        return strength

    def _windows(self) -> tuple[list[Sample], list[Sample]]:
        """The earlier and the recent samples. At first, the ratio outruns a whole window."""
        recent = [s for s in self.samples[-self.window :] if s.step > self.samples[-1].step / 2.2]
        return self.samples[-2 * len(recent) : -len(recent)], recent

    def _strength(self, step: int, distance: float, applied: float, budget: float) -> float:
        before, previous, _ = self.last
        if self.best and self.stalled in (BLIND, STIFF):
            if self.best.strength * distance:  # so that leaving the stall is no jolt
                self.value = _clip(log(self.best.strength * distance), *_VALUES)
            return self.best.strength
        if not (distance and (kl := self.estimate(step, distance))):
            return 0.0
        error = log(kl / budget)
        if self.best and self.stalled == SQUEEZED:
            # It holds the other weights only so tightly that they make a quarter of the KL.
            error = min(error, log(4 * self.lowest * distance / self.best.kl))
        arriving = error < -1 and distance**2 * before >= previous**2 * step
        if not arriving:  # the way up from zero would only wind the integrator down
            change = _INTEGRAL * min(step - before, _EAGER) * _clip(error, -1, 1)
            self.value = _clip(self.value + change, *_VALUES)
        wanted = exp(self.value + _PROPORTIONAL * min(error, 1)) / distance
        return (wanted * applied) ** 0.5 if step > _EAGER and applied else wanted

    def _judge(self, now: Sample, budget: float, capped: bool) -> None:
        """Tells a budget that cannot be met from one that is not met yet."""
        best, self.lowest = self.best, min(self.lowest, now.ratio or inf)
        if now.kl <= budget * (1 if self.stalled else _TOLERATED):
            self.best, self.stalled, self.hopeless = None, "", False
        elif self.stalled == SQUEEZED or (
            self.floorless and now.kl > 2 * budget and now.ratio > _SQUEEZE * self.lowest
        ):
            if self.stalled != SQUEEZED:  # the harm lasts, so it lets go at once
                self.value = min(self.value, log(START))
                now = self.samples[-1]
            self.best, self.stalled = now, SQUEEZED
        elif best is None:
            self.best = now
        elif self.stalled:
            worse = now.kl > 1.2 * best.kl and now.step > 1.2 * best.step  # more might help by now
            if (worse and not self.hopeless) or (self.stalled == CAPPED and not capped):
                self.best, self.stalled = now, ""
        elif capped:
            self.best, self.stalled = now, CAPPED
        elif now.kl < 0.85 * best.kl or now.distance > 1.1 * best.distance:
            self.best = now  # while the weights still drift, an earlier KL could not have been kept
        elif now.distance <= best.distance / (3 if now.kl > 2 * budget else 30):
            chosen = best if now.kl > 1.3 * best.kl else now
            self.best, self.stalled = now._replace(strength=chosen.strength), BLIND
        elif now.strength > 100 * best.strength:
            self.best, self.stalled = now._replace(strength=best.strength), STIFF

    def state_dict(self) -> dict[str, Any]:
        best = self.best and tuple(self.best)
        return {**vars(self), "samples": [*map(tuple, self.samples)], "best": best}

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "Control":
        own = {each.name: state[each.name] for each in fields(cls)}
        own["samples"] = [Sample(*sample) for sample in own["samples"]]
        own["best"] = own["best"] and Sample(*own["best"])
        return cls(**own)
