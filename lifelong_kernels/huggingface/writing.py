"""Has a causal language model write its own old data."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import peft
from .._compat.modules import unwrap
from ..distributed.ranks import Ranks
from ..execution import IGNORED, config_value, generated_batches
from .prompts import (
    Ids,
    find_tokenizer,
    has_chat_template,
    invent_prompts,
    tokenize_prompts,
    varied_starts,
)

_BATCH_SIZE = 32  # texts that are written at once
_USER_TURN = 64  # the most tokens in a user's turn that a chat model invents
Text = tuple[Ids, Ids]  # a prompt, and the model's reply


class Writer:
    """Writes after the user's `prompts`, or else texts of two kinds.

    Half of those start at the BOS token, or are a chat model's replies to turns that it invents.
    Such texts cover little of what a model knows, so the other half are plain texts that start
    with varied tokens.
    """

    def __init__(self, trainer: Any, prompts: Iterable[Any] | None, tokens: int) -> None:
        self._trainer, self._tokens, self._tokenizer = trainer, tokens, find_tokenizer(trainer)
        base = peft.base_model(unwrap(trainer.model))
        adapter = getattr(trainer.model, "active_peft_config", None)
        self._context = config_value(base, "max_position_embeddings") or 1 << 30
        self._context -= getattr(adapter, "num_virtual_tokens", None) or 0  # as in prompt tuning
        self.prompts = None if prompts is None else tokenize_prompts(prompts, self._tokenizer)
        self._tokens_after(self.prompts, tokens)  # refuses a prompt that is too long

    def write(self, count: int, ranks: Ranks, group: Any) -> list[Text]:
        """Returns all ranks' texts, in a random order that is the same on any number of ranks."""

        def generate(prompts: list[Ids] | None, tokens: int, count: int) -> list[Text]:
            batches = generated_batches(
                self._trainer.model,
                samples=count,
                tokens=self._tokens_after(prompts, tokens),
                batch_size=_BATCH_SIZE,
                prompts=prompts,
                generator=torch.default_generator,
                group=group,
            )
            return _shuffled(sorted(ranks.gather([t for b in batches for t in texts_in(b)])))

        if self.prompts is not None:
            return generate(_shuffled(self.prompts)[:count], self._tokens, count)
        # Without the tokenizer it is unknown whether the model needs a BOS token.
        varied, prompts = 0 if self._tokenizer is None else count // 2, None
        if has_chat_template(self._tokenizer):
            length = min(_USER_TURN, self._tokens, self._context // 4)
            write_turns = partial(generate, tokens=length, count=count - varied)
            prompts = invent_prompts(self._tokenizer, lambda start: write_turns([start]))
        texts = generate(prompts, self._tokens, count - varied)
        if varied:
            starts = _shuffled(varied_starts(self._tokenizer, (reply for _, reply in texts)))
            texts += generate(starts[:varied] or prompts, self._tokens, varied)
        return _shuffled(texts)

    def _tokens_after(self, prompts: list[Ids] | None, wanted: int) -> int:
        """How many tokens fit after the longest prompt. It raises if that cuts every text short."""
        longest = max(map(len, prompts or [[0]]))
        if (left := self._context - longest) < min(wanted, self._context // 2):
            raise ValueError(
                f"a prompt of {longest} tokens leaves only {max(left, 0)} of the model's "
                f"{self._context} positions to write in; leave it out, or lower tokens="
            )
        return min(wanted, left)


def _shuffled(items: list[Any]) -> list[Any]:
    return [items[index] for index in torch.randperm(len(items), device="cpu")]


def length_of(text: Text) -> int:
    return sum(map(len, text))


def texts_in(batch: dict[str, Tensor]) -> list[Text]:
    """Undoes `collate_texts`. The tokens that have a label are the reply."""
    rows = zip(batch["input_ids"], batch["labels"] != IGNORED, strict=True)
    return [(ids[: int(mask.byte().argmax())].tolist(), ids[mask].tolist()) for ids, mask in rows]


def collate_texts(texts: list[Text]) -> dict[str, Tensor]:
    """A batch for `lk.causal_lm`, padded on the right, with labels on the replies only."""

    def padded(rows: Iterable[Ids], padding: int) -> Tensor:
        tensors = [torch.tensor(row, device="cpu") for row in rows]
        return nn.utils.rnn.pad_sequence(tensors, True, padding)

    return {
        "input_ids": padded((prompt + reply for prompt, reply in texts), 0),
        "attention_mask": padded(([1] * len(prompt + reply) for prompt, reply in texts), 0),
        "labels": padded(([IGNORED] * len(prompt) + reply for prompt, reply in texts), IGNORED),
    }
