"""A batch, and the evidence that decides whether its samples may be run together."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from ..execution.predictions import Prediction, masked
from ..execution.randomness import RandomState
from . import single_sample_check
from .passes import Run, Runner
from .single_sample_check import Sketch


class History:
    """What the batches so far have shown. It can only take a batch off the fast path, or spare
    an attempt that gave no evidence."""

    def __init__(self, model: nn.Module) -> None:
        self._batches = 0
        # No witness would see that behind a layer of zeros, such as a new adapter.
        self.samples_met = any(map(_normalizes_over_the_batch, model.modules()))
        self.uncuttable = False

    def witnesses(self, size: int, padded: int | None = None) -> list[int]:
        """At first two, as one could be just the sample that the others are scaled by. The most
        `padded` one shows whether padding changes the result."""
        if size < 2:
            return []
        self._batches += 1
        chosen = [0, size - 1] if self._batches == 1 else [-self._batches % size]
        return chosen if padded is None or padded in chosen else [*chosen[:-1], padded]


def _normalizes_over_the_batch(module: nn.Module) -> bool:
    batch_norms = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    return isinstance(module, batch_norms) and module.running_mean is None


class Batch:
    """Making one runs the model on it. `members` are the samples that count, and `together` is
    whether one run of them all is the same as a run of each."""

    def __init__(
        self, runner: Runner, part: Any, history: History, devices: frozenset[torch.device]
    ) -> None:
        self.part, self._runner, self._history = part, runner, history
        self._randomness = RandomState(devices)
        size = runner.reader.size(part)
        witnesses = history.witnesses(size or 0, runner.reader.most_padded(part))
        alone = [
            single_sample_check.alone(runner, runner.reader.sample(part, n)) for n in witnesses
        ]
        if alone:
            self._randomness.restore()
        run = runner.run(part)
        self._first: Run | None = run  # until it is taken
        self._latest: Run | None = run

        self.size, self._counted = len(run.prediction.output), run.prediction.counted
        self.positions: list[int] = [1] * self.size  # that count, in each sample
        if self._counted is not None and self.size:
            self.positions = self._counted.reshape(self.size, -1).sum(1).tolist()
        self.members = [n for n, positions in enumerate(self.positions) if positions]

        if size != self.size:  # the batch is opaque
            witnesses, alone = history.witnesses(self.size), [None]
        self._seen = {n: Sketch.of(run.prediction, n) for n in witnesses}
        self._epsilon = single_sample_check.epsilon(run)
        self._split = self._can_be_split(alone)
        self.together = self.size == 1 or self._are_independent(run)

    def _can_be_split(self, alone: list[Sketch | None]) -> bool:
        """Whether the witnesses ran alone. If so they also tell whether samples meet."""
        seen = self._seen.values()
        pairs = [(a, b) for a, b in zip(alone, seen, strict=False) if a and a.fits(b)]
        if len(pairs) < len(alone):
            return False
        self._history.samples_met |= not all(a.equals(b, self._epsilon) for a, b in pairs)
        return True

    def _are_independent(self, run: Run) -> bool:
        if run.graph is None or not self.size:
            return False
        if run.trace.surely_mixed and not self._split:
            self._refuse()
        met = run.trace.mixed or (self._split and self._history.samples_met)
        return run.graph.known and not met

    @property
    def prediction(self) -> Prediction:
        """Until the first run is taken."""
        assert self._first is not None
        return self._first.prediction

    @property
    def traced(self) -> bool:
        """Whether the samples may be run together, and can be followed through every operation."""
        run = self._first
        return self.together and run is not None and run.graph is not None and not run.trace.lost

    def whole(self) -> Run:
        """A run of all its samples, on which no backward pass has been made."""
        return self._whole(self.members)

    def apart(self) -> Iterator[Callable[[], Run]]:
        """For each sample, what makes a run of it: alone if it can be, and else in the batch."""
        alone = self._split and self.size > 1
        return (
            partial(self._alone, n) if alone else partial(self._whole, [n]) for n in self.members
        )

    def close(self) -> None:
        """Frees the last run. An opaque batch has its witnesses now: its size was unknown before
        its first run, and no forward pass may come between that and its backward pass."""
        self._release()
        seen, self._seen = self._seen, {}
        if self._split or self._history.uncuttable or not self.members:
            return
        for n, sketch in seen.items():
            with self._randomness.replayed():
                agrees = single_sample_check.agrees(
                    self._runner, self.part, self.size, n, sketch, self._epsilon
                )
            if agrees is False and not self._is_random(n, sketch):
                self._refuse()
            if not agrees:
                self._history.uncuttable = True
                break
        self._runner.put_back_batch()

    def _is_random(self, sample: int, seen: Sketch) -> bool:
        """The generators have moved on since it was `seen`, if the model draws from them."""
        with torch.no_grad():
            again = Sketch.of(self._runner.predict(self.part), sample)
        return not again.equals(seen, self._epsilon)

    def _release(self) -> None:
        """Two graphs are never alive at once."""
        if self._latest is not None:
            self._latest.close()
        self._first = self._latest = None
        self._runner.put_back_batch()

    def _rerun(self, part: Any) -> Run:
        self._release()
        with self._randomness.replayed():
            self._latest = self._runner.run(part)
        return self._latest

    def _whole(self, members: Sequence[int]) -> Run:
        run, self._first = self._first or self._rerun(self.part), None
        taken = self._counted
        if len(members) < self.size:
            chosen = torch.zeros(self.size, dtype=torch.bool, device=run.prediction.output.device)
            chosen[members] = True
            taken = chosen if taken is None else masked(taken.clone(), chosen)
        run.members, run.taken = members, None if taken is None or taken.all() else taken
        return run

    def _alone(self, sample: int) -> Run:
        self._release()
        run = self._rerun(self._runner.reader.sample(self.part, sample))
        run.members, run.taken = [sample], run.prediction.counted
        return run

    def _refuse(self) -> NoReturn:
        raise ValueError(
            "the samples of a batch interact in the model, as under BatchNorm with no running "
            "statistics, so their importance would depend on the batch; pass batches of one sample"
            ", or split=True if the model can run one and each tensor of a batch has a row for each"
        )
