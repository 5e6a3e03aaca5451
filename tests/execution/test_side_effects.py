"""Every call that runs a model leaves it as it was, even a model that writes to its weights."""

import copy
from collections import deque

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.testing import assert_close

import lifelong_kernels as lk
from lifelong_kernels.huggingface import protect
from tests.support.ranks import run_checks, run_ranks

WORDS = 23


def rwkv():
    """In evaluation mode it halves two weights of its seventh layer in place, and sets a flag."""
    torch.manual_seed(0)
    config = hf.RwkvConfig(
        vocab_size=WORDS, hidden_size=8, num_hidden_layers=7, context_length=16, bos_token_id=1,
        eos_token_id=None,
    )  # fmt: skip
    model = hf.RwkvForCausalLM(config)
    for param in model.parameters():
        if param.dim() == 2:
            nn.init.normal_(param, std=0.5)
    return model.train()


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=2, target_modules=["key"], init_lora_weights=False))


def token_batches(count=3):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, WORDS, (2, 4), generator=generator) for _ in range(count)]


def state_of(model):
    return copy.deepcopy(model.state_dict())


def assert_unchanged(model, state):
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def budget_for(model, batches, **options):
    return lk.Budget(lk.Penalty(model, strength=1.0), batches, kl=None, **options)


def generate(model, batch_size=2):
    generator = torch.Generator().manual_seed(2)
    options = {"samples": 4, "tokens": 4, "batch_size": batch_size, "generator": generator}
    return torch.cat([batch["input_ids"] for batch in lk.generated_batches(model, **options)])


CALLS = {
    "ewc": lambda model, batches: lk.ewc(model, batches, forward=lk.causal_lm),
    "mas": lambda model, batches: lk.mas(model, batches, forward=lk.causal_lm),
    "scp": lambda model, batches: lk.scp(model, batches, forward=lk.causal_lm, slices=1),
    "kronecker": lambda model, batches: lk.kronecker(model, batches, forward=lk.causal_lm),
    "budget": lambda model, batches: budget_for(model, batches, forward=lk.causal_lm).measure(),
    "generated_batches": lambda model, _: generate(model),
}


@pytest.mark.parametrize("call", CALLS)
def test_rwkv_keeps_its_weights_and_its_flag(call):
    model = with_lora(rwkv())
    before = state_of(model)
    CALLS[call](model, token_batches(2))
    assert_unchanged(model, before)
    assert not model.rwkv.layers_are_rescaled


@pytest.mark.parametrize("call", CALLS)
def test_rwkv_keeps_its_weights_after_an_exception(call):
    model, passes = with_lora(rwkv()), []
    before = state_of(model)

    def fail_in_the_fourth_pass(*_):
        passes.append(None)
        if len(passes) >= 4:
            raise OSError("halfway")

    model.head.register_forward_hook(fail_in_the_fourth_pass)
    with pytest.raises(OSError, match="halfway"):
        CALLS[call](model, token_batches(4))
    assert_unchanged(model, before)


@torch.no_grad()
def recurrent_text(model, draws):
    ids, state = [1], None
    for draw in draws:
        output = model(torch.tensor([ids[-1:]]), state=state, use_cache=True)
        state, cumulative = output.state, output.logits[0, -1].double().softmax(-1).cumsum(-1)
        ids.append(int((cumulative <= draw).sum()))
    return ids


def test_rwkv_writes_the_texts_of_its_own_recurrent_form():
    uniform = torch.rand(4, 4, generator=torch.Generator().manual_seed(2), dtype=torch.float64)
    expected = [recurrent_text(rwkv().eval(), draws) for draws in uniform]
    for batch_size in (1, 4):
        assert generate(rwkv(), batch_size).tolist() == expected


def true_kl(reference, model, batches):
    ids = torch.cat(batches)
    with torch.no_grad():
        twins = (copy.deepcopy(each).eval() for each in (reference, model))
        p, q = (twin(ids).logits[:, :-1].flatten(0, 1).log_softmax(-1) for twin in twins)
    return F.kl_div(q, p, log_target=True, reduction="batchmean").item()


@pytest.mark.parametrize("evaluated_first", [False, True])
def test_the_kl_of_rwkv_while_it_trains(evaluated_first):
    """A model that has just been evaluated writes at later measurements, but not at the first."""
    model, batches = with_lora(rwkv()), token_batches()
    reference = copy.deepcopy(model)
    if evaluated_first:
        model.eval()(batches[0])
    budget = budget_for(model, batches, forward=lk.causal_lm)
    optimizer = torch.optim.SGD(model.train().parameters(), 0.1)
    for ids in batches:
        model(ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad()
        before = state_of(model)
        assert budget.measure() == pytest.approx(true_kl(reference, model, batches), rel=1e-2)
        assert_unchanged(model, before)


def test_protect_keeps_the_frozen_weights_of_rwkv(tmp_path):
    model = with_lora(rwkv())
    frozen = {name: p.clone() for name, p in model.named_parameters() if not p.requires_grad}
    arguments = hf.TrainingArguments(
        str(tmp_path), max_steps=4, save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.cat(token_batches())]
    trainer = hf.Trainer(model, arguments, train_dataset=rows)
    protect(trainer, samples=12, tokens=3)
    trainer.train()
    assert all(model.get_parameter(name).equal(weight) for name, weight in frozen.items())


def test_rwkv_is_anchored_at_the_weights_that_it_trains_with():
    model, ids = rwkv(), token_batches()[0]
    model.eval()(ids)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1.0)
    model.train()(ids)
    assert penalty.value() == 0


class Writer(nn.Module):
    """A language model that calls `write(self, ids)` before each forward pass."""

    def __init__(self, write):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 5), nn.Linear(5, WORDS)
        self.config, self.write = hf.PreTrainedConfig(bos_token_id=1), write
        self.register_buffer("large", torch.ones(1 << 17))
        self.head.weight.scale = torch.ones(1)  # as bitsandbytes keeps its statistics

    def forward(self, ids):
        with torch.no_grad():
            self.write(self, ids)
        return self.head(self.words(ids)) * self.large[0]


WRITES = {
    "words.weight": lambda model: model.words.weight.mul_(0.5),
    "head.bias": lambda model: model.head.bias.data[-1].add_(1),
    "large": lambda model: model.large.data.mul_(0.5),
}
WITHOUT_LORA = [name for name in CALLS if name != "kronecker"]


@pytest.mark.parametrize("call", WITHOUT_LORA)
def test_weights_buffers_and_quantization_scales_are_restored(call):
    def write(model, _):
        for each in WRITES.values():
            each(model)
        model.head.weight.scale.mul_(2)

    model = Writer(write)
    before = state_of(model)
    CALLS[call](model, token_batches())
    assert_unchanged(model, before)
    assert model.head.weight.scale == 1


@pytest.mark.parametrize("call", WITHOUT_LORA)
def test_replaced_data_and_the_contents_of_containers_are_restored(call):
    def write(model, _):
        model.head.weight.data = model.head.weight.data / 2
        model.queue.append(1), model.table["count"].add_(1)

    model = Writer(write)
    model.queue, model.table = deque([0]), {"count": torch.zeros(())}
    before = state_of(model)
    CALLS[call](model, token_batches())
    assert_unchanged(model, before)
    assert [*model.queue] == [0] and model.table["count"] == 0


def is_late(ids):
    return ids.shape[1] == 3


def early_and_late_batches():
    first, second = token_batches(2)
    return [first, second[:, :3]]


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("call", WITHOUT_LORA)
def test_a_write_by_a_later_batch_alone_is_reported(call, name):
    model = Writer(lambda model, ids: is_late(ids) and WRITES[name](model))
    with pytest.raises(RuntimeError, match=rf"'{name}' on a later batch.*reload the weights"):
        CALLS[call](model, early_and_late_batches())


@pytest.mark.parametrize("call", WITHOUT_LORA)
def test_a_model_that_wrote_once_is_watched_to_the_end(call):
    model = Writer(lambda model, ids: WRITES["large" if is_late(ids) else "head.bias"](model))
    before = state_of(model)
    CALLS[call](model, early_and_late_batches())
    assert_unchanged(model, before)


def test_each_batch_of_a_measurement_starts_from_the_same_weights():
    model, batches = Writer(lambda model, _: WRITES["words.weight"](model)), token_batches()
    budget = budget_for(model, batches, forward=lk.causal_lm)
    alone = [budget_for(model, [batch], forward=lk.causal_lm) for batch in batches]
    model.head.weight.data.mul_(2)
    assert budget.measure() == pytest.approx(sum(each.measure() for each in alone) / 3)


def check_rwkv_under_fsdp(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, batches = init_device_mesh("cpu", (2,)), token_batches(2)
    mine = batches if rank else []
    for shard_blocks in (False, True):
        model = rwkv()
        for module in [*model.rwkv.blocks] * shard_blocks + [model]:
            fully_shard(module, mesh=mesh)
        if shard_blocks:
            for call in ("ewc", "budget", "generated_batches"):
                with pytest.raises((ValueError, RuntimeError), match=r"has it sharded|another"):
                    CALLS[call](model, mine)
        else:
            found = {name: b.full_tensor() for name, b in CALLS["ewc"](model, mine).items()}
            assert_close(found, CALLS["ewc"](rwkv(), batches))
            assert generate(model).equal(generate(rwkv())[rank::2])
            assert CALLS["budget"](model, mine) < 1e-6
        whole = {name: shard.full_tensor() for name, shard in model.state_dict().items()}
        assert_unchanged(rwkv(), whole)


def test_rwkv_under_fsdp(tmp_path):
    """A write to a gathered weight is dropped, and one to a shard is refused before it is made."""
    run_ranks(__name__, 2, tmp_path, [check_rwkv_under_fsdp])


if __name__ == "__main__":
    run_checks([check_rwkv_under_fsdp])
