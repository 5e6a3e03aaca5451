"""The machine's name, its streaming rate, and the memory that an action allocates."""

import platform
import re
from itertools import accumulate
from pathlib import Path

import torch

from lifelong_kernels import _C
from lifelong_kernels.timing import Action, Timing


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}; torch {torch.__version__}"
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = f"{names[0] if names else platform.machine()} ({_C.instruction_set()})"
    return f"{processor}; {torch.get_num_threads()} threads; torch {torch.__version__}"


class Streaming:
    """The machine's streaming rate: the better of torch's copy and in-place add, on 512 MiB.

    A shared machine's rate drifts, so the actions are timed in turns with the contenders.
    """

    def __init__(self, device: torch.device) -> None:
        a, b = torch.rand(2, 1 << 27, device=device)
        self.actions: dict[str, Action] = {"copy": lambda: a.copy_(b), "add": lambda: a.add_(b)}
        self._bytes = a.nbytes

    def rate(self, times: dict[str, Timing]) -> float:
        """GB/s, read plus written. Takes its own entries out of `times`."""
        return max(2 / times.pop("copy").device, 3 / times.pop("add").device) * self._bytes / 1e6


def peak_megabytes(action: Action, device: torch.device) -> float:
    """The most tensor memory that `action` holds at once, beyond what existed before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        action()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    sizes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(accumulate(sizes, initial=0)) / 1e6
