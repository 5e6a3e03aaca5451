"""The estimators under DDP and FSDP2, with real processes."""

import pytest

from lifelong_kernels.distributed.ranks import share_evenly
from tests.distributed import importance_worker
from tests.support.ranks import run_ranks


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_equal_one_process(ranks, tmp_path):
    checks = importance_worker.CHECKS if ranks == 2 else importance_worker.CHECKS_FOR_FOUR_RANKS
    run_ranks(importance_worker.__name__, ranks, tmp_path, checks)


@pytest.mark.parametrize(
    ("wanted", "room", "shares"),
    [([2, 10], 8, [2, 6]), ([4, 4, 0], 5, [2, 3, 0]), ([3, 3], 1, [0, 1]), ([1, 2], 9, [1, 2])],
)
def test_the_last_samples_are_dealt_evenly(wanted, room, shares):
    assert share_evenly(wanted, room) == shares
