"""The back ends and devices that the suite is parametrised over."""

import os
from importlib.util import find_spec
from typing import NamedTuple

import torch

from lifelong_kernels import _C
from tests.support import stand_in
from tests.support.environment import STAND_IN_VARIABLE


class Target(NamedTuple):
    backend: str
    device: str
    isa: str | None = None

    def __str__(self):
        return "-".join(filter(None, self))

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"


def _real_targets():
    yield from (Target("native", "cpu", isa) for isa in _C.instruction_sets())
    if torch.cuda.is_available() and _C.cuda_architectures:
        yield Target("native", "cuda")
    if find_spec("triton"):
        yield Target("triton", "cuda" if torch.cuda.is_available() else "cpu")


ON_STAND_IN = STAND_IN_VARIABLE in os.environ
if ON_STAND_IN:
    stand_in.install()
TARGETS = [Target("native", stand_in.NAME)] if ON_STAND_IN else [*_real_targets()]
DEVICES = sorted({target.device for target in TARGETS})
ACCELERATORS = [device for device in DEVICES if device != "cpu"]


def two_devices(accelerator):
    """Two devices of that type. The CPU is the second on a machine that has only one."""
    several = torch.get_device_module(accelerator).device_count() > 1
    return torch.device(accelerator, 0), torch.device(f"{accelerator}:1" if several else "cpu")
