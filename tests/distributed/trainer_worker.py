"""Checks of Budget, the penalty file and Trainer, which each of two ranks runs."""

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import lifelong_kernels as lk
from lifelong_kernels.distributed.sharding import is_sharded, local
from lifelong_kernels.huggingface import protect
from tests.support.distributed import (
    from_every_rank,
    gathered,
    random_batch,
    shard,
    train,
    uneven_mlp,
)
from tests.support.global_state import THIRD_PARTY_SETTINGS, restoring
from tests.support.lora import WORDS
from tests.support.oracle import assert_same
from tests.support.ranks import run_checks
from tests.support.trainers import (
    FEW_TEXTS,
    logged,
    lora_llama,
    seeded_llama,
    training_arguments,
    training_rows,
)
from tests.support.two_tasks import true_kl


def check_budget(rank, folder):
    """Rank 0 has three batches and rank 1 none. The Penalty is made on the unwrapped model."""
    single_rank_group, batches = (
        dist.new_subgroups(1)[0],
        [random_batch(seed) for seed in (20, 21, 22)],
    )

    def run(wrap, local_batches, **options):
        model = uneven_mlp()
        penalty = lk.Penalty(model, 1.0)
        wrapped = wrap(model)
        penalty.consolidate(
            {name: p.detach().abs() for name, p in model.named_parameters()}, floor=0.1
        )
        optimizer = lk.AdamW(wrapped.parameters(), 0.02, penalty=penalty)
        budget = lk.Budget(penalty, local_batches, kl=0.003, every=2, **options)
        for seed in range(16):
            train(wrapped, optimizer, [seed], None if options else rank)
            budget.step()
        return budget

    plain = run(lambda model: model, batches, group=single_rank_group)
    for wrap in (DistributedDataParallel, shard):
        budget = run(wrap, [] if rank else batches)
        assert from_every_rank(budget.history) == [budget.history] * 2
        assert_close(budget.history, plain.history, rtol=1e-5, atol=1e-9)
        loaded = run(lambda model: model, [random_batch(0)], group=single_rank_group)
        loaded.load_state_dict(budget.state_dict())
        loaded.penalty.model.load_state_dict(plain.penalty.model.state_dict())
        assert loaded.measure() == pytest.approx(budget.measure(), 1e-5)


def with_a_bound(wrap, local_batches, **options):
    """A model with a term, weights with none, a frozen weight and a free head, and its Budget."""
    model = uneven_mlp()
    model[2].bias.requires_grad_(False)
    model[3].register_forward_hook(lambda _, inputs, output: inputs[0])
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate({"0.weight": torch.ones(7, 5)})
    wrap(model)
    return model, lk.Budget(penalty, local_batches, kl=0.01, likelihood="gaussian", **options)


def move(model):
    """Changes every trainable weight, in the same way on any number of ranks."""
    for param in filter(lambda param: param.requires_grad, model.parameters()):
        local(param).detach().mul_(1.5)


def check_the_bound_and_its_file(rank, folder):
    alone, batches = dist.new_subgroups(1)[0], [random_batch(seed)[0] for seed in range(3)]
    plain, expected = with_a_bound(lambda model: model, batches, group=alone)
    move(plain), expected.save(folder / f"plain {rank}")
    kl = expected.enforce()
    assert expected.shrinks == 1 and plain[3].bias.equal(1.5 * uneven_mlp()[3].bias)
    for wrap in (DistributedDataParallel, shard):
        model, budget = with_a_bound(wrap, batches[rank::2])
        move(model), budget.save(folder / "two ranks")
        assert_same(*(b.state_dict()["weights"]["copies"] for b in (budget, expected)))
        assert budget.enforce() == pytest.approx(kl)
        assert_close(gathered(model.parameters()), gathered(plain.parameters()))
        for loading, path, options in [
            (wrap, f"plain {rank}", {}),
            (lambda model: model, "two ranks", {"group": alone}),
        ]:
            model, unused = with_a_bound(loading, batches, **options)
            move(model)
            resumed = lk.Budget(
                unused.penalty, batches[:1], kl=1.0, likelihood="gaussian", **options
            )
            resumed.load(folder / path)
            assert resumed.enforce() == pytest.approx(kl)
            assert_close(gathered(model.parameters()), gathered(plain.parameters()))
        dist.barrier()
    with pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning, match="budget.save"):
        patch.setattr("lifelong_kernels.budget.weights._WHOLE_BYTES", 0)
        assert with_a_bound(shard, batches)[1].state_dict()["weights"] is None
    with pytest.raises((OSError, RuntimeError)):
        budget.save(folder / "no such folder/budget")


def check_frozen_weights_under_fsdp(rank, folder):
    model, budget = with_a_bound(shard, [random_batch(rank)[0]])
    local(model[2].bias).detach().add_(1)  # only the first rank holds an element of it
    with pytest.raises(RuntimeError, match=r"frozen weight '2\.bias'"):
        budget.enforce()
    model, budget = with_a_bound(shard, [random_batch(rank)[0]])
    model[2].bias.requires_grad_(True)
    model(random_batch(rank)[0]).sum().backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    assert budget.measure() > 1 and budget.enforce() <= 0.01


def check_the_bound_holds_for_the_first_ranks_statistics(rank, folder):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 3)).double().eval()
    x, wrapped = torch.cat([random_batch(n)[0] for n in range(2)]), DistributedDataParallel(model)
    before, budget = model(x), lk.Budget(lk.Penalty(wrapped, 1.0), [x.chunk(2)[rank]], kl=0.01)
    model.train()(x + (1 if rank else 20))
    assert budget.enforce() == pytest.approx(true_kl(before, model.eval()(x)).mean().item(), 1e-4)


def check_penalty_file(rank, folder):
    def wide():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(40, 7), torch.nn.Linear(7, 1))

    for compact in (False, "8bit"):
        penalties = [
            lk.Penalty(m, 0.5, compact=compact) for m in (shard(wide()), wide(), shard(wide()))
        ]
        penalties[0].consolidate({name: p.abs() for name, p in wide().named_parameters()})
        for penalty in penalties:
            if not penalty.terms:
                penalty.load(folder / "penalty")
            penalty.save(folder / "penalty")
            dist.barrier()
        for key in ("importance", "anchor"):
            first, *others = (
                gathered(getattr(t, key) for t in p.terms.values()) for p in penalties
            )
            assert_same(others, [first] * 2)
        assert all(is_sharded(term.anchor) for term in penalties[2].terms.values())
    with pytest.raises(OSError):
        penalties[0].save(folder / "no such folder/penalty")


def check_trainer(rank, folder):
    def run(name, model, checkpoint=None, fsdp=None, old=None, **changes):
        if fsdp:
            changes |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": fsdp}}
        trainer = hf.Trainer(
            model(), training_arguments(folder / name, **changes), train_dataset=training_rows()
        )
        penalty = protect(trainer, old, budget=1e-3, **FEW_TEXTS)
        trainer.train(checkpoint and str(folder / checkpoint))
        assert from_every_rank(penalty.strength) == [penalty.strength] * 2 and penalty.value() > 0
        assert trainer.protection.budget.shrinks and trainer.protection.budget.measure() <= 1e-3
        assert any(map(is_sharded, trainer.model.parameters())) == bool(fsdp)
        return gathered(trainer.model.parameters())

    for model in (seeded_llama, lora_llama):
        replicated = run(model.__name__, model)
        assert_same(*from_every_rank(replicated))
        assert_same(run("again", model, f"{model.__name__}/checkpoint-3"), replicated)
        with pytest.MonkeyPatch.context() as patch:
            shard_on_the_cpu(patch)
            for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
                name = f"{model.__name__} {kind}"
                sharded = run(name, model, fsdp=kind)
                assert_close(sharded, replicated, atol=1e-3, rtol=0)
                assert_same(run("again", model, f"{name}/checkpoint-3", kind), sharded)
    given = run("given", seeded_llama, old=training_rows(13, seed=1))
    assert_same(
        run("again", seeded_llama, "given/checkpoint-3", old=training_rows(13, seed=1)), given
    )
    run("weights", seeded_llama, old=training_rows(9, seed=1), save_only_model=True)


def check_fsdp_with_torch_compile(rank, folder):
    """FSDP2's root is then the compiled wrapper."""

    def kls(**changes):
        model = seeded_llama()
        model.register_parameter("in_the_root", torch.nn.Parameter(torch.ones(WORDS)))
        model.lm_head.register_forward_hook(lambda _, __, logits: logits * model.in_the_root)
        changes |= {"fsdp": True, "fsdp_config": {"version": 2}, "save_strategy": "no"}
        arguments = training_arguments(folder / "compiled", max_steps=2, **changes)
        trainer = hf.Trainer(model, arguments, train_dataset=training_rows())
        protect(trainer, budget=0.01, **FEW_TEXTS)
        trainer.train()
        return logged(trainer, "kl")

    with pytest.MonkeyPatch.context() as patch, restoring(THIRD_PARTY_SETTINGS):
        shard_on_the_cpu(patch)
        assert_close(kls(), kls(torch_compile_backend="eager"), rtol=1e-3, atol=0)


def shard_on_the_cpu(patch):
    """Makes accelerate apply FSDP2 on the CPU, which it otherwise does on accelerators only."""
    initialize = AcceleratorState.__init__

    def sharding(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        self.fsdp_plugin = fsdp_plugin or getattr(self, "fsdp_plugin", None)
        if self.fsdp_plugin:
            self.distributed_type = DistributedType.FSDP

    patch.setattr(AcceleratorState, "__init__", sharding)


CHECKS = [
    check_budget,
    check_the_bound_and_its_file,
    check_frozen_weights_under_fsdp,
    check_the_bound_holds_for_the_first_ranks_statistics,
    check_penalty_file,
    check_trainer,
    check_fsdp_with_torch_compile,
]

if __name__ == "__main__":
    run_checks(CHECKS)
