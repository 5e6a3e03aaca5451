"""The controller, which turns measurements of the KL into a strength, on plain numbers.

It is a PID controller on `KL / target - 1`. Its integral is the penalty's *value*, in nats, with
the KL on target. Unlike a strength, a value does not depend on the scale of the importance.
"""

from dataclasses import dataclass
from math import exp, sqrt

TARGET = 0.85  # of the budget, which leaves room for the noise of the steps
START = 0.1  # nats: midway between the values that an easy and a conflicting task need
_LEAST, _MOST = 1e-4, 1e4  # nats: the range of the value, which covers losses of any usual scale
_GAIN = 6  # the penalty lets go a sixth below the target, so that learning refills the budget
_LEAD = 4  # steps by which the KL is extrapolated, as momentum keeps the weights moving
_MAX_ERROR = 0.5  # a larger error is for shrinking to remove; a jolt would inflate Adam's moments
_INTEGRAL = 0.2  # for each step, so that the value follows a new need within tens of steps
_KICK = 0.1  # what a shrinking adds to the log of the value, as the next error will not show it
_PATIENCE = 24  # shrinkings in excess that mean trouble; the start of a fast run takes fewer


@dataclass
class Control:
    """The field names are part of the saved format."""

    value: float = START
    engaged: bool = False  # whether the KL has come near the target. Until then `value` stays.
    step: int = 0  # of the last measurement
    last: float = 0.0  # the KL then, as a share of the budget
    farthest: float = 0.0  # the largest distance so far
    excess: int = 0  # how much more often shrinking has lowered the KL than the penalty has

    @property
    def relies_on_shrinking(self) -> bool:
        return self.excess >= _PATIENCE

    def update(
        self, step: int, wait: int, before: float, after: float, distance: float, capped: bool
    ) -> float:
        """Returns the next strength.

        Args:
            step, wait: The number of steps so far, and from now to the next measurement.
            before, after: The KL as a share of the budget, before and after any shrinking.
            distance: The penalty's value at a strength of 1, after any shrinking.
            capped: Whether the optimizer could not apply all of the last strength.
        """
        steps, last, shrunk = step - self.step, self.last, after != before
        self.step, self.last, self.farthest = step, after, max(self.farthest, distance)
        self.excess = min(max(self.excess + shrunk - (before < last), 0), 2 * _PATIENCE)
        if not (after and distance):
            return 0.0
        push = _GAIN * _error(after + _LEAD * (before - last) / steps)
        self.engaged |= push > -1
        # A strength acts until the next measurement, and a late answer makes the weights swing.
        # So the rarer the measurements, the more is left to the integral.
        if self.engaged:
            change = _INTEGRAL * _error(before) * sqrt(steps) + _KICK * shrunk / steps
            self.value *= exp(min(change, 0) if capped else change)
            self.value = min(max(self.value, _LEAST), _MOST)
        value = max(self.value * (1 + push / wait**2) * self.engaged, _LEAST * after)
        # The distance grows about as the KL does. Where the KL has another source, the strength
        # would chase a vanishing distance without limit.
        return min(value / (distance * TARGET / after), _MOST / self.farthest)


def _error(kl: float) -> float:
    return min(_MAX_ERROR, kl / TARGET - 1)  # in this order, NaN gives the maximum
