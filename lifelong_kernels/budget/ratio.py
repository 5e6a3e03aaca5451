"""A filter that tracks the ratio of the KL to the penalty's distance through noisy measurements."""

from dataclasses import dataclass
from math import exp, log
from statistics import fmean

_LEVEL, _OFFSET = 0.5, 0.15  # the shares of a small prediction error that each absorbs
_NOISE = 0.4  # in logs. A much larger prediction error goes to the level at once.
_SETTLED = 12  # steps, before which the level moves too fast for an offset to show


@dataclass
class Ratio:
    """The log of the ratio, as a common level plus an offset for each share of the batches."""

    offsets: list[float]
    level: float = 0.0
    rounds: int = 0  # in which all shares were measured at once
    step: int = 0  # of the last measurement

    @property
    def value(self) -> float:
        return exp(self.level) if self.step else 0.0

    def calibrate(self, step: int, ratios: list[float]) -> None:
        """Takes a measurement of all shares at once, which tells the offsets from the level."""
        mean, weight = fmean(ratios), 0.6 if self.rounds else 1.0
        for turn, ratio in enumerate(ratios):
            self.offsets[turn] += weight * (log(max(ratio / mean, 0.05)) - self.offsets[turn])
        self.level, self.rounds, self.step = log(mean), self.rounds + 1, step

    def observe(self, step: int, turn: int, ratio: float) -> None:
        surprise = log(ratio) - self.offsets[turn] - self.level
        certain = surprise**2 / (surprise**2 + _NOISE**2)
        share = max(_LEVEL, 1 - self.step / step)  # the older the level, the less it counts
        self.level += surprise * (share + (1 - share) * certain)
        self.step = step
        if step > _SETTLED:
            self.offsets[turn] += _OFFSET * surprise * (1 - certain)
            mean = log(fmean(map(exp, self.offsets)))
            self.offsets = [offset - mean for offset in self.offsets]
