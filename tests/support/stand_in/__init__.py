"""Two stand-in devices, "standin:0" and "standin:1", for `pytest --stand-in`.

Their memory and their arithmetic are the CPU's. What they add is CUDA's rules for the code around
the kernels. They are not GPUs: docs/architecture.md says what they show and what they do not.

`install` changes torch for the whole process and cannot be undone.

| File | Job |
|---|---|
| `library.cpp`, `build.py`, `constraints.txt` | Registration; compiling it; torch's version. |
| `runtime.h`, `device_module.py` | The current device, streams, memory and random generators. |
| `kernel.h`, `aliases.h` | Run an op with the CPU's kernel. |
| `cuda_rules.h`, `autocast.h`, `cuda_only.py` | Where CUDA differs from the CPU. |
| `libraries.py` | Has Trainer and safetensors accept the device. |
| `events.h` | Reports to `recording`, and delays non-blocking copies to the host. |
"""

import ctypes
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from . import build, cuda_only, libraries
from .device_module import DeviceModule

NAME = "standin"
_TORCH_FOLDER = str(Path(torch.__file__).parent)
_recordings = {}


class Event(NamedTuple):
    """`kind` is one of these:

    - "wait": the host waits for the device, as in `item()` or a blocking copy in either direction.
    - "upload": a copy from the host, blocking or not.
    - "assertion": a kernel has met an index that is out of range.
    """

    kind: str
    op: str
    where: str  # the innermost line of Python outside torch


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def _on_event(kind, op):
    frame = sys._getframe().f_back  # None in autograd's threads, outside any hook
    while frame and frame.f_code.co_filename.startswith(_TORCH_FOLDER):
        frame = frame.f_back
    where = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "the backward pass"
    for events in _recordings.values():
        events.append(Event(kind.decode(), op.decode(), where))


@contextmanager
def recording():
    """Yields a list that collects the events of all threads."""
    events = []
    _recordings[id(events)] = events
    try:
        yield events
    finally:
        del _recordings[id(events)]


def install():
    library = ctypes.CDLL(build.library_path(), ctypes.RTLD_GLOBAL)  # so the extension finds it
    torch.utils.rename_privateuse1_backend(NAME)
    library.install_stand_in(_on_event)
    torch._register_device_module(NAME, DeviceModule(NAME, library))
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    cuda_only.install()
    libraries.install(NAME)
