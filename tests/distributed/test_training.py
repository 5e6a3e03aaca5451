"""Training, checkpoints, Budget and Trainer under DDP and FSDP2, with two real processes."""

import pytest

from tests.distributed import low_rank_worker, trainer_worker, training_worker
from tests.support.ranks import run_ranks


@pytest.mark.parametrize(
    "worker",
    [training_worker, trainer_worker, low_rank_worker],
    ids=["training", "trainer", "low_rank"],
)
def test_two_ranks_equal_one_process(worker, tmp_path):
    run_ranks(worker.__name__, 2, tmp_path, worker.CHECKS)
