"""Checks of the estimators under DDP and FSDP2, which every rank runs."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lifelong_kernels as lk
from lifelong_kernels.distributed.sharding import full_tensor, is_sharded
from lifelong_kernels.execution import fsdp
from tests.support.importance_oracle import assert_importance_close
from tests.support.ranks import run_checks

METHODS = (lk.ewc, lk.mas, lk.scp, partial(lk.scp, slices=2), partial(lk.ewc, labels="expected"))


class Block(nn.Module):
    """A weight of 7 rows has uneven shards, and one of 1 row has empty shards."""

    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(5, 7), nn.Linear(5, 1), nn.Linear(7, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) * self.gate(x)


class Model(nn.Module):
    def __init__(self, call=lambda m, block, h: block(h)):
        torch.manual_seed(0)
        super().__init__()
        self.stem, self.head, self.idle = nn.Linear(5, 5), nn.Linear(5, 3), nn.Linear(2, 2)
        self.blocks, self.call = nn.ModuleList(Block() for _ in range(3)), call
        self.gain = nn.Parameter(torch.ones(5))
        self.blocks[1].up.requires_grad_(False)
        self.double()

    def forward(self, x):
        h = self.stem(x)
        for block in (*self.blocks, self.blocks[0]):
            h = self.call(self, block, h)
        return self.head(h)


def routed(m, block, h):
    """Routes rows by their values, so ranks call different layers and some batches call none."""
    (rows,) = torch.where(h[:, 0] > 0.3)
    return h.index_add(0, rows, block(h[rows])) if len(rows) else h


CALLS = {
    "fast": lambda m, block, h: block(h),
    "partly general": lambda m, block, h: block(h) * m.gain.exp() / 3,
    "routed": routed,
    "checkpointed": lambda m, block, h: checkpoint(block, h, use_reentrant=False),
    "reentrant": lambda m, block, h: checkpoint(block, h, use_reentrant=True),
}


def shard(model, layers=None, shape=None, **options):
    shape = shape or (dist.get_world_size(),)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    for layer in (*(model.blocks if layers is None else layers), model):
        fully_shard(layer, mesh=mesh, **options)
    return model


def random_batches(sizes=(3, 1, 4, 2)):
    generator = torch.Generator().manual_seed(1)
    draw = partial(torch.randint, 3, generator=generator)
    return [(torch.randn(n, 5, generator=generator).double(), draw((n,))) for n in sizes]


def rank_share(batches):
    """This rank's batches. The shares are unequal, and a fourth rank gets none."""
    ranks = min(dist.get_world_size(), 3)
    return batches[dist.get_rank() :: ranks] if dist.get_rank() < ranks else []


def gathered(importance):
    return {name.removeprefix("module."): full_tensor(total) for name, total in importance.items()}


def assert_equals_one_process(
    method, plain_model, model, batches, local_batches, tolerance=1e-9, **options
):
    torch.manual_seed(0)
    expected = method(plain_model, batches, **options)
    torch.manual_seed(dist.get_rank())
    actual = method(model, local_batches, **options)
    assert_importance_close(gathered(actual), expected, tolerance)
    assert all(
        is_sharded(actual[n]) == is_sharded(p) for n, p in model.named_parameters() if n in actual
    )


def check_equal_to_one_process(rank, folder):
    for wrap in (DistributedDataParallel, shard):
        model = wrap(Model())
        for method in METHODS:
            assert_equals_one_process(
                method, Model(), model, random_batches(), rank_share(random_batches())
            )
        assert_equals_one_process(
            lk.ewc,
            Model(),
            model,
            random_batches(),
            random_batches() if dist.get_rank() == 1 else [],
        )


def check_every_path_under_fsdp(rank, folder):
    for call in CALLS.values():
        model = shard(Model(call))
        for method in (lk.ewc, partial(lk.scp, slices=1)):
            assert_equals_one_process(
                method, Model(call), model, random_batches()[:3], rank_share(random_batches()[:3])
            )


def check_fsdp_options(rank, folder):
    model = Model()
    options = [
        {"shape": (2, dist.get_world_size() // 2)},
        {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
        {"layers": [[*model.blocks[1:]]], "ignored_params": {model.head.weight}},
    ]
    for each, sharding in zip((Model(), Model(), model), options, strict=True):
        assert_equals_one_process(
            lk.mas, Model(), shard(each, **sharding), random_batches(), rank_share(random_batches())
        )
    model = shard(Model().float(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model.head.register_forward_pre_hook(lambda m, args: assert_close(m.weight.dtype.itemsize, 2))
    assert_equals_one_process(
        lk.ewc, Model(), model, random_batches(), rank_share(random_batches()), 0.1
    )


def check_a_compiled_wrapper_as_fsdps_root(rank, folder):
    """Trainer compiles before it shards, and `protect` holds only the model inside the wrapper."""
    expected, batches = lk.ewc(Model(), random_batches()), rank_share(random_batches())
    for dtype, tolerance in (None, 1e-9), (torch.float32, 1e-4):
        model, policy = Model(), MixedPrecisionPolicy(dtype)
        wrapper = shard(torch.compile(model, backend="eager"), mp_policy=policy)
        for given in model, wrapper:
            with torch.no_grad():  # FSDP2's hooks must be intact, and they leave the root gathered
                wrapper(random_batches()[0][0])
            found = {k.removeprefix("_orig_mod."): v for k, v in lk.ewc(given, batches).items()}
            assert_importance_close(gathered(found), expected, tolerance)


def check_only_the_running_layer_is_gathered(rank, folder):
    for name, call in CALLS.items():
        model, weights, sums = shard(Model(call)), set(), set()

        def gather(self, layer, original=fsdp.ShardedWeights._gather, held=weights, pending=sums):
            original(self, layer)
            held.add(sum(bool(each.untyped_storage().nbytes()) for each in self._full.values()))
            pending.add(len(self._sums.pending))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fsdp.ShardedWeights, "_gather", gather)
            lk.ewc(model, rank_share(random_batches()[:2]))
        # The root has 7 parameters and a block 6. The first block runs twice, so its sums stay
        # gathered until the backward pass reaches its first call.
        assert max(weights) <= 7 + 6 and max(sums) <= 7 + 6, name


def check_a_checkpointed_mixture_of_experts(rank, folder):
    from tests.support.architectures import mixtral

    torch.manual_seed(0)
    plain, batch, forward, _ = mixtral("grouped_mm")
    plain.lm_head.weight = plain.model.embed_tokens.weight
    model = copy.deepcopy(plain)
    model.activation_checkpointing_enable()
    batches = [{key: value[rows] for key, value in batch.items()} for rows in ([0, 1], [2], [3, 0])]
    assert_equals_one_process(
        lk.ewc,
        plain,
        shard(model, model.model.layers),
        batches,
        rank_share(batches),
        1e-3,
        forward=forward,
    )


def check_max_samples_is_over_all_ranks(rank, folder):
    rank, (batch,) = dist.get_rank(), random_batches([12])
    x, y = batch
    local_batches = (
        [(x[:2], y[:2])] if rank == 0 else [(x[2:7], y[2:7]), (x[7:], y[7:])] if rank == 1 else []
    )
    for wrap in (DistributedDataParallel, shard):
        for method in METHODS[:3]:
            assert_equals_one_process(
                method, Model(), wrap(Model()), [batch], local_batches, max_samples=8
            )


def check_all_raise_if_one_does(rank, folder):
    def loader(fails):
        yield from random_batches()[:1]
        if fails:
            raise OSError("the loader broke")
        yield from random_batches()

    def in_backward(fails):
        def hook(grad):
            if fails:
                raise OSError("the backward pass broke")

        def forward(model, batch):
            handle = model.blocks[1].register_full_backward_pre_hook(lambda m, grad: hook(grad))
            with handle:
                return model(batch[0]), batch[1]

        return forward

    fails = dist.get_rank() == 1
    expected = pytest.raises(OSError if fails else RuntimeError, match=r"broke|another rank")
    for wrap in (DistributedDataParallel, shard):
        model = wrap(Model())
        for method in METHODS[:3]:
            with expected:
                method(model, loader(fails))
            with expected:
                method(model, random_batches(), forward=in_backward(fails))
        assert_equals_one_process(
            lk.ewc, Model(), model, random_batches(), rank_share(random_batches())
        )


def check_estimating_does_not_change_training(rank, folder):
    def trained(wrap, call, estimate):
        model = wrap(Model(call))
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for step in range(4):
            if estimate and step % 2 == 0:
                for method in METHODS[:3]:
                    method(model, rank_share(random_batches()[:2]))
            x, y = random_batches([4] * 16)[4 * step + dist.get_rank()]
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step(), optimizer.zero_grad()
        return gathered(dict(model.named_parameters()))

    static = partial(DistributedDataParallel, static_graph=True)
    for wrap, call in ((static, "partly general"), (static, "reentrant"), (shard, "fast")):
        assert_close(*(trained(wrap, CALLS[call], each) for each in (False, True)), rtol=0, atol=0)


CHECKS = [value for name, value in list(globals().items()) if name.startswith("check_")]
CHECKS_FOR_FOUR_RANKS = [check_equal_to_one_process, check_fsdp_options]

if __name__ == "__main__":
    run_checks(CHECKS)
