"""Checks of low-rank terms under DDP and FSDP2. Each rank also runs one process's equivalent."""

import copy

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import lifelong_kernels as lk
from tests.support.distributed import OPTIMIZER_FACTORIES, gathered
from tests.support.lora import gpt2, llama, text_batch
from tests.support.low_rank import random_curvature, set_gradients, weights_of_each_layout
from tests.support.oracle import assert_same
from tests.support.ranks import run_checks

STIFF = {"stiff": lambda m, p: lk.SGD(m.parameters(), 2.0, 0.5, nesterov=True, penalty=p)}


def shard_blocks(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in (m for m in model.modules() if type(m).__name__.endswith(("Block", "Layer"))):
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check_language_models(rank, folder):
    def run(make, wrap, rank, in_backward=False):
        torch.manual_seed(0)
        wrapped = wrap(model := make().double().eval())
        penalty, batches = lk.Penalty(model, 0.5), [text_batch(3, seed=n) for n in range(3)]
        optimizer = lk.SGD(model.parameters(), 0.02, 0.9, penalty=penalty)
        if in_backward:
            optimizer.step_in_backward()
        for task in range(2):
            mine = batches if rank is None else batches[rank::2]
            curvature = lk.kronecker(wrapped, mine, forward=lk.causal_lm, rank=3, damping=0.3)
            penalty.consolidate(curvature, floor=0.05, low_rank_floor=0)
            assert task or penalty.value() == 0
            for seed in range(2):
                ids = text_batch(4, seed=seed)["input_ids"]
                ids = ids if rank is None else ids.chunk(2)[rank]
                wrapped(ids).logits.square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
        return [gathered(model.parameters()), penalty.value(), dict(penalty.summary())]

    for make in llama, gpt2:
        expected = run(make, lambda model: model, None)
        for arguments in (
            (DistributedDataParallel, rank),
            (shard_blocks, rank),
            (shard_blocks, rank, True),
        ):
            assert_close(run(make, *arguments), expected, rtol=1e-5, atol=1e-7)


def sharded(model, dim=0):
    """Uneven shards along one dimension of each weight. A weight of one row leaves a rank empty."""
    mesh = init_device_mesh("cpu", (2,))
    for name, param in [*model.named_parameters()]:
        shards = distribute_tensor(param.data, mesh, [Shard(dim % param.dim())])
        setattr(model, name, torch.nn.Parameter(shards))
    return model


def step(model, optimizer, seed):
    set_gradients(seed, whole := weights_of_each_layout())
    for param, source in zip(model.parameters(), whole.parameters(), strict=True):
        spread = getattr(param, "placements", None)
        param.grad = (
            distribute_tensor(source.grad, param.device_mesh, spread) if spread else source.grad
        )
    optimizer.step(), optimizer.zero_grad()


def trained(wrap, make):
    penalty = lk.Penalty(model := weights_of_each_layout(), 2.0)
    penalty.consolidate(random_curvature())
    optimizer = make(wrap(model), penalty)
    assert penalty.value() == 0 and penalty.is_at_anchor()
    step(model, optimizer, 0)
    penalty.consolidate(random_curvature(1))
    step(model, optimizer, 1), step(model, optimizer, 2)
    return model, penalty, optimizer


def check_every_layout_and_sharding(rank, folder):
    for make in (OPTIMIZER_FACTORIES | STIFF).values():
        plain, plain_penalty, _ = trained(lambda model: model, make)
        for dim in 0, 1, -1:
            model, penalty, _ = trained(lambda model, dim=dim: sharded(model, dim), make)
            found = [gathered(model.parameters()), penalty.value(), dict(penalty.summary())]
            expected = [
                gathered(plain.parameters()),
                plain_penalty.value(),
                dict(plain_penalty.summary()),
            ]
            assert_close(found, expected, rtol=1e-3, atol=1e-4)


def check_checkpoints(rank, folder):
    make = OPTIMIZER_FACTORIES["AdamW"]
    model, penalty, optimizer = trained(sharded, make)
    keys = "model_state_dict", "optim_state_dict"
    dcp.save(
        dict(zip(keys, get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / "dcp"
    )
    penalty.save(folder / "penalty")
    value, weights = penalty.value(), copy.deepcopy(gathered(model.parameters()))
    step(model, optimizer, 3)
    for wrap in sharded, lambda model: model:
        again = wrap(weights_of_each_layout())
        resumed = make(again, lk.Penalty(again, 0.0))
        state = dict(zip(keys, get_state_dict(again, resumed), strict=True))
        dcp.load(state, checkpoint_id=folder / "dcp", no_dist=wrap is not sharded)
        set_state_dict(again, resumed, **state)
        from_file = lk.Penalty(again, 0.0)
        from_file.load(folder / "penalty")
        assert_same(gathered(again.parameters()), weights)
        assert_close([resumed.penalty.value(), from_file.value()], [value] * 2, rtol=1e-4, atol=0)
        step(again, resumed, 3)
        check = assert_same if wrap is sharded else assert_close
        check(gathered(again.parameters()), gathered(model.parameters()))


def check_a_broadcast_reaches_unsharded_replicas(rank, folder):
    make = OPTIMIZER_FACTORIES["AdamW"]
    model, penalty, optimizer = trained(lambda model: model, make)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state = get_optimizer_state_dict(model, optimizer)
    resumed = make(model, lk.Penalty(model, 0.0))
    set_optimizer_state_dict(model, resumed, {} if rank else state, options=options)
    assert resumed.penalty.value() == penalty.value()


CHECKS = [
    check_a_broadcast_reaches_unsharded_replicas,
    check_every_layout_and_sharding,
    check_checkpoints,
    check_language_models,
]

if __name__ == "__main__":
    run_checks(CHECKS)
