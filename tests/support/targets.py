"""The back ends and devices that the suite is parametrised over."""

from importlib.util import find_spec
from typing import NamedTuple

import torch

from lifelong_kernels import _C


class Target(NamedTuple):
    backend: str
    device: str
    isa: str | None = None

    def __str__(self):
        return "-".join(filter(None, self))

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"


TARGETS = [Target("native", "cpu", isa) for isa in _C.instruction_sets()]
if torch.cuda.is_available() and _C.cuda_architectures:
    TARGETS.append(Target("native", "cuda"))
if find_spec("triton"):
    TARGETS.append(Target("triton", "cuda" if torch.cuda.is_available() else "cpu"))
