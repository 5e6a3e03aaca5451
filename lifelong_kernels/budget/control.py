"""From measurements of the KL to a strength. It knows no tensor. docs/budget.md explains it.

The KL is costly to measure, and noisy. The penalty's own `distance` is cheap and smooth, and their
ratio changes slowly. So measurements keep track of the ratio, and a PI loop holds the distance at
`budget / ratio`. The loop works on the penalty's value in nats, which has the same size whatever
the scale of the importance is.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields
from math import exp, inf, log
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

from .ratio import Ratio

START = 0.1  # nats: the value of a penalty that holds an ordinary loss back
_VALUES = log(1e-6), log(1e4)
_SLIGHT = log(0.02)  # the least of them while the weights are still on their way out
_PROPORTIONAL, _INTEGRAL = 2.5, 0.08  # the latter for each step
_EAGER, _SHARE = 12, 0.6  # after these steps the strength goes that share of its way at a time
_FAR = 0.1  # the log of KL / budget, beyond which an error is more than noise
_WINDOW = 8  # measurements by whose mean a stall is judged
_BOOST = 6  # a further proportional gain, on a distance that the run has not reached before
_SQUEEZE = 5  # times its lowest, that the ratio may rise where there is no floor
_PATIENCE = 20  # steps, that momentum takes to turn
_TOLERATED = 1.25  # times the budget

# Why more strength does not lower the KL.
SQUEEZED = "squeezed"  # it drives the learning into weights that have no importance
BLIND = "blind"  # the distance falls, and the KL does not
STIFF = "stiff"  # neither falls
CAPPED = "capped"  # the optimizer takes no more


class Reading(NamedTuple):
    step: int
    kls: list[float]  # of no share of the batches, of the one whose turn it is, or of all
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

    ratio: Ratio
    floorless: bool  # whether it must fear SQUEEZED
    turns: int = 0  # how many measurements there have been
    samples: list[Sample] = field(default_factory=list)
    value: float = log(START)  # the integrator: the log of the penalty's value on target
    last: tuple[int, float] = (0, 0.0)  # the last reading's step, and the strength that it set
    side: float = 0.0  # the last error that was far from zero
    pace: float = 1.0  # scales the gains, and falls whenever that error changes its sign
    farthest: float = 0.0  # distance
    lowest: float = inf  # ratio
    best: Sample | None = None  # while the KL is too high: the last mean that was an advance
    stalled: str = ""
    hopeless: bool = False  # whether the stall has a cause in the penalty, so no new try is due

    def estimate(self, distance: float) -> float:
        """The KL now."""
        return self.ratio.value * distance if distance else self.samples[-1].kl

    def update(self, reading: Reading, budget: float | None, flawed: Callable[[], bool]) -> float:
        """The next strength. `flawed` tells whether the penalty leaves something free."""
        step, kls, distance, applied = reading
        if kls:
            self.samples = [*self.samples, Sample(step, fmean(kls), distance, 0)][-_WINDOW:]
            if len(kls) > 1 and any(kls) and distance:
                self.ratio.calibrate(step, [kl / distance for kl in kls])
            elif kls[0] and distance:
                self.ratio.observe(step, self.turns % len(self.ratio.offsets), kls[0] / distance)
            self.turns += 1
        if budget is None:
            return applied
        capped = applied < self.last[1]
        if capped and applied * distance:
            self.value = min(self.value, log(applied * distance))
        strength = self._strength(step, distance, applied, budget)
        self.last = step, strength
        if kls:
            self.samples[-1] = self.samples[-1]._replace(strength=strength)
            self._judge(budget, capped, flawed)
        return strength

    def _recent(self) -> Sample:
        """Their mean. At first, the ratio changes too fast for a whole window."""
        oldest = self.samples[-1].step / 2.2
        return _mean([own for own in self.samples if own.step > oldest])

    def _growth(self) -> float:
        """The power of the step that the distance has followed of late."""
        first, last = self.samples[0], self.samples[-1]
        if first is last or not (first.distance and last.distance):
            return inf
        return log(last.distance / first.distance) / log(last.step / first.step)

    def _strength(self, step: int, distance: float, applied: float, budget: float) -> float:
        before, _ = self.last
        if self.best and self.stalled not in ("", CAPPED):
            held = self.best.strength
            if self.stalled == SQUEEZED:  # about what a budget of the KL so far would need
                held = min(held, START / 2 * self.lowest / self.best.kl)
            if held * distance:  # so that leaving the stall is no jolt
                self.value = _clip(log(held * distance), *_VALUES)
            return held
        if not (distance and (kl := self.estimate(distance))):
            return 0.0
        error = log(kl / budget)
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
        if step > _EAGER and 0 < error < 1 and distance > self.farthest > 0:
            # Slow weights would take as long to come back, so new ground over the budget is dear.
            self.value = min(
                self.value + _BOOST * min(log(distance / self.farthest), 0.15), _VALUES[1]
            )
        self.farthest = max(self.farthest, distance)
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
        elif best and self.stalled == SQUEEZED:
            self.best = best._replace(kl=max(now.kl, best.kl))
        elif self.floorless and far and self.ratio.value > _SQUEEZE * self.lowest:
            self.best, self.stalled = latest, SQUEEZED
        elif best is None:
            self.best = now
        elif self.stalled:
            worse = now.kl > 1.2 * best.kl and now.step > 1.2 * best.step  # more might help by now
            if not capped if self.stalled == CAPPED else worse and not self.hopeless:
                self.best, self.stalled = now, ""
        elif capped and min(now.kl, latest.kl) > 0.85 * best.kl:
            if now.step > best.step + _PATIENCE:
                self.best, self.stalled = now, CAPPED
        elif far and self.value >= _VALUES[1]:
            self._stall(STIFF, now, best, flawed())
        elif now.kl < 0.85 * best.kl or now.distance > 1.1 * best.distance:
            self.best = now  # while the weights still drift, an earlier KL could not have been kept
        elif latest.kl < 0.7 * best.kl:
            return  # an advance that the mean has yet to show
        elif now.distance <= best.distance / 100 or (
            far and now.distance <= best.distance / 3 and flawed()
        ):
            self._stall(BLIND, now, best if now.kl > 1.3 * best.kl else now, flawed())
        elif (
            now.strength > 100 * best.strength
            and now.distance > best.distance / 3
            and now.step > best.step + _PATIENCE
        ):
            self._stall(STIFF, now, best, flawed())

    def _stall(self, kind: str, now: Sample, chosen: Sample, hopeless: bool) -> None:
        self.best, self.stalled = now._replace(strength=chosen.strength), kind
        self.hopeless = hopeless

    def state_dict(self) -> dict[str, Any]:
        best = self.best and tuple(self.best)
        ratio = asdict(self.ratio)
        return {**vars(self), "ratio": ratio, "samples": [*map(tuple, self.samples)], "best": best}

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "Control":
        own = {each.name: state[each.name] for each in fields(cls)}
        own["samples"] = [Sample(*sample) for sample in own["samples"]]
        own["best"] = own["best"] and Sample(*own["best"])
        own["ratio"] = Ratio(**deepcopy(own["ratio"]))
        return cls(**own)
