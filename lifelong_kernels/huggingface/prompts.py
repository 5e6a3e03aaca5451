"""Prompts as token ids, in a chat model's template."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..execution import list_prompts

Ids = list[int]
_MARK = "\u2063turn\u2063"  # stands for a user's words, and is in no template


def tokenizer_of(trainer: Any) -> Any:
    """The Trainer's, or else the one that was published with the model. There may be none."""
    for owner in trainer.processing_class, trainer.data_collator:
        if isinstance(own := getattr(owner, "tokenizer", owner), PreTrainedTokenizerBase):
            return own
    if not (name := getattr(trainer.model, "name_or_path", "")):
        return None
    if Path(name).is_dir() and not Path(name, "tokenizer_config.json").is_file():
        warnings.warn(
            f"{name!r} has no tokenizer, so it counts as a base model. If it is a chat model, give "
            "the Trainer processing_class=",
            stacklevel=4,
        )
        return None
    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"without its tokenizer it is unknown whether {name!r} is a chat model, whose old data "
            "must be chats; give the Trainer processing_class=, or pass old_data"
        ) from error


def is_for_chats(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def _rendered(tokenizer: Any, chat: Any) -> str:
    """A chat, or a user's turn. Templates take its words as a string, or as a list of parts."""

    def render(messages: Any) -> str:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    for form in (str, lambda text: [{"type": "text", "text": text}]):
        if _MARK in render([{"role": "user", "content": form(_MARK)}]):
            turns = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
            return render(
                [
                    {**t, "content": form(t["content"])} if isinstance(t.get("content"), str) else t
                    for t in turns
                ]
            )
    raise ValueError("the chat template leaves out what the user says; pass old_data")


def _encoded(tokenizer: Any, text: str) -> Ids:
    return tokenizer(text, add_special_tokens=False).input_ids  # the template has written them


def tokenized(prompts: Iterable[Any], tokenizer: Any) -> list[Ids]:
    """Each is a text, a list of messages, or token ids. One that has the template keeps it."""
    chats = is_for_chats(tokenizer)
    cue = _rendered(tokenizer, _MARK).partition(_MARK)[2].strip() if chats else ""
    found = []
    for prompt in list_prompts(prompts):
        if not len(prompt):
            raise ValueError("a prompt is empty")
        messages = isinstance(prompt[0], Mapping)
        if (messages and not chats) or (isinstance(prompt, str) and tokenizer is None):
            raise ValueError(
                f"the Trainer has no {'chat template' if messages else 'tokenizer'} for such "
                "prompts; give it processing_class=, or pass token ids"
            )
        if messages:
            found.append(_encoded(tokenizer, _rendered(tokenizer, prompt)))
        elif not chats:
            found.append(
                tokenizer(prompt).input_ids
                if isinstance(prompt, str)
                else torch.as_tensor(prompt).tolist()
            )
        else:
            text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            if not (cue and text.rstrip().endswith(cue)):
                bare = (
                    prompt
                    if isinstance(prompt, str)
                    else tokenizer.decode(prompt, skip_special_tokens=True)
                )
                text = _rendered(tokenizer, bare)
            found.append(_encoded(tokenizer, text))
    if not found:
        raise ValueError("prompts is empty")
    return found


def invented(tokenizer: Any, write: Callable[[Ids], list[Ids]]) -> list[Ids]:
    """User turns that the model writes itself, given the template up to where one begins."""
    opening, _, closing = _rendered(tokenizer, _MARK).partition(_MARK)
    added = tokenizer.added_tokens_decoder.items()
    special = {*tokenizer.all_special_ids, *(index for index, token in added if token.special)}
    start = _encoded(tokenizer, opening) or [tokenizer.bos_token_id or tokenizer.eos_token_id]
    turns = []
    for ids in write(start):
        end = next((at for at, token in enumerate(ids) if token in special), len(ids))
        text = tokenizer.decode(ids[:end])
        turns.append(text.partition(closing.split()[0])[0].strip() if closing.strip() else text)
    return [
        _encoded(tokenizer, _rendered(tokenizer, turn)) for turn in [*filter(None, turns)] or turns
    ]
