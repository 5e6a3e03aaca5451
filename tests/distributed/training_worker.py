"""Checks of training and checkpoints under DDP and FSDP2, which each of two ranks runs.

Each rank also trains a plain model on all the data, which the distributed one must equal.
"""

import copy
from contextlib import nullcontext, suppress
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import lifelong_kernels as lk
from lifelong_kernels.distributed.sharding import ShardGroup, full_tensor, is_sharded
from tests.support.distributed import (
    OPTIMIZER_FACTORIES,
    from_every_rank,
    gathered,
    make_attached,
    random_batch,
    shard,
    train,
    uneven_mlp,
)
from tests.support.lora import llama, texts_of, with_lora
from tests.support.oracle import assert_same
from tests.support.ranks import run_checks


def trained_on_two_tasks(wrap, make, rank=None):
    model = uneven_mlp()
    penalty = lk.Penalty(model, 2.0)
    penalty.consolidate(0.1)  # before the parameters are replaced
    wrapped = wrap(model)
    optimizer = make(wrapped, penalty)
    for task in range(2):
        train(wrapped, optimizer, range(3 * task, 3 * task + 3), rank)
        x, y = random_batch(9)
        rows = slice(None) if rank is None else (slice(0, 3), slice(3, 8))[rank]
        penalty.consolidate(lk.ewc(wrapped, zip(x[rows].split(2), y[rows].split(2), strict=True)))
    train(wrapped, optimizer, [7], rank)
    return model, penalty, optimizer


def check_training(rank, folder):
    for make in OPTIMIZER_FACTORIES.values():
        plain, plain_penalty, plain_optimizer = trained_on_two_tasks(lambda model: model, make)
        for wrap in (DistributedDataParallel, shard):
            model, penalty, optimizer = trained_on_two_tasks(wrap, make, rank)
            with torch.no_grad():
                model(random_batch(0)[0])  # a forward pass leaves FSDP2's root gathered
            assert_close(penalty.value(), plain_penalty.value())
            assert_close(gathered(model.parameters()), gathered(plain.parameters()))
            assert_close(dict(penalty.summary()), dict(plain_penalty.summary()))
            assert_close(*(getattr(each, "grad_norm", 0) for each in (optimizer, plain_optimizer)))
            for entry in optimizer.state_dict()["state"].values():
                assert all(is_sharded(t) == (wrap is shard) for t in entry.values() if t.dim())


def check_compact_replicas(rank, folder):
    model = DistributedDataParallel(uneven_mlp().bfloat16())
    torch.manual_seed(rank), torch.set_num_threads(1 + rank)
    train(model, lk.AdamW(model.parameters(), compact=True), range(10), rank)
    assert_same(*from_every_rank(gathered(model.parameters())))


def resume_from_dcp(model, make, folder, **options):
    penalty = lk.Penalty(model, 0.0)
    optimizer = make(model, penalty)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder, **options)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return model, penalty, optimizer


def check_distributed_checkpoint(rank, folder):
    def snapshot(model, penalty, optimizer):
        entries = optimizer.state_dict()["state"].items()
        state = {key: dict(zip(e, gathered(e.values()), strict=True)) for key, e in entries}
        return copy.deepcopy([gathered(model.parameters()), state, penalty.strength])

    for name, make in OPTIMIZER_FACTORIES.items():
        run = model, penalty, optimizer = trained_on_two_tasks(shard, make, rank)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=folder / name)
        on_two = resume_from_dcp(shard(uneven_mlp()), make, folder / name)
        on_one = resume_from_dcp(uneven_mlp(), make, folder / name, no_dist=True)
        for broadcast in (False, True):
            options = StateDictOptions(
                full_state_dict=True, cpu_offload=broadcast, broadcast_from_rank0=broadcast
            )
            full = get_state_dict(model, optimizer, options=options)
            loaded_model = shard(uneven_mlp())
            empty = lk.Penalty(loaded_model, 0.0)
            receiver = make(loaded_model, empty)
            set_model_state_dict(loaded_model, full[0], options=options)
            set_optimizer_state_dict(loaded_model, receiver, full[1], options=options)
            assert_same(snapshot(loaded_model, empty, receiver), snapshot(*run))
        assert_same(snapshot(*on_one), snapshot(*run))
        blank = shard(uneven_mlp())
        nothing = make(blank, lk.Penalty(blank, 0.0))
        dcp.save({"optimizer": get_state_dict(blank, nothing)[1]}, checkpoint_id=folder / "empty")
        options = StateDictOptions(full_state_dict=True)
        full = get_state_dict(blank, nothing, options=options)[1]
        resumed_model, intact, receiver = resume_from_dcp(shard(uneven_mlp()), make, folder / name)
        with pytest.raises(ValueError, match="would erase"):
            set_optimizer_state_dict(resumed_model, receiver, full, options=options)
        state = {"optimizer": get_state_dict(resumed_model, receiver)[1]}
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load(state, checkpoint_id=folder / "empty", planner=planner)
        with pytest.raises(ValueError, match="would erase"):
            set_optimizer_state_dict(resumed_model, receiver, state["optimizer"])
        assert intact.value() == penalty.value() > 0
        assert_close(on_one[1].value(), penalty.value())
        train(model, optimizer, [8], rank), train(on_two[0], on_two[2], [8], rank)
        assert_same(snapshot(*on_two), snapshot(*run))


def check_zero_redundancy(rank, folder):
    def make(model, penalty):
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, lr=0.05, momentum=0.9
        )
        penalty.attach(optimizer)
        return optimizer

    model, _, optimizer = trained_on_two_tasks(DistributedDataParallel, make, rank)
    for receiver in range(2):
        optimizer.consolidate_state_dict(receiver)
        if receiver == rank:
            saved = copy.deepcopy(optimizer.state_dict())
    resumed_model = copy.deepcopy(model)
    resumed_optimizer = make(resumed_model, lk.Penalty(resumed_model, 0.0))
    resumed_optimizer.load_state_dict(saved)
    train(resumed_model, resumed_optimizer, [8])
    plain, _, plain_optimizer = trained_on_two_tasks(lambda model: model, make_attached)
    train(plain, plain_optimizer, [8])
    assert_close(gathered(resumed_model.parameters()), gathered(plain.parameters()))


def check_all_reduce_gets_contiguous_tensors_on_the_groups_device(rank, folder):
    """NCCL needs that under FSDP2's CPUOffloadPolicy. The meta device stands in for the GPU."""
    sent = []

    def all_reduce(tensor, *_):
        sent.append((tensor.device.type, tensor.is_contiguous()))
        raise InterruptedError

    for comm_device in ("meta", "cpu"):
        with mock.patch.object(dist, "all_reduce", all_reduce), suppress(InterruptedError):
            ShardGroup(torch.device("cpu"), (dist.group.WORLD,), comm_device).reduce(
                torch.ones(4)[::2]
            )
    assert sent == [("meta", True), ("cpu", True)]


def check_lora(rank, folder):
    """With a LoRA rank of 3 and 7 outputs, the shards of both factors are uneven."""

    def run(wrap, make, rank=None):
        model = with_lora(uneven_mlp(), r=3, target_modules=["0", "2"])
        wrapped = wrap(model)
        penalty = lk.Penalty(wrapped, 0.5)
        optimizer = make(wrapped, penalty)
        for task in range(2):
            x, y = random_batch(9 + task)
            rows = slice(None) if rank is None else (slice(0, 1), slice(1, 8))[rank]
            batches = zip(x[rows].split(2), y[rows].split(2), strict=True)
            penalty.consolidate(lk.kronecker(wrapped, batches, rank=2))
            train(wrapped, optimizer, range(3 * task, 3 * task + 3), rank)
        return model, penalty, optimizer

    def shard_all(model):
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    for make in OPTIMIZER_FACTORIES["SGD"], OPTIMIZER_FACTORIES["AdamW"], make_attached:
        plain, expected, _ = run(lambda model: model, make)
        for wrap in (DistributedDataParallel, shard_all):
            model, penalty, optimizer = run(wrap, make, rank)
            assert_close(
                [penalty.value(), dict(penalty.summary())],
                [expected.value(), dict(expected.summary())],
            )
            assert_close(gathered(model.parameters()), gathered(plain.parameters()))
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    receiver = make_attached(model, lk.Penalty(model, 0.0))
    set_optimizer_state_dict(
        model, receiver, get_state_dict(model, optimizer, options=options)[1], options=options
    )
    assert receiver.penalty.value() == penalty.value() > 0


def check_generated_batches(rank, folder):
    def generated(model, **options):
        torch.manual_seed(0)
        return texts_of(lk.generated_batches(model, samples=5, tokens=4, batch_size=2, **options))

    torch.manual_seed(0)
    model = llama().double()
    expected = generated(model, generator=torch.Generator().manual_seed(1))
    texts = from_every_rank(generated(model))
    assert texts[0] != texts[1]
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    texts = from_every_rank(generated(model, generator=torch.Generator().manual_seed(1)))
    assert sorted(texts[0] + texts[1]) == expected


def check_eight_bits(rank, folder):
    """The shards are uneven or empty, and some rows end in a partial quantization group."""

    def wide():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(a, b) for a, b in pairwise((5, 32, 21, 1, 3)))).bfloat16()

    def make(model, penalty=None):
        penalty = penalty or lk.Penalty(model, 2.0)
        penalty.compact = "8bit"
        return lk.AdamW(model.parameters(), 0.05, penalty=penalty, compact="8bit")

    def snapshot(model, optimizer):
        state = tree_map(full_tensor, optimizer.state_dict()["state"])
        return copy.deepcopy([gathered(model.parameters()), state])

    def run(model, in_backward):
        optimizer = make(model)
        with optimizer.step_in_backward() if in_backward else nullcontext():
            for task in range(2):
                optimizer.penalty.consolidate(
                    lk.ewc(model, [(random_batch(9)[0].bfloat16(), random_batch(9)[1])])
                )
                train(model, optimizer, range(2 * task, 2 * task + 2), rank)
        return model, optimizer

    model, optimizer = run(shard(wide()), in_backward=False)
    expected = snapshot(model, optimizer)
    assert expected[1][4]["importance"]["scales"].shape == (1, 2)
    assert_same(snapshot(*run(shard(wide()), in_backward=True)), expected)

    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / "8bit")
    on_two = resume_from_dcp(shard(wide()), make, folder / "8bit")
    on_one = resume_from_dcp(wide(), make, folder / "8bit", no_dist=True)
    assert_same(snapshot(on_one[0], on_one[2]), expected)
    assert_close(on_one[1].value(), optimizer.penalty.value())
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    full, loaded_model = get_state_dict(model, optimizer, options=options), shard(wide())
    set_model_state_dict(loaded_model, full[0], options=options)
    set_optimizer_state_dict(loaded_model, receiver := make(loaded_model), full[1], options=options)
    assert_same(snapshot(loaded_model, receiver), expected)
    widened = lk.AdamW(model.parameters(), penalty=lk.Penalty(model, 0.0))
    widened.load_state_dict(optimizer.state_dict())
    receiver.load_state_dict(widened.state_dict())
    for each in (widened, receiver):
        assert_close(each.penalty.value(), optimizer.penalty.value(), rtol=1e-4, atol=0)
    train(model, optimizer, [8], rank), train(on_two[0], on_two[2], [8], rank)
    assert_same(snapshot(on_two[0], on_two[2]), snapshot(model, optimizer))

    replicated = DistributedDataParallel(wide())
    _, optimizer = run(replicated, in_backward=False)
    assert_same(*from_every_rank(gathered(replicated.parameters())))
    with pytest.raises(RuntimeError, match="DDP"):
        optimizer.step_in_backward()


CHECKS = [
    check_eight_bits,
    check_lora,
    check_generated_batches,
    check_zero_redundancy,
    check_all_reduce_gets_contiguous_tensors_on_the_groups_device,
    check_training,
    check_compact_replicas,
    check_distributed_checkpoint,
]


if __name__ == "__main__":
    run_checks(CHECKS)
