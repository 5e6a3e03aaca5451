"""FSDP2 over NCCL, with and without CPU offloading.

    torchrun --nproc-per-node N -m tests.distributed.nccl_worker

With no GPU it rehearses over gloo. Every rank sees the same data, so all must equal one process.
"""

import os
from pathlib import Path
from tempfile import gettempdir

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import lifelong_kernels as lk
from tests.support.distributed import OPTIMIZER_FACTORIES, gathered, random_batch, uneven_mlp


def run(model, make, device):
    penalty = lk.Penalty(model, 2.0)
    optimizer = make(model, penalty)
    penalty.consolidate(0.1)
    budget = lk.Budget(penalty, [random_batch(9)], kl=0.01, every=1)
    for seed in range(6):
        x, y = (tensor.to(device) for tensor in random_batch(seed))
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step(), optimizer.zero_grad(), budget.step()
        if seed % 2:
            penalty.consolidate(lk.ewc(model, [(x, y)]), floor=0.05)
            optimizer.load_state_dict(optimizer.state_dict())
    path = Path(gettempdir(), f"penalty.{os.environ['MASTER_PORT']}")
    penalty.save(path), penalty.load(path), dist.barrier()
    return [
        penalty.value(),
        budget.measure(),
        dict(penalty.summary()),
        gathered(model.parameters()),
    ]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for make in OPTIMIZER_FACTORIES.values():
        expected = run(uneven_mlp(), make, "cpu")
        for policy in (OffloadPolicy(), CPUOffloadPolicy(pin_memory=device == "cuda")):
            model = fully_shard(uneven_mlp(), mesh=mesh, offload_policy=policy)
            found = run(model, make, device)
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-8, check_device=False)
    dist.destroy_process_group()
    print("FSDP2 equals one process")
