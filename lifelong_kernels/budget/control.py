"""From measurements of the KL to a strength. It knows no tensor. docs/budget.md explains it.

The KL is costly to measure, and noisy. The penalty's own `distance` is cheap and smooth, and their
ratio changes slowly. So measurements keep track of the ratio, and a PI loop holds the distance at
`budget / ratio`. The loop works on the penalty's value in nats, which has the same size whatever
the scale of the importance is.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from math import exp, inf, log
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

START = 0.1  # nats: the value of a penalty that holds an ordinary loss back
_VALUES = log(1e-6), log(1e4)
_SLIGHT = log(0.02)  # the least of them while the weights are still on their way out
_PROPORTIONAL, _INTEGRAL = 2.5, 0.08  # the latter for each step
_EAGER, _SHARE = 12, 0.6  # after these steps the strength goes that share of its way at a time
_FAR = 0.1  # the log of KL / budget, beyond which an error is more than noise
_STEEPEST = 1.5  # power of the step that the ratio may follow
_SQUEEZE = 10  # times its lowest, that the ratio may rise where there is no floor
_TOLERATED = 1.25  # times the budget

# Why more strength does not lower the KL.
SQUEEZED = "squeezed"  # it drives the learning into weights that have no importance
BLIND = "blind"  # the distance falls, and the KL does not
STIFF = "stiff"  # neither falls
CAPPED = "capped"  # the optimizer takes no more


class Reading(NamedTuple):
    step: int
    kl: float | None  # if it was measured
    distance: float
    strength: float  # as the optimizer has left it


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
    samples: list[Sample] = field(default_factory=list)
    value: float = log(START)  # the integrator: the log of the penalty's value on target
    last: tuple[int, float] = (0, 0.0)  # the last reading's step, and the strength that it set
    side: float = 0.0  # the last error that was far from zero
    pace: float = 1.0  # scales the gains, and falls whenever that error changes its sign
    lowest: float = inf  # ratio
    best: Sample | None = None  # while the KL is too high: the last mean that was an advance
    stalled: str = ""
    hopeless: bool = (
        False  # whether the stall has a cause in the penalty, so that no new try is due
    )

    def estimate(self, step: int, distance: float) -> float:
        """The KL now. A mean lags, so the ratio's trend is carried on as a power of the step."""
        if not (ratio := (now := self._recent()).ratio):
            return now.kl
        earlier = self.samples[: self.window]
        if len(self.samples) == self._kept and (then := _mean(earlier)).ratio:
            slope = log(ratio / then.ratio) / log(now.step / then.step)
            ratio *= (step / now.step) ** _clip(slope, -_STEEPEST, _STEEPEST)
        return ratio * distance

    def update(self, reading: Reading, budget: float | None, flawed: Callable[[], bool]) -> float:
        """The next strength. `flawed` tells whether the penalty leaves something free."""
        step, kl, distance, applied = reading
        if kl is not None:
            self.samples = [*self.samples, Sample(step, kl, distance, 0)][-self._kept :]
        if budget is None:
            return applied
        capped = applied < self.last[1]
        if capped and applied * distance:
            self.value = min(self.value, log(applied * distance))
        strength = self._strength(step, distance, applied, budget)
        self.last = step, strength
        if kl is not None:
            self.samples[-1] = self.samples[-1]._replace(strength=strength)
            self._judge(budget, capped, flawed)
        return strength

    @property
    def _kept(self) -> int:
        """Two windows that overlap by half."""
        return self.window + self.window // 2

    def _recent(self) -> Sample:
        """Their mean. At first, the ratio changes too fast for a whole window."""
        oldest = self.samples[-1].step / 2.2
        return _mean([own for own in self.samples[-self.window :] if own.step > oldest])

    def _growth(self) -> float:
        """The power of the step that the distance has followed of late."""
        first, last = self.samples[-self.window :][0], self.samples[-1]
        if first is last or not (first.distance and last.distance):
            return inf
        return log(last.distance / first.distance) / log(last.step / first.step)

    def _strength(self, step: int, distance: float, applied: float, budget: float) -> float:
        before, _ = self.last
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
        if abs(error) > _FAR:
            # Momentum makes the weights a spring, which a strength that swings with them drives.
            swung, self.side = error * self.side < 0, error
            self.pace = _clip(self.pace * (0.5 if swung else 1.1), 0.05, 1)
        # While the weights are on their way out, an error below zero says little of the strength
        # that they will need, and would only wind the integrator down.
        if error > -1 or self._growth() < 0.5:
            least = min(self.value, _SLIGHT) if self._growth() > 0.2 else _VALUES[0]
            change = self.pace * _INTEGRAL * min(step - before, _EAGER) * _clip(error, -1, 1)
            self.value = _clip(self.value + change, least, _VALUES[1])
        wanted = exp(self.value + _PROPORTIONAL * min(error, 2)) / distance
        if step <= _EAGER or not applied:
            return wanted
        return applied * (wanted / applied) ** (self.pace * _SHARE)

    def _judge(self, budget: float, capped: bool, flawed: Callable[[], bool]) -> None:
        """Tells a budget that cannot be met from one that is not met yet."""
        now, latest, best = self._recent(), self.samples[-1], self.best
        self.lowest = min(self.lowest, now.ratio or inf)
        far = min(now.kl, latest.kl) > 2 * budget
        if now.kl <= budget * (1 if self.stalled else _TOLERATED):
            self.best, self.stalled = None, ""
        elif self.stalled == SQUEEZED:
            self.best = now
        elif self.floorless and far and now.ratio > _SQUEEZE * self.lowest:
            # The harm lasts, so it lets go at once.
            self.best, self.stalled, self.value = latest, SQUEEZED, min(self.value, log(START))
        elif best is None:
            self.best = now
        elif self.stalled:
            worse = now.kl > 1.2 * best.kl and now.step > 1.2 * best.step  # more might help by now
            if not capped if self.stalled == CAPPED else worse and not self.hopeless:
                self.best, self.stalled = now, ""
        elif capped:
            self.best, self.stalled = now, CAPPED
        elif now.kl < 0.85 * best.kl or now.distance > 1.1 * best.distance:
            self.best = now  # while the weights still drift, an earlier KL could not have been kept
        elif latest.kl < 0.7 * best.kl:
            return  # an advance that the mean has yet to show
        elif now.distance <= best.distance / 100 or (
            far and now.distance <= best.distance / 3 and flawed()
        ):
            self._stall(BLIND, now, best if now.kl > 1.3 * best.kl else now, flawed())
        elif now.strength > 100 * best.strength and now.distance > best.distance / 3:
            self._stall(STIFF, now, best, flawed())

    def _stall(self, kind: str, now: Sample, chosen: Sample, hopeless: bool) -> None:
        self.best, self.stalled = now._replace(strength=chosen.strength), kind
        self.hopeless = hopeless

    def state_dict(self) -> dict[str, Any]:
        best = self.best and tuple(self.best)
        return {**vars(self), "samples": [*map(tuple, self.samples)], "best": best}

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "Control":
        own = {each.name: state[each.name] for each in fields(cls)}
        own["samples"] = [Sample(*sample) for sample in own["samples"]]
        own["best"] = own["best"] and Sample(*own["best"])
        return cls(**own)
