"""lk.generated_batches."""

import copy

import pytest
import torch
from torch import nn

import lifelong_kernels as lk
from tests.support.lora import WORDS, gpt2, llama, texts_of, with_lora
from tests.support.oracle import assert_same


def seeded():
    return torch.Generator().manual_seed(3)


def test_tokens_follow_the_models_distribution_whatever_its_generation_config(device):
    model = llama().to(device).eval()
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1, suppress_tokens=[5])
    (batch,) = lk.generated_batches(model, samples=20_000, tokens=2, batch_size=20_000)
    ids = batch["input_ids"][batch["attention_mask"].all(1)]
    every = torch.cartesian_prod(torch.tensor([1]), torch.arange(WORDS))
    p = model(every.to(device)).logits.softmax(-1).detach().cpu()
    expected = (p[0, 0, :, None] * p[:, 1]).index_fill(0, torch.tensor(2), 0)  # 2 ends a text
    seen = (ids[:, 1] * WORDS + ids[:, 2]).bincount(minlength=WORDS**2).view(WORDS, WORDS)
    assert ((seen - 20_000 * expected).abs() < 5 * (20_000 * expected + 1).sqrt()).all()


class Uncached(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.config = model, model.config

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


@pytest.mark.parametrize("make", [lambda: llama().double(), lambda: with_lora(gpt2())])
def test_texts_depend_on_neither_the_batch_nor_the_cache(make):
    model, prompts = make(), [[5], [6, 2, 7, 8], torch.tensor([9, 9])]
    options = {"samples": 20, "tokens": 9, "prompts": prompts}
    batches = lk.generated_batches(model, **options, generator=seeded())
    alone = lk.generated_batches(Uncached(model), **options, batch_size=1, generator=seeded())
    assert [len(batch["labels"]) for batch in batches] == [8, 8, 4]
    assert texts_of(batches) == texts_of(alone)
    for ids, labels in texts_of(batches):
        prompt = {5: 1, 6: 4, 9: 2}[ids[0]]
        assert labels == [-100] * prompt + ids[prompt:] and 2 not in ids[prompt:-1]
        assert ids[-1] == 2 or len(ids) == prompt + 9
    assert all((batch["labels"][batch["attention_mask"] == 0] == -100).all() for batch in batches)


def test_generated_batches_suit_ewc_and_leave_the_model_as_it_was():
    model = gpt2().train()
    model.gradient_checkpointing_enable()
    before = copy.deepcopy(model.state_dict())
    first, second = (lk.generated_batches(model, samples=4, tokens=5) for _ in range(2))
    assert texts_of(first) != texts_of(second) and first[0]["input_ids"][0, 0] == 2
    assert all(module.training for module in model.modules()) and model.is_gradient_checkpointing
    assert_same(model.state_dict(), before)
    assert all(b.any() for b in lk.ewc(model, first, forward=lk.causal_lm).values())
    assert lk.generated_batches(model.requires_grad_(False), samples=1, tokens=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 0}, "samples"),
        ({"tokens": 32}, "32 positions"),
        ({"prompts": ["Hello"]}, "token ids"),
        ({"prompts": [1, 2]}, "list of sequences"),
        ({"prompts": [[]]}, "empty"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lk.generated_batches(gpt2(), **{"tokens": 2, **options})


@pytest.mark.parametrize("make", [llama, lambda: with_lora(gpt2())])
def test_each_token_is_read_once(make):
    model, lengths = make(), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: lengths.append(x[0].shape[1])
    )
    lk.generated_batches(model, samples=8, tokens=4, prompts=[[5, 6, 7]])
    assert lengths == [3, 1, 1, 1]


def test_prompts_may_be_what_a_tokenizer_returns():
    model, options = llama(), {"samples": 2, "tokens": 2}
    padded = {"input_ids": [[0, 5], [6, 7]], "attention_mask": [[0, 1], [1, 1]]}
    forms = [[5], [6, 7]], padded, [{"input_ids": [5]}, {"input_ids": torch.tensor([[6, 7]])}]
    first, *others = (
        texts_of(lk.generated_batches(model, **options, prompts=own, generator=seeded()))
        for own in forms
    )
    assert others == [first] * 2
