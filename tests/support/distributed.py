"""A small model, its data and its optimizers, for the workers that run as several ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lifelong_kernels as lk
from lifelong_kernels.distributed.sharding import full_tensor


def uneven_mlp():
    """Over two ranks, a weight of 7 rows has uneven shards, and one of 1 row has an empty shard."""
    torch.manual_seed(0)
    layers = nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1), nn.Linear(1, 3)
    return nn.Sequential(*layers).double()


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def random_batch(seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(8, 5, generator=generator).double()
    return x, torch.randint(3, (8,), generator=generator)


def train(model, optimizer, seeds, rank=None):
    """Takes one step for each seed, on the half of the batch for `rank` or else on all of it."""
    for seed in seeds:
        x, y = (
            random_batch(seed) if rank is None else (t.chunk(2)[rank] for t in random_batch(seed))
        )
        nn.functional.cross_entropy(model(x.to(next(model.parameters()).dtype)), y).backward()
        optimizer.step(), optimizer.zero_grad()


def gathered(tensors):
    return [full_tensor(tensor).detach() for tensor in tensors]


def make_attached(model, penalty):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    penalty.attach(optimizer)
    return optimizer


OPTIMIZER_FACTORIES = {
    "SGD": lambda m, p: lk.SGD(m.parameters(), 0.05, 0.9, 0.1, penalty=p, max_grad_norm=0.1),
    "AdamW": lambda m, p: lk.AdamW(m.parameters(), 0.05, penalty=p, max_grad_norm=0.1),
    "attached": make_attached,
}


def from_every_rank(value):
    """The list of every rank's `value`."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def train_under_a_budget(model, make, device, path):
    """Trains with estimates and checkpoints, on the same data in every rank. Returns results."""
    penalty = lk.Penalty(model, 2.0)
    optimizer = make(model, penalty)
    penalty.consolidate(0.1)
    budget = lk.Budget(penalty, [random_batch(9)], kl=0.01, every=1)
    for seed in range(6):
        x, y = (tensor.to(device) for tensor in random_batch(seed))
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step(), optimizer.zero_grad(), budget.step()
        if seed % 2:
            estimate = lk.kronecker if seed == 3 else lk.ewc
            penalty.consolidate(estimate(model, [(x, y)]), floor=0.05)
            optimizer.load_state_dict(optimizer.state_dict())
    penalty.save(path), penalty.load(path), dist.barrier()
    return [
        penalty.value(),
        budget.measure(),
        dict(penalty.summary()),
        gathered(model.parameters()),
    ]
