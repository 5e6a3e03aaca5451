"""Turns prompts into token ids, with a chat model's template."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..execution import list_prompts

Ids = list[int]
_PLACEHOLDER = "\u2063turn\u2063"  # stands for a user's words, and occurs in no template


def find_tokenizer(trainer: Any) -> Any:
    """The Trainer's tokenizer, or else the one that was published with the model, or None."""
    for owner in trainer.processing_class, trainer.data_collator:
        if isinstance(tokenizer := getattr(owner, "tokenizer", owner), PreTrainedTokenizerBase):
            return tokenizer
    if not (name := getattr(trainer.model, "name_or_path", "")):
        return None
    if Path(name).is_dir() and not Path(name, "tokenizer_config.json").is_file():
        warnings.warn(
            f"{name!r} has no tokenizer, so it counts as a base model. If it is a chat model, give "
            "the Trainer processing_class=",
            stacklevel=5,
        )
        return None
    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"without its tokenizer it is unknown whether {name!r} is a chat model, whose old data "
            "must be chats; give the Trainer processing_class=, or pass old_data"
        ) from error


def has_chat_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def tokenize_prompts(prompts: Iterable[Any], tokenizer: Any) -> list[Ids]:
    """Each prompt is a text, a list of messages, or token ids. Each gets the chat template once."""
    is_chat = has_chat_template(tokenizer)
    # What the template puts after a user's words. A prompt that ends so has the template already.
    example = _templated(tokenizer, _PLACEHOLDER) if is_chat else ""
    ending = example.partition(_PLACEHOLDER)[2].strip()

    def tokenize(prompt: Any) -> Ids:
        if not len(prompt):
            raise ValueError("a prompt is empty")
        is_text, is_messages = isinstance(prompt, str), isinstance(prompt[0], Mapping)
        if (is_messages and not is_chat) or (is_text and tokenizer is None):
            raise ValueError(
                f"the Trainer has no {'chat template' if is_messages else 'tokenizer'} for such "
                "prompts; give it processing_class=, or pass token ids"
            )
        if not is_chat:
            if is_text:
                return tokenizer(prompt).input_ids
            return torch.as_tensor(prompt, device="cpu").tolist()
        if not is_messages:
            text = prompt if is_text else tokenizer.decode(prompt)
            if ending and text.rstrip().endswith(ending):
                return _encoded(tokenizer, text)
            prompt = prompt if is_text else tokenizer.decode(prompt, skip_special_tokens=True)
        return _encoded(tokenizer, _templated(tokenizer, prompt))

    if not (tokenized := [*map(tokenize, list_prompts(prompts))]):
        raise ValueError("prompts is empty")
    return tokenized


def invent_prompts(tokenizer: Any, write: Callable[[Ids], list[tuple[Ids, Ids]]]) -> list[Ids]:
    """Has the model `write` user turns, after the template's opening of one, and templates them."""
    opening, _, closing = _templated(tokenizer, _PLACEHOLDER).partition(_PLACEHOLDER)
    special = _special_ids(tokenizer)
    start = _encoded(tokenizer, opening) or [tokenizer.bos_token_id or tokenizer.eos_token_id]
    turns = []
    for _, ids in write(start):
        end = next((at for at, token in enumerate(ids) if token in special), len(ids))
        text = tokenizer.decode(ids[:end])
        turns.append(text.partition(closing.split()[0])[0].strip() if closing.strip() else text)
    turns = [*filter(None, turns)] or turns
    return [_encoded(tokenizer, _templated(tokenizer, turn)) for turn in turns]


def varied_starts(tokenizer: Any, texts: Iterable[Ids]) -> list[Ids]:
    """A start for each distinct token of `texts`, after any BOS that the tokenizer gives a text."""
    tokens = sorted({token for text in texts for token in text} - _special_ids(tokenizer))
    example = tokenizer("a", return_special_tokens_mask=True)
    opening = example.input_ids[: [*example.special_tokens_mask, 0].index(0)]
    return [[*opening, token] for token in tokens]


def _special_ids(tokenizer: Any) -> set[int]:
    added = tokenizer.added_tokens_decoder.items()
    return {*tokenizer.all_special_ids, *(index for index, token in added if token.special)}


def _templated(tokenizer: Any, chat: Any) -> str:
    """Applies the chat template to a list of messages, or to the text of one user's turn."""
    render = partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)
    messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
    for convert in dict, _with_parts:
        if _PLACEHOLDER in render([convert({"role": "user", "content": _PLACEHOLDER})]):
            return render([*map(convert, messages)])
    raise ValueError("the chat template leaves out what the user says; pass old_data")


def _with_parts(message: Any) -> Any:
    """Some templates take a message's content only as a list of parts."""
    if not isinstance(text := message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": text}]}


def _encoded(tokenizer: Any, text: str) -> Ids:
    return tokenizer(text, add_special_tokens=False).input_ids  # the template has written those
