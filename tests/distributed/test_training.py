"""DDP, FSDP2 and distributed checkpoints, with two real processes."""

import pytest
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import lifelong_kernels as lk
from tests.distributed import trainer_worker, training_worker
from tests.support.ranks import run_ranks
from tests.support.training import protected_mlp


@pytest.mark.parametrize("worker", [training_worker, trainer_worker], ids=["training", "trainer"])
def test_two_ranks_equal_one_process(worker, tmp_path):
    run_ranks(worker.__name__, 2, tmp_path, worker.CHECKS)


def test_a_flattened_state_dict_cannot_lose_the_penalty_in_silence():
    model, penalty, *_ = protected_mlp()
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    saved = get_optimizer_state_dict(
        model, lk.AdamW(model.parameters(), penalty=penalty), options=options
    )
    fresh = lk.AdamW(model.parameters(), penalty=lk.Penalty(model, 0.0))
    with pytest.raises((ValueError, KeyError), match="penalty"):
        set_optimizer_state_dict(model, fresh, saved, options=options)
