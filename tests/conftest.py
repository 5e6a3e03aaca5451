"""Fixtures for every test."""

import os
import random

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined

from lifelong_kernels import _C
from lifelong_kernels.importance import general_path
from tests.support import global_state
from tests.support.targets import TARGETS


@pytest.fixture(autouse=True)
def _isolate():
    """Seeds the random generators, restores process-wide state, and fails a test that leaks it."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    with (
        global_state.restoring(global_state.THIRD_PARTY_SETTINGS),
        global_state.restoring(global_state.SETTINGS) as leaks,
    ):
        yield
    assert not leaks, f"the test left global state changed, as (before, after): {leaks}"


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    """Each back end and device that this machine can run."""
    with global_state.instruction_set(request.param.isa or _C.instruction_set()):
        yield request.param


@pytest.fixture(params=sorted({t.device for t in TARGETS}))
def device(request):
    return request.param


@pytest.fixture
def general_path_params(monkeypatch):
    """The parameters that took the general path."""
    seen, add = set(), general_path.add
    monkeypatch.setattr(general_path, "add", lambda *args: (seen.update(args[-1]), add(*args)))
    return seen
