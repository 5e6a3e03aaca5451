"""Cuts a language model's vocabulary, as its output layer would take half of a CPU's time."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

COMMON = 8000  # tokens that are always kept. BPE numbers its tokens by how common they are.


def save_cut_model(name: str, used: set[int], folder: Path) -> None:
    """Saves the model and its BPE tokenizer with the common tokens, and the `used` ones."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    ids, merges = spec["model"]["vocab"], spec["model"]["merges"]
    kept = {token for token, index in ids.items() if index < COMMON or index in used}
    kept |= {token["content"] for token in spec["added_tokens"]}
    for left, right in reversed(merges):  # a token needs the two that it is merged from
        if left + right in kept:
            kept |= {left, right}
    rows = sorted(ids[token] for token in kept)
    new_id = {old: new for new, old in enumerate(rows)}
    spec["model"]["vocab"] = {token: new_id[ids[token]] for token in kept}
    spec["model"]["merges"] = [pair for pair in merges if "".join(pair) in kept]
    for token in spec["added_tokens"]:
        token["id"] = new_id[token["id"]]
    cut: Any = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        chat_template=tokenizer.chat_template,
        **tokenizer.special_tokens_map,
    )

    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    embeddings = model.get_input_embeddings().weight.detach()[rows]
    model.resize_token_embeddings(len(rows)).weight.data = embeddings  # the head is tied to them
    for config in model.config, model.generation_config:
        for key in "bos_token_id", "eos_token_id", "pad_token_id":
            setattr(config, key, new_id.get(getattr(config, key, None)))
    model.save_pretrained(folder)
    cut.save_pretrained(folder)
