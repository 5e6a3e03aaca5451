"""Detects a *stall*: the KL is over the budget, and more strength does not lower it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf, log
from statistics import fmean, geometric_mean
from typing import NamedTuple

_WINDOW = 8  # measurements whose mean is judged
_TOLERATED = 1.25  # times the budget
_SQUEEZE = 5  # the factor by which the ratio may exceed its minimum, if there is no floor
_PATIENCE = 20  # the steps that momentum takes to change direction

# Why more strength does not lower the KL.
SQUEEZED = "squeezed"  # the strength drives the learning into weights that have no importance
BLIND = "blind"  # the distance falls, and the KL does not
STIFF = "stiff"  # neither falls
CAPPED = "capped"  # an attached optimizer is not stable under more strength


class Sample(NamedTuple):
    step: float
    kl: float
    distance: float
    strength: float  # as it was then set


class Signs(NamedTuple):
    """What the controller knows beside the samples."""

    ratio: float  # of the KL to the distance, just now
    capped: bool  # whether the optimizer has lowered the strength
    exhausted: bool  # whether the integrator is at its limit
    flawed: Callable[[], bool]  # whether the penalty leaves anything unprotected; slow to call


@dataclass
class Judge:
    floorless: bool  # whether the importance lacks a floor, so that SQUEEZED is possible
    samples: list[Sample] = field(default_factory=list)
    lowest: float = inf  # the lowest ratio so far
    best: Sample | None = None  # while the KL is too high: the last mean that was an improvement
    stalled: str = ""
    hopeless: bool = False  # whether the stall has a cause in the penalty, so no new try is due

    def __post_init__(self) -> None:
        """Converts the samples, which JSON has turned into lists."""
        self.samples = [Sample(*sample) for sample in self.samples]
        self.best = self.best and Sample(*self.best)

    def add(self, sample: Sample) -> None:
        self.samples = [*self.samples, sample][-_WINDOW:]

    def growth(self) -> float:
        """The exponent `a` in `distance ~ step**a`, over the recent samples."""
        first, last = self.samples[0], self.samples[-1]
        if first is last or not (first.distance and last.distance):
            return inf
        return log(last.distance / first.distance) / log(last.step / first.step)

    def rule(self, strength: float, budget: float, signs: Signs) -> None:
        """Updates `stalled` from the latest sample, after which `strength` was set."""
        latest = self.samples[-1] = self.samples[-1]._replace(strength=strength)
        # At first, things change too fast for a whole window.
        steps, *others = zip(*(s for s in self.samples if s.step > latest.step / 2.2), strict=True)
        now, best = Sample(geometric_mean(steps), *map(fmean, others)), self.best
        if now.kl and now.distance:
            self.lowest = min(self.lowest, now.kl / now.distance)
        far = min(now.kl, latest.kl) > 2 * budget

        if now.kl <= budget * (1 if self.stalled else _TOLERATED):
            self.best, self.stalled = None, ""
        elif best and self.stalled == SQUEEZED:
            self.best = best._replace(kl=max(now.kl, best.kl))
        elif self.floorless and far and signs.ratio > _SQUEEZE * self.lowest:
            self.best, self.stalled = latest, SQUEEZED
        elif best is None:
            self.best = now
        elif not self.stalled:
            self._compare(now, best, far, signs)
        elif self._may_try_again(now, best, signs):
            self.best, self.stalled = now, ""

    def _compare(self, now: Sample, best: Sample, far: bool, signs: Signs) -> None:
        latest, overdue = self.samples[-1], now.step > best.step + _PATIENCE
        tighter = now.distance <= best.distance / 3
        if signs.capped and min(now.kl, latest.kl) > 0.85 * best.kl:
            if overdue:
                self.best, self.stalled = now, CAPPED
        elif far and signs.exhausted:
            self._stall(STIFF, now, best, signs)
        elif now.kl < 0.85 * best.kl or now.distance > 1.1 * best.distance:
            self.best = now  # while the weights still drift, an earlier KL could not have been kept
        elif latest.kl < 0.7 * best.kl:
            return  # an improvement that the mean does not show yet
        elif now.distance <= best.distance / 100 or (far and tighter and signs.flawed()):
            self._stall(BLIND, now, best if now.kl > 1.3 * best.kl else now, signs)
        elif overdue and not tighter and now.strength > 100 * best.strength:
            self._stall(STIFF, now, best, signs)

    def _stall(self, kind: str, now: Sample, chosen: Sample, signs: Signs) -> None:
        self.best, self.stalled = now._replace(strength=chosen.strength), kind
        self.hopeless = signs.flawed()

    def _may_try_again(self, now: Sample, best: Sample, signs: Signs) -> bool:
        if self.stalled == CAPPED:
            return not signs.capped
        return not self.hopeless and now.kl > 1.2 * best.kl and now.step > 1.2 * best.step
