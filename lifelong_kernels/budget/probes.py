"""Splits a Budget's batches into *probes*, which take turns at being measured."""

from collections.abc import Sequence
from dataclasses import dataclass

from .reference import mean_kl

_ALARM = 1.25  # of the budget: an estimate this high is more than a probe's sampling error


@dataclass
class Probes:
    """The field names are part of the saved format."""

    batches: list[list[int]]  # the indices of each probe's batches
    positions: list[int]  # in each probe
    latest: list[float]  # each probe's KL, when it was last measured
    offsets: list[float]  # each probe's KL less that of all batches, when all were last measured
    turn: int = 0  # the probe that comes next

    @classmethod
    def dealt(cls, batch_positions: Sequence[int], most: int, ranks: int) -> "Probes":
        """At most `most` probes, of about equal size, that have a batch for every rank."""
        sizes = batch_positions
        by_size = int(1.5 * sum(sizes) / max(sizes))
        count = max(min(most, sum(map(bool, sizes)) // ranks, by_size), 1)
        batches, totals = [list[int]() for _ in range(count)], [0] * count
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            smallest = totals.index(min(totals))
            batches[smallest].append(index)
            totals[smallest] += sizes[index]
        return cls(batches, totals, [0.0] * count, [0.0] * count)

    def record_turn(self, sums: Sequence[float]) -> tuple[float, float]:
        """Takes the summed KL of each batch in `batches[turn]`, and passes the turn on.

        Returns the probe's KL, and what that suggests for the KL on all batches.
        """
        turn, self.turn = self.turn, (self.turn + 1) % len(self.batches)
        kl = self.latest[turn] = mean_kl(sums, [self.positions[turn]])
        return kl, max(kl - self.offsets[turn], kl / len(self.batches))

    def record_all(self, sums: Sequence[float]) -> float:
        """Takes the summed KL of every batch, and returns the KL on all."""
        kl = mean_kl(sums, self.positions)
        for turn, (probe, size) in enumerate(zip(self.batches, self.positions, strict=True)):
            self.latest[turn] = mean_kl((sums[index] for index in probe), [size])
            self.offsets[turn] = self.latest[turn] - kl
        return kl

    def may_exceed(self, budget: float, estimate: float) -> bool:
        """Whether the KL on all batches could be over the budget, or NaN."""
        recent = (kl * size for kl, size in zip(self.latest, self.positions, strict=True))
        return not (estimate <= _ALARM * budget and mean_kl(recent, self.positions) <= budget)
