import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from targets import TARGETS

from lifelong_kernels import _C
from lifelong_kernels.importance import loop


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    """Each back end and device that this machine can run."""
    default = _C.instruction_set()
    _C.use_instruction_set(request.param.isa or default)
    yield request.param
    _C.use_instruction_set(default)


@pytest.fixture(params=sorted({t.device for t in TARGETS}))
def device(request):
    return request.param


@pytest.fixture
def looped(monkeypatch):
    """The parameters that took the general path."""
    seen, add = set(), loop.add
    monkeypatch.setattr(loop, "add", lambda *args: (seen.update(args[-1]), add(*args)))
    return seen
