"""lk.kronecker beside samples run alone, with every matrix formed in full."""

import bitsandbytes
import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import T5Config, T5ForConditionalGeneration

import lifelong_kernels as lk
from tests.support.lora import (
    WORDS,
    curvature_of,
    dense_factors,
    dense_matrices,
    gpt2,
    llama,
    perturb,
    text_batch,
    text_log_likelihoods,
    with_lora,
)

CLOSE = {"rtol": 1e-5, "atol": 1e-5}  # Llama's norms are float32


def rows(batch, chosen):
    return {key: tensor[chosen] for key, tensor in batch.items()}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("base", [llama, gpt2])
def test_full_rank_factors_equal_the_dense_formula(device, base, checkpointing):
    model = with_lora(base(), lora_dropout=0.5).to(device)
    perturb(model)
    expected = dense_factors(model, text_log_likelihoods(model, text_batch(6)))
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    batches = iter([rows(text_batch(6), slice(5)), rows(text_batch(6), slice(5, 6))])
    curvature = lk.kronecker(model.train(), batches, forward=lk.causal_lm, rank=99)
    assert_close(dense_matrices(curvature), expected, **CLOSE)
    assert not any("forward" in vars(module) for module in model.modules())
    assert model.training and not any(
        module._forward_hooks for n, module in model.named_modules() if "proj" in n
    )


@pytest.mark.parametrize("forward", [lk.causal_lm, lambda model, batch: lk.causal_lm(model, batch)])
def test_padding_and_samples_past_the_limit_do_not_count(forward):
    model = with_lora(llama())
    expected = dense_factors(model, text_log_likelihoods(model, rows(text_batch(6), slice(4))))
    curvature = lk.kronecker(model, [text_batch(6)], forward=forward, rank=99, max_samples=4)
    assert_close(dense_matrices(curvature), expected, **CLOSE)


def test_an_encoder_and_a_decoder_of_equal_length_keep_their_own_padding():
    config = T5Config(
        vocab_size=WORDS,
        d_model=8,
        d_kv=4,
        d_ff=8,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    model = with_lora(T5ForConditionalGeneration(config), target_modules=["q", "v"]).eval()
    ids, lengths = text_batch(3)["input_ids"], [(6, 2), (3, 6), (4, 5)]
    inputs, outputs = (
        torch.arange(6) < torch.tensor(each)[:, None] for each in zip(*lengths, strict=True)
    )
    batch = {
        "input_ids": ids,
        "attention_mask": inputs.long(),
        "labels": ids.masked_fill(~outputs, -100),
    }
    alone = (
        -model(input_ids=row[None, :a], labels=row[None, :b]).loss * b
        for row, (a, b) in zip(ids, lengths, strict=True)
    )
    assert_close(
        dense_matrices(lk.kronecker(model, [batch], rank=99)), dense_factors(model, alone), **CLOSE
    )


def test_padding_that_only_the_model_sees_does_not_count():
    model, batch = with_lora(llama()), text_batch(4)
    real = batch["attention_mask"] == 1
    packed = {key: batch[key][real][None] for key in ("input_ids", "labels")}
    packed["position_ids"] = (real.cumsum(1) - 1)[real][None]
    expected = dense_factors(model, text_log_likelihoods(model, batch))
    for each in (batch, packed):
        curvature = lk.kronecker(
            model, [{"text": each}], forward=lambda m, b: lk.causal_lm(m, b["text"]), rank=99
        )
        assert_close(dense_matrices(curvature), expected, **CLOSE)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.direct, self.residual, self.hidden = (nn.Linear(3, 3) for _ in range(4))
        self.query, self.hides = nn.Parameter(torch.randn(4, 3)), False

    def forward(self, x):
        h = self.direct.forward(x) * self.shared(self.query).sum(0)
        if h.dtype == torch.bfloat16:
            h += self.residual(h)
        return self.hidden(h) if self.hides and self.training else h


def test_layers_that_are_shared_called_directly_or_seen_in_training_only():
    model, batch = (
        with_lora(Awkward(), target_modules=["shared", "direct"]),
        (torch.randn(4, 3).double(), torch.arange(4) % 3),
    )
    whole, alone = (
        lk.kronecker(model, [*zip(*(t.split(n) for t in batch), strict=True)]) for n in (4, 1)
    )
    assert_close(dense_matrices(whole), dense_matrices(alone))
    assert_close(dense_matrices(whole)["direct"][0], batch[0].T @ batch[0] / 4)
    model = get_peft_model(Awkward().bfloat16(), LoraConfig(target_modules=["residual", "hidden"]))
    assert lk.kronecker(model, [(batch[0].bfloat16(), batch[1])])["residual"]["outputs"].any()
    model.base_model.model.hides = True
    with pytest.raises(ValueError, match="training mode only"):
        lk.kronecker(model, [(batch[0].bfloat16(), batch[1])])


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_factors_are_the_same_with_gradients_off(context):
    model = with_lora(llama())
    expected = lk.kronecker(model, [text_batch()], forward=lk.causal_lm, rank=4)
    with context():
        assert_close(lk.kronecker(model, [text_batch()], forward=lk.causal_lm, rank=4), expected)


def test_skipped_modules_are_left_out():
    model = with_lora(llama(), target_modules=["embed_tokens", "q_proj"])
    assert len(curvature_of(model, skip=["embed_tokens"])) == 2


def classifier(**options):
    layers = nn.Linear(5, 40), nn.ReLU(inplace=True), nn.Linear(40, 3)
    return with_lora(nn.Sequential(*layers), **{"target_modules": ["0", "2"], **options})


def test_a_classifiers_exact_fisher():
    model, x = classifier(), torch.randn(4, 5).double()
    curvature = dense_matrices(lk.kronecker(model, [x], labels="expected", rank=99))
    p = model(x).softmax(1).detach()
    assert_close(curvature["2"][1], (p.diag_embed() - p[:, :, None] * p[:, None]).mean(0))
    assert_close(curvature["0"][0], x.T @ x / 4)


def test_a_sketch_finds_the_top_keeps_the_diagonal_and_ignores_the_batching():
    model = with_lora(llama(64))
    batch = text_batch(24, 8)
    dense = dense_factors(model, text_log_likelihoods(model, batch))
    whole, parts = (
        lk.kronecker(model, iter(batches), forward=lk.causal_lm, rank=8)
        for batches in ([batch], [rows(batch, slice(n, n + 5)) for n in range(0, 24, 5)])
    )
    assert_close(dense_matrices(whole), dense_matrices(parts), rtol=1e-4, atol=1e-4)
    for name, factors in whole.items():
        for key, kept, exact in zip(
            ("inputs", "outputs"), dense_matrices(whole)[name], dense[name], strict=True
        ):
            assert len(factors[key]) == 8
            assert_close(kept.diagonal(), exact.diagonal(), **CLOSE)
            assert factors[key].square().sum() > 0.85 * torch.linalg.eigvalsh(exact)[-8:].sum()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_base(bits):
    def quantized(*shape):
        if bits == 4:
            return bitsandbytes.nn.Linear4bit(*shape, compute_dtype=torch.float32).to("cpu")
        return bitsandbytes.nn.Linear8bitLt(*shape, has_fp16_weights=False).to("cpu")

    base = nn.Sequential(quantized(64, 64), nn.Tanh(), quantized(64, 8))
    setattr(base, f"is_loaded_in_{bits}bit", True)
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["0", "2"]))
    assert f"{bits}bit" in type(base[0]).__name__
    x, y = torch.randn(6, 64), torch.randint(8, (6,))
    curvature = lk.kronecker(model, [(x, y)], rank=64)
    alone = (model(row[None]).log_softmax(1)[0, label] for row, label in zip(x, y, strict=True))
    assert_close(dense_matrices(curvature), dense_factors(model, alone), rtol=1e-3, atol=1e-3)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(curvature)
    perturb(model)
    before = penalty.value()
    lk.SGD(model.parameters(), 0.01, penalty=penalty).step()
    assert 0 < penalty.value() < before


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_lora(llama(), use_dora=True),
        lambda: with_lora(llama(), lora_bias=True),
        lambda: with_lora(llama(), target_modules=["embed_tokens"]),
        lambda: get_peft_model(llama(), IA3Config()),
    ],
    ids=["dora", "lora_bias", "embedding", "ia3"],
)
def test_an_adapter_that_the_formula_does_not_describe_gets_the_diagonal(make):
    perturb(model := make())
    assert_close(curvature_of(model), lk.ewc(model, [text_batch()], forward=lk.causal_lm))


def test_layers_that_reentrant_checkpointing_hides_are_refused():
    model, x = classifier(), torch.randn(4, 5).double().requires_grad_()
    with pytest.raises(ValueError, match="use_reentrant=False"):
        lk.kronecker(
            model, [x], forward=lambda m, x: checkpoint(m, x, use_reentrant=True), labels="sampled"
        )


def test_damping_adds_a_share_of_the_mean_eigenvalue():
    model = with_lora(gpt2())
    plain, damped = (dense_matrices(curvature_of(model, damping=damping)) for damping in (0, 0.5))
    for name, matrices in plain.items():
        assert_close(
            [*damped[name]],
            [m + 0.5 * m.diagonal().mean() * torch.eye(len(m)).double() for m in matrices],
        )
