"""The launcher of ranks explains a failure, and leaves no rank running."""

import time

import pytest

from tests.support.ranks import run_checks, run_ranks


def check_rank_1_fails_while_rank_0_hangs(rank, folder):
    if rank == 1:
        raise OSError("the disk is full")
    time.sleep(3600)


def test_a_failure_stops_the_other_rank_and_shows_where_each_was(tmp_path):
    with pytest.raises(pytest.fail.Exception) as failure:
        run_ranks(__name__, 2, tmp_path, [check_rank_1_fails_while_rank_0_hangs])
    rank_0, rank_1 = str(failure.value).split("---- rank 1")
    assert "was stopped" in rank_0 and "in check_rank_1_fails_while_rank_0_hangs" in rank_0
    assert "OSError: the disk is full" in rank_1


if __name__ == "__main__":
    run_checks([check_rank_1_fails_while_rank_0_hangs])
