"""Lists the moments at which the host waits for an accelerator or copies to it."""

import warnings
from contextlib import contextmanager
from pathlib import Path

import torch

import lifelong_kernels as lk
from tests.support import stand_in
from tests.support.targets import ON_STAND_IN


@contextmanager
def _recording_on_cuda():
    """torch's debug mode warns of each wait, a blocking copy included. It sees no other upload."""
    events = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield events
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = (each for each in caught if "called a synchronizing" in str(each.message))
    events += [stand_in.Event("wait", "", f"{each.filename}:{each.lineno}") for each in waits]


def transfers(action):
    """The events of `action()`."""
    with stand_in.recording() if ON_STAND_IN else _recording_on_cuda() as events:
        action()
    return events


def waits(action):
    return [event for event in transfers(action) if event.kind == "wait"]


def own_waits(action):
    """The waits of this library, without those of the model that it runs.

    An op that a dispatch mode has passed on seems to come from `_compat/autograd.py`.
    """
    package = Path(lk.__file__).parent
    ours = (event for event in waits(action) if event.where.startswith(f"{package}/"))
    return [event for event in ours if not event.where.startswith(f"{package}/_compat/autograd")]
