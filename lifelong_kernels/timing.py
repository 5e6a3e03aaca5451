"""Interleaved timing, for the self-check, the examples and the benchmarks."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from math import comb
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch

from ._compat.cuda import stall_gpu

Action = Callable[[], object]
_BURST_SECONDS, _LONGEST_BURST = 0.02, 20


class Timing(NamedTuple):
    """Median times in milliseconds. On the CPU, `total`, `host` and `device` are equal."""

    total: float  # from the call, on an idle device, until the work is done
    host: float  # until the call returns
    device: float  # on the device alone, with all launches queued in advance
    rounds: tuple[float, ...] = ()  # `total`, in each round


class Ratio(NamedTuple):
    """A median speed-up, and its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f}x ({self.low:.2f} to {self.high:.2f})"


def ratio(peer: Timing, ours: Timing) -> Ratio:
    """The peer's time divided by ours, round by round, so that a drift in machine speed cancels.

    The interval comes from the sign test, which assumes nothing about the noise. A 95% interval
    needs at least 6 rounds; with fewer, the interval is the range of all rounds.
    """
    ratios = sorted(a / b for a, b in zip(peer.rounds, ours.rounds, strict=True))
    tails = accumulate(comb(len(ratios), k) / 2 ** len(ratios) for k in range(len(ratios)))
    outside = max(sum(tail <= 0.025 for tail in tails) - 1, 0)
    return Ratio(median(ratios), ratios[outside], ratios[-1 - outside])


def _on_cpu(action: Action) -> Timing:
    start = perf_counter()
    action()
    elapsed = (perf_counter() - start) * 1e3
    return Timing(elapsed, elapsed, elapsed)


def _on_cuda(action: Action, cache_filler: torch.Tensor) -> Timing:
    def between_events(delay_cycles: int) -> tuple[float, float]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        cache_filler.sum()  # a read, which leaves no dirty lines for the action to write back
        torch.cuda.synchronize()
        if delay_cycles:
            stall_gpu(delay_cycles)
        start.record()
        host = _on_cpu(action).host
        end.record()
        end.synchronize()
        return start.elapsed_time(end), host

    total, host = between_events(0)
    # Stall the GPU for twice the host's time (at 2 GHz), so that it never waits for a launch.
    device, _ = between_events(int((host + 0.1) * 4e6))
    return Timing(total, host, device)


def interleaved(
    actions: Mapping[str, Action], device: torch.device, rounds: int, reset: Action = lambda: None
) -> dict[str, Timing]:
    """Times the actions in turn, so that a drift in machine speed affects all of them alike.

    Args:
        actions: The functions to time, by name. Each is called once first, to warm up.
        device: Where the actions run.
        rounds: How many times each action gets a turn.
        reset: Called before each round, and not timed.
    """
    filler = torch.zeros(64 << 20, device=device) if device.type == "cuda" else None

    def measure(action: Action) -> Timing:
        if filler is None:
            return _on_cpu(action)
        with torch.cuda.device(device):
            return _on_cuda(action, filler)

    def burst(action: Action) -> Timing:
        """Repeats a short action. The first call has cold caches, and counts only if alone."""
        start, timings = perf_counter(), [measure(action)]
        while len(timings) < _LONGEST_BURST and perf_counter() - start < _BURST_SECONDS:
            timings.append(measure(action))
        return _medians(timings[1:] or timings)

    for action in actions.values():
        action()
    samples: dict[str, list[Timing]] = {name: [] for name in actions}
    for index in range(rounds):
        reset()
        for name in [*actions][:: -1 if index % 2 else 1]:  # alternate the order
            samples[name].append(burst(actions[name]))
    return {name: _medians(timings) for name, timings in samples.items()}


def _medians(timings: list[Timing]) -> Timing:
    totals, hosts, devices, _ = zip(*timings, strict=True)
    return Timing(median(totals), median(hosts), median(devices), totals)
