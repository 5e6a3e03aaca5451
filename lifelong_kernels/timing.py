"""Interleaved timing, for the self-check, the examples and the benchmarks."""

from collections.abc import Callable, Mapping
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

    for action in actions.values():
        action()
    samples: dict[str, list[Timing]] = {name: [] for name in actions}
    for _ in range(rounds):
        reset()
        for name, action in actions.items():
            start = perf_counter()
            for _ in range(_LONGEST_BURST):
                samples[name].append(measure(action))
                if perf_counter() - start > _BURST_SECONDS:
                    break
    return {name: Timing(*map(median, zip(*taken, strict=True))) for name, taken in samples.items()}
