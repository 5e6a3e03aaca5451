"""What the estimators allocate, beside a training step."""

import pytest
import torch
import transformers as hf

import lifelong_kernels as lk
from bench.common.machine import peak_megabytes
from tests.support.importance_oracle import each_estimator


def llama(layers, vocabulary):
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 1}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=vocabulary)
    model = hf.LlamaForCausalLM(config)
    model.activation_checkpointing_enable()
    return model


def peak(action):
    return 1e6 * peak_megabytes(action, torch.device("cpu"))


def beyond_the_result(method, model, batches):
    options = {"slices": 2} if method is lk.scp else {}
    total = peak(lambda: method(model, batches, forward=lk.causal_lm, **options))
    return total - sum(param.nbytes for param in model.parameters())


@each_estimator
@pytest.mark.parametrize("frozen", [False, True])
def test_a_deep_model_needs_about_what_its_checkpointed_step_does(method, frozen):
    model, ids = llama(12, 50), torch.randint(50, (4, 128))
    model.model.embed_tokens.requires_grad_(not frozen)  # its result is then a leaf of each graph
    step = peak(lambda: model(ids, labels=ids, use_cache=False).loss.backward())
    batches = [ids] * (12 if frozen and method is lk.ewc else 1)
    assert beyond_the_result(method, model, batches) < 1.5 * step


@each_estimator
def test_one_copy_of_the_logits(method):
    model, ids = llama(1, 20_000), torch.randint(20_000, (2, 256))
    assert beyond_the_result(method, model, [ids] * 2) < 1.4 * ids.numel() * 20_000 * 4
