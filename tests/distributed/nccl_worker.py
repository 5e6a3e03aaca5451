"""FSDP2 over NCCL, with and without CPU offloading.

    torchrun --nproc-per-node N -m tests.distributed.nccl_worker

With no GPU it rehearses over gloo. Every rank sees the same data, so all must equal one process.
"""

import os
from pathlib import Path
from tempfile import gettempdir

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from tests.support.distributed import OPTIMIZER_FACTORIES, train_under_a_budget, uneven_mlp

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    path = Path(gettempdir(), f"penalty.{os.environ['MASTER_PORT']}")
    for make in OPTIMIZER_FACTORIES.values():
        expected = train_under_a_budget(uneven_mlp(), make, "cpu", path)
        for policy in (OffloadPolicy(), CPUOffloadPolicy(pin_memory=device == "cuda")):
            model = fully_shard(uneven_mlp(), mesh=mesh, offload_policy=policy)
            found = train_under_a_budget(model, make, device, path)
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-8, check_device=False)
    dist.destroy_process_group()
    print("FSDP2 equals one process")
