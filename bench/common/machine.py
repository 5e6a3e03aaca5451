"""The machine's description, and the memory that an action allocates on it."""

import platform
import re
from itertools import accumulate
from pathlib import Path

import torch

from lifelong_kernels import _C
from lifelong_kernels.timing import Action


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}; torch {torch.__version__}"
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = f"{names[0] if names else platform.machine()} ({_C.instruction_set()})"
    return f"{processor}; {torch.get_num_threads()} threads; torch {torch.__version__}"


def follow_torchs_instruction_set() -> None:
    """Makes ATEN_CPU_CAPABILITY=avx2 restrict our kernels too."""
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        _C.use_instruction_set("avx2")


def peak_megabytes(action: Action, device: torch.device) -> float:
    """Runs `action`, and returns its peak of tensor memory beyond what existed before the call."""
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
