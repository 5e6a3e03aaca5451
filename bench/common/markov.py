"""A small trained language model, and languages for it to learn. Random weights hide forgetting."""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

WORDS, LENGTH = 48, 16


def markov_texts(language: int, count: int, seed: int = 0) -> Tensor:
    """Texts of a Markov chain. Each language has 15 words of its own, and starts at BOS."""
    generator = torch.Generator().manual_seed(language)
    transitions = (3 * torch.randn(16, 15, generator=generator)).softmax(1)
    generator.manual_seed(100 + seed)
    states = [torch.full((count,), 15)]
    for _ in range(LENGTH):
        states.append(torch.multinomial(transitions[states[-1]], 1, generator=generator)[:, 0])
    ids = torch.stack(states, 1) + 3 + 15 * language
    ids[:, 0] = 1
    return ids


def markov_loss(model: Any, language: int) -> float:
    ids = markov_texts(language, 256, seed=-1).to(model.device)
    with torch.no_grad():
        return model(ids, labels=ids).loss.item()


@cache
def _pretrained() -> Any:
    torch.manual_seed(0)
    sizes: Any = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"vocab_size": WORDS, "num_hidden_layers": 1, "bos_token_id": 1, "eos_token_id": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for ids in markov_texts(0, 300 * 16).split(16):
        model(ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    return model


def markov_model() -> Any:
    """A one-layer Llama that has learnt language 0."""
    with torch.random.fork_rng(devices=[]):
        return copy.deepcopy(_pretrained())
