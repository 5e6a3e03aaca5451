"""Interleaved timing, for the self-check, the examples and the benchmarks."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from math import comb
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch

Action = Callable[[], object]
_BURST_SECONDS, _LONGEST_BURST = 0.02, 20


class Timing(NamedTuple):
    """Medians, in milliseconds. On the CPU they are all the same."""

    total: float  # from the call, on an idle device, until the work is done
    host: float  # until the call returns
    device: float  # on the device, with the host out of the way
    rounds: tuple[float, ...] = ()  # `total`, in each round


class Ratio(NamedTuple):
    """A median, and an interval that holds the true one 95 times in 100."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f}x ({self.low:.2f} to {self.high:.2f})"


def ratio(peer: Timing, ours: Timing) -> Ratio:
    """The peer's time over ours, taken round by round, so that a drift in speed cancels.

    The interval is the sign test's, which assumes nothing of the noise. It takes 6 rounds; with
    fewer, it is their whole range.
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
            torch.cuda._sleep(delay_cycles)
        start.record()
        host = _on_cpu(action).host
        end.record()
        end.synchronize()
        return start.elapsed_time(end), host

    total, host = between_events(0)
    device, _ = between_events(int((host + 0.1) * 4e6))  # twice the host's time at 2 GHz
    return Timing(total, host, device)


def interleaved(
    actions: Mapping[str, Action], device: torch.device, rounds: int, reset: Action = lambda: None
) -> dict[str, Timing]:
    """Times the actions in turns, so that a drift in the machine's speed touches all alike."""
    filler = torch.zeros(64 << 20, device=device) if device.type == "cuda" else None

    def measure(action: Action) -> Timing:
        if filler is None:
            return _on_cpu(action)
        with torch.cuda.device(device):
            return _on_cuda(action, filler)

    def burst(action: Action) -> Timing:
        """Its first call finds another action's data in the caches, and counts only if alone."""
        start, taken = perf_counter(), [measure(action)]
        while len(taken) < _LONGEST_BURST and perf_counter() - start < _BURST_SECONDS:
            taken.append(measure(action))
        return _medians(taken[1:] or taken)

    for action in actions.values():
        action()
    samples: dict[str, list[Timing]] = {name: [] for name in actions}
    for index in range(rounds):
        reset()
        for name in [*actions][:: -1 if index % 2 else 1]:  # none always follows the same one
            samples[name].append(burst(actions[name]))
    return {name: _medians(taken) for name, taken in samples.items()}


def _medians(taken: list[Timing]) -> Timing:
    totals, hosts, devices, _ = zip(*taken, strict=True)
    return Timing(median(totals), median(hosts), median(devices), totals)
