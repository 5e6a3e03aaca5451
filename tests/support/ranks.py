"""Runs a worker module as several ranks over gloo, by default on the CPU.

A test calls `run_ranks`. The worker module lists its checks in `CHECKS`, and calls `run_checks`
when it is run as a script. Each check takes its rank, and a folder that all ranks share.
"""

import faulthandler
import os
import signal
import subprocess
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

COLLECTIVE_TIMEOUT = timedelta(seconds=300)
TOTAL_SECONDS = 1800
GRACE_SECONDS = 2  # for the other ranks to report their own errors after one has failed
_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def run_ranks(module_name, world_size, folder, checks, hide_gpus=True):
    """Fails the test, with every rank's output, unless every rank passes all of `checks`."""
    logs = [folder / f"rank_{rank}.log" for rank in range(world_size)]
    command = [sys.executable, "-u", "-m", module_name, folder, *(c.__name__ for c in checks)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                environment = _environment(rank, world_size) | (_NO_GPU if hide_gpus else {})
                options = {"env": environment, "stderr": subprocess.STDOUT}
                processes.append(subprocess.Popen(command, stdout=output, **options))
        _wait_for_success_or_first_failure(processes)
    finally:
        outcomes = [_stop(process) for process in processes]
    outputs = [log.read_text(errors="replace") for log in logs]
    complete = all(f"passed {check.__name__}\n" in text for check in checks for text in outputs)
    if not complete or any(process.returncode for process in processes):
        sections = enumerate(zip(outcomes, outputs, strict=True))
        report = (f"---- rank {rank} {outcome} ----\n{text}" for rank, (outcome, text) in sections)
        pytest.fail("\n".join(report), pytrace=False)


def _environment(rank, world_size):
    """What torchrun would set, which is also how Trainer learns of the other ranks."""
    return os.environ | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }


def _wait_for_success_or_first_failure(processes):
    deadline = time.monotonic() + TOTAL_SECONDS
    while None in (codes := [p.poll() for p in processes]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.1)


def _stop(process):
    """Ends the process if it still runs, and describes how it ended."""
    if (code := process.poll()) is not None:
        return f"exited with {code}" if code >= 0 else f"died of {signal.Signals(-code).name}"
    process.terminate()  # `run_checks` makes the rank print where it was
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    return "was still running, and was stopped"


def run_checks(checks):
    """The main function of a rank. It runs those of `checks` that the command line names."""
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    folder, names = Path(sys.argv[1]), sys.argv[2:]
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(str(folder / "store"), world_size)
    dist.init_process_group(
        "gloo", timeout=COLLECTIVE_TIMEOUT, world_size=world_size, rank=rank, store=store
    )
    by_name = {check.__name__: check for check in checks}
    for name in names:
        try:
            by_name[name](rank, folder)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        print(f"passed {name}")
    # Wait through the store, so that no rank closes its sockets while another is in a collective.
    store.set(f"finished {rank}", "")
    store.wait([f"finished {each}" for each in range(world_size)], COLLECTIVE_TIMEOUT)
    # Skip the interpreter's shutdown. After FSDP2, gloo's threads outlive destroy_process_group.
    # A thread that frees its last collective's tensors needs the GIL, and asking for the GIL during
    # shutdown aborts the process with "terminate called without an active exception".
    os._exit(0)
