"""DDP, FSDP2 and distributed checkpoints, with two real processes."""

import os
import subprocess
import sys

import distributed_worker
import pytest
import trainer_worker
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from training import protected

import lifelong_kernels as lk


@pytest.mark.parametrize("worker", [distributed_worker, trainer_worker], ids=lambda w: w.__name__)
def test_two_ranks_equal_one_process(worker, tmp_path):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, worker.__file__]
    ranks = [subprocess.Popen([*command, str(n), tmp_path], env=environment) for n in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert len(list(tmp_path.glob("check_*"))) == 2 * len(worker.CHECKS)


def test_a_flattened_state_dict_cannot_lose_the_penalty_in_silence():
    model, penalty, *_ = protected()
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    saved = get_optimizer_state_dict(
        model, lk.AdamW(model.parameters(), penalty=penalty), options=options
    )
    fresh = lk.AdamW(model.parameters(), penalty=lk.Penalty(model, 0.0))
    with pytest.raises((ValueError, KeyError), match="penalty"):
        set_optimizer_state_dict(model, fresh, saved, options=options)
