"""Optimizer steps that compete in a benchmark: ours, the check that all agree, and their timing.

A suite names what a step does, such as "AdamW+penalty+clip". A contender is one implementation of a
suite: ours, or a peer from `peers`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

import lifelong_kernels as lk
from lifelong_kernels.timing import Action, Timing, interleaved

from . import peers
from .problem import Problem
from .shapes import Shapes


class Contender(NamedTuple):
    make_step: Callable[[Problem], Action]
    bytes_per_weight: float | None = None  # read plus written in one step; None for a peer
    dtype: torch.dtype = torch.float32  # of the weights
    is_compact: bool = False


def ours(suite: str, dtype: torch.dtype = torch.float32, **options: Any) -> Contender:
    """Returns our optimizer for a suite. `options` go to the optimizer's constructor."""
    optimizer, *extras = suite.split("+")
    compact = options.get("compact", False)

    def make_step(problem: Problem) -> Action:
        penalty = problem.penalty(compact) if "penalty" in extras else None
        max_norm = peers.MAX_NORM if "clip" in extras else None
        settings = peers.SETTINGS[optimizer] | {"penalty": penalty, "max_grad_norm": max_norm}
        return getattr(lk, optimizer)(problem.params, **settings, **options).step

    # Without compact storage, a 16-bit weight has a 16-bit correction beside it.
    weight_bytes = dtype.itemsize if compact else max(dtype.itemsize, 4)
    state_bytes = {False: 4, True: 2, "8bit": 1 + 1 / 16}[compact]
    anchor_bytes = dtype.itemsize if compact else 4
    moments = 1 if optimizer == "SGD" else 2
    read_and_written = weight_bytes + moments * state_bytes
    only_read: float = dtype.itemsize * (2 if "clip" in extras else 1)  # the gradient
    if "penalty" in extras:
        only_read += state_bytes + anchor_bytes  # the importance is stored like a moment
    return Contender(make_step, 2 * read_and_written + only_read, dtype, bool(compact))


class Comparison:
    """The steps of several contenders on equal weights. Creating it checks that the steps agree."""

    def __init__(
        self,
        contenders: Mapping[str, Contender],
        shapes: Shapes,
        device: torch.device,
        channels_last: bool = False,
    ) -> None:
        dtypes = {contender.dtype for contender in contenders.values()}
        self._device = device
        self._problem_by_dtype = {
            dtype: Problem(shapes, device, dtype, channels_last) for dtype in dtypes
        }
        self.problems = {name: self._problem_by_dtype[c.dtype] for name, c in contenders.items()}
        self.steps = {name: c.make_step(self.problems[name]) for name, c in contenders.items()}
        self._check_agreement(contenders)

    def _check_agreement(self, contenders: Mapping[str, Contender]) -> None:
        """Exits unless two steps of each contender move the weights as the first contender's do.

        Rounding to 16 bits is noisy, so 16-bit weights or state need to agree only on average.
        """
        expected = None
        for name, step in self.steps.items():
            problem = self.problems[name]
            problem.reset()
            for _ in range(2):
                step()
                problem.reset_grads()
            moved = problem.displacement()
            expected = moved if expected is None else expected
            if problem.dtype.itemsize == 2 or contenders[name].is_compact:
                agrees = abs(moved.dot(expected) / expected.dot(expected) - 1) < 0.03
            else:
                agrees = (moved - expected).norm() < 1e-3 * expected.norm()
            if not agrees:
                raise SystemExit(f"{name} disagrees with {next(iter(self.steps))}")

    def time(self, rounds: int, **other_actions: Action) -> dict[str, Timing]:
        """Times the steps and `other_actions` in turns. Each round starts from equal weights."""

        def reset() -> None:
            for problem in self._problem_by_dtype.values():
                problem.reset()

        return interleaved(self.steps | other_actions, self._device, rounds, reset)
