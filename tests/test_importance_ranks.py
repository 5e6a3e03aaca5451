"""The estimators under DDP and FSDP2, with real processes."""

import os
import subprocess
import sys

import importance_worker
import pytest

from lifelong_kernels.distributed.ranks import deal


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_equal_one_process(ranks, tmp_path):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, importance_worker.__file__]
    workers = [
        subprocess.Popen([*command, str(rank), str(ranks), tmp_path], env=environment)
        for rank in range(ranks)
    ]
    assert [worker.wait() for worker in workers] == [0] * ranks
    assert len(list(tmp_path.glob("check_*"))) == ranks * len(importance_worker.CHECKS[ranks])


@pytest.mark.parametrize(
    ("wanted", "room", "shares"),
    [([2, 10], 8, [2, 6]), ([4, 4, 0], 5, [2, 3, 0]), ([3, 3], 1, [0, 1]), ([1, 2], 9, [1, 2])],
)
def test_the_last_samples_are_dealt_evenly(wanted, room, shares):
    assert deal(wanted, room) == shares
