"""Several ranks, and FSDP2's offloading, with the model on an accelerator."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import lifelong_kernels as lk
from lifelong_kernels.distributed.sharding import local
from tests.device import ranks_worker
from tests.support.distributed import OPTIMIZER_FACTORIES, train_under_a_budget, uneven_mlp
from tests.support.ranks import run_ranks
from tests.support.training import train


def test_two_ranks(accelerator, tmp_path):
    run_ranks(ranks_worker.__name__, 2, tmp_path, ranks_worker.CHECKS, hide_gpus=False)


@pytest.fixture
def mesh_of_one(accelerator):
    """One rank needs no collective, so the back end is torch's fake one."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group(f"{accelerator}:fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh(accelerator, (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("policy", [OffloadPolicy(), CPUOffloadPolicy(pin_memory=False)])
def test_training_under_fsdp_equals_the_cpu(mesh_of_one, policy, tmp_path):
    for make in OPTIMIZER_FACTORIES.values():
        sharded = fully_shard(uneven_mlp(), mesh=mesh_of_one, offload_policy=policy)
        found = train_under_a_budget(sharded, make, mesh_of_one.device_type, tmp_path / "penalty")
        expected = train_under_a_budget(uneven_mlp(), make, "cpu", tmp_path / "penalty")
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-8, check_device=False)


def test_a_step_in_backward_waits_for_an_offloaded_gradient(mesh_of_one, monkeypatch):
    """Older FSDP2 calls the hook while the gradient's copy to the host is still under way."""
    to = torch.Tensor.to

    def as_in_older_fsdp(tensor, *args, **kwargs):
        if args == (torch.device("cpu"),) and "non_blocking" in kwargs:
            kwargs["non_blocking"] = True
        return to(tensor, *args, **kwargs)

    plain, policy = uneven_mlp(), CPUOffloadPolicy(pin_memory=False)
    sharded = fully_shard(uneven_mlp(), mesh=mesh_of_one, offload_policy=policy)
    monkeypatch.setattr(torch.Tensor, "to", as_in_older_fsdp)
    for model in plain, sharded:
        optimizer = lk.SGD(model.parameters(), 0.1)
        with optimizer.step_in_backward():
            train(model, optimizer, 2)
    torch.testing.assert_close([*map(local, sharded.parameters())], [*plain.parameters()])
