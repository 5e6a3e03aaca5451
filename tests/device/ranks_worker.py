"""Checks that each of two ranks runs on a device of its own, or both on the only one."""

import pytest
import torch
from torch.nn import init

import lifelong_kernels as lk
from tests.support.distributed import random_batch, uneven_mlp
from tests.support.ranks import run_checks
from tests.support.targets import ACCELERATORS


def check_a_budgets_batches_stay_on_this_ranks_device(rank, folder):
    (kind,) = ACCELERATORS
    device = torch.device(kind, rank % torch.get_device_module(kind).device_count())
    model = uneven_mlp().to(device)

    def forward(model, batch):
        assert batch["x"].device == device and batch["lengths"].is_cpu
        return model(batch["x"])

    def budget(seeds, **options):
        batches = [{"x": random_batch(n)[0].to(device), "lengths": torch.ones(8)} for n in seeds]
        return lk.Budget(lk.Penalty(model, 1.0), batches, kl=None, forward=forward, **options)

    # Rank 0 measures batches 0 and 2, and rank 1 batches 1 and 3, so each gets one of the other's.
    shared = budget([2 * rank, 2 * rank + 1])
    alone = budget(range(4), group=torch.distributed.new_subgroups(1)[0])
    init.constant_(model[-1].weight[0], 1.0)
    assert shared.measure() == pytest.approx(alone.measure()) and shared.measure() > 0


CHECKS = [check_a_budgets_batches_stay_on_this_ranks_device]

if __name__ == "__main__":
    run_checks(CHECKS)
