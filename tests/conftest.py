"""Fixtures for every test."""

import os
import random
from itertools import filterfalse

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined

from lifelong_kernels import _C
from lifelong_kernels.importance import general_path
from tests.support import global_state, stand_in
from tests.support.targets import ACCELERATORS, DEVICES, ON_STAND_IN, TARGETS


def pytest_collection_modifyitems(config, items):
    """With --stand-in, leaves out the tests that would only repeat their run on the CPU."""
    if ON_STAND_IN:
        config.hook.pytest_deselected(items=[*filterfalse(_runs_on_stand_in, items)])
        items[:] = filter(_runs_on_stand_in, items)


def _runs_on_stand_in(item):
    takes_it = stand_in.NAME in item.name or item.get_closest_marker("finds_its_device")
    return takes_it and not item.get_closest_marker("not_on_stand_in")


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


@pytest.fixture(autouse=ON_STAND_IN)
def stand_in_events():
    """Fails a test in which a kernel met a bad index. On CUDA that would end the process."""
    with stand_in.recording() as events:
        yield events
    assert not [event for event in events if event.kind == "assertion"]


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    """Each back end and device that this machine can run."""
    with global_state.instruction_set(request.param.isa or _C.instruction_set()):
        yield request.param


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=ACCELERATORS)
def accelerator(request):
    """Each type of device other than the CPU: CUDA, or the stand-in."""
    return request.param


@pytest.fixture
def general_path_params(monkeypatch):
    """The parameters that took the general path."""
    seen, add = set(), general_path.add
    monkeypatch.setattr(general_path, "add", lambda *args: (seen.update(args[-1]), add(*args)))
    return seen
