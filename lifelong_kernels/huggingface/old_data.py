"""This rank's batches of old data: those for the curvature, and those kept apart for the budget."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from .._compat import peft
from ..distributed import sharding
from ..distributed.ranks import Ranks
from ..execution import IGNORED, Forward, causal_lm, generated_batches
from . import prompts
from .prompts import Ids

# Samples in all, and those of them that the budget gets. One label tells far less than a text.
_TEXTS, _OTHERS = (256, 32), (1536, 512)
_WRITTEN_AT_ONCE, _TURN = 32, 64  # texts; the most tokens in a user's turn
Text = tuple[Ids, Ids]  # a prompt, and what the model wrote after it


class OldData(NamedTuple):
    estimated: list[Any]
    held_out: list[Any]


# How to make the budget's batches again from the user's data, which no checkpoint may hold. For
# `old_data` it has the "seed" that chose "count" samples, how many were "held" out, and the
# "batch_size". For `prompts` it has "replies": in each batch, each prompt's index and the reply.
Recipe = dict[str, Any]


class Source:
    """Checks its arguments at once, and reads or writes nothing until `batches`."""

    def __init__(
        self,
        trainer: Any,
        data: Any,
        starts: Any,
        forward: Forward | None,
        samples: int | None,
        tokens: int,
    ) -> None:
        base = peft.base_model(sharding.unwrap(trainer.model))
        generates = getattr(base, "can_generate", bool)()
        causal = forward is causal_lm or (generates and not base.config.is_encoder_decoder)
        most, self._held = _TEXTS if generates or causal else _OTHERS
        self.forward = forward or (causal_lm if causal else None)
        self._trainer, self._data = trainer, data
        self._starts: list[Ids] | None = None
        self._streamed: list[Any] = []  # a stream may be readable only once
        positions = getattr(getattr(base, "config", None), "max_position_embeddings", None)
        adapter = getattr(trainer.model, "active_peft_config", None)
        self._room = (positions or 1 << 30) - (getattr(adapter, "num_virtual_tokens", None) or 0)
        self._samples, self._tokens = most if samples is None else samples, tokens
        for name, number, least in ("samples", self._samples, 2), ("tokens", tokens, 1):
            if not isinstance(number, int) or number < least:
                raise ValueError(
                    f"{name} must be a whole number of at least {least}, not {number!r}"
                )
        if data is None:
            if not causal:
                raise ValueError(
                    f"a {type(base).__name__} cannot write its own old data, as a causal language "
                    "model can; pass old_data"
                )
            self._tokenizer = prompts.tokenizer_of(trainer)
            self._starts = None if starts is None else prompts.tokenized(starts, self._tokenizer)
            self._tokens_after(self._starts, tokens)
        elif starts is not None:
            raise ValueError("prompts are for writing old data; pass them or old_data, not both")
        elif peft.class_names(trainer, "trl") and not _is_sft(trainer):
            raise ValueError(
                f"a {type(trainer).__name__}'s data is no plain text; pass prompts, not old_data"
            )
        elif isinstance(data, str | Tensor | Mapping | DataLoader):
            raise TypeError(
                f"old_data must be a data set like train_dataset, not a {type(data).__name__}"
            )

    def batches(self, ranks: Ranks, group: Any, estimated: bool) -> OldData:
        """It draws from the default generator, which all ranks must have seeded alike."""
        count = self._samples if estimated else min(self._held, self._samples)
        size, seed = self._trainer.args.per_device_train_batch_size, self._trainer.args.seed
        if self._data is None:
            rows, size = self._written(ranks, group, count), max(size, 4)  # they are short
        else:
            rows = self._chosen(count, seed)
        if len(rows) < 2:
            raise ValueError(f"old_data has {len(rows)} samples, and some must be kept apart")
        held = min(self._held, len(rows) // 2) if estimated else len(rows)
        mine = slice(ranks.rank, None, ranks.size)
        # Every rank collates every held-out batch, so random masks do not depend on the ranks.
        held_out = self._collated(rows[:held], size, seed)[mine]
        return OldData(self._collated(rows[held:], size, seed + 1, mine), held_out)

    def recipe(self, batches: list[Any], estimated: bool) -> Recipe | None:
        """For the budget's `batches`. None if the model wrote them from nothing of the user's."""
        if self._starts is not None:
            index = {tuple(prompt): number for number, prompt in enumerate(self._starts)}
            texts = (map(_text, batch["input_ids"], batch["labels"]) for batch in batches)
            return {"replies": [[(index.get(tuple(p), 0), r) for p, r in row] for row in texts]}
        if self._data is None:
            return None
        args = self._trainer.args
        count = self._samples if estimated else min(self._held, self._samples)
        return {
            "seed": args.seed,
            "count": count,
            "held": self._held if estimated else None,
            "batch_size": args.per_device_train_batch_size,
        }

    def rebuild(self, recipe: Recipe) -> list[Any]:
        """The batches that a recipe describes, if the user has passed the same data again."""
        if "replies" in recipe:
            starts = self._starts or [[0]]
            texts = ([(starts[i % len(starts)], r) for i, r in row] for row in recipe["replies"])
            return [*map(_padded, texts)]
        if self._data is None:
            return []
        rows = self._chosen(recipe["count"], recipe["seed"])
        held = min(recipe["held"], len(rows) // 2) if recipe["held"] else len(rows)
        return self._collated(rows[:held], recipe["batch_size"], recipe["seed"])

    def _collated(
        self, rows: list[Any], size: int, seed: int, chosen: slice = slice(None)
    ) -> list[Any]:
        collate, trainer = _padded, self._trainer
        if self._data is not None:  # a copy, as a collator may start a generator of its own
            collate = trainer._get_collator_with_removed_columns(copy(trainer.data_collator))
        with _seeded(seed):
            return [
                collate(rows[first : first + size]) for first in range(0, len(rows), size)[chosen]
            ]

    def _chosen(self, count: int, seed: int) -> list[Any]:
        """At random from a data set, or from the start of a stream; prepared as for training."""
        data, trainer = self._data, self._trainer
        with _seeded(seed):
            if not hasattr(data, "__len__") or isinstance(data, IterableDataset):
                if len(self._streamed) < count:
                    with _seeded(seed):
                        self._streamed = [*islice(data, count)] or self._streamed
                data = self._streamed[:count]
            rows = [data[index] for index in torch.randperm(len(data))[:count].tolist()]
        if not rows or not _is_sft(trainer) or trainer._skip_prepare_dataset:
            return rows
        from datasets import Dataset  # which SFTTrainer, that tokenizes for its user, depends on

        settings = trainer.processing_class, trainer.args, False, trainer._formatting_func, "old"
        return [*trainer._prepare_dataset(Dataset.from_list(rows), *settings)]

    def _tokens_after(self, starts: list[Ids] | None, wanted: int) -> int:
        """As many as the model has room for. One long prompt must not cut every text short."""
        longest = max(map(len, starts or [[0]]))
        if (left := self._room - longest) < min(wanted, self._room // 2):
            raise ValueError(
                f"a prompt of {longest} tokens leaves only {max(left, 0)} of the model's "
                f"{self._room} positions to write in; leave it out, or lower tokens="
            )
        return min(wanted, left)

    def _written(self, ranks: Ranks, group: Any, count: int) -> list[Any]:
        """The model's own texts. Those of a chat model are its replies."""
        model, starts = self._trainer.model, self._starts

        def write(starts: list[Ids] | None, tokens: int) -> list[Text]:
            batches = generated_batches(
                model,
                samples=count,
                tokens=self._tokens_after(starts, tokens),
                batch_size=_WRITTEN_AT_ONCE,
                prompts=starts,
                generator=torch.default_generator,
                group=group,
            )
            own = [text for b in batches for text in map(_text, b["input_ids"], b["labels"])]
            texts = sorted(ranks.gather(own))  # as on any number of ranks
            return [texts[index] for index in torch.randperm(len(texts))]

        if starts is not None:  # there may be more than are used, and in some order
            starts = [starts[index] for index in torch.randperm(len(starts))[:count]]
        elif prompts.is_for_chats(self._tokenizer):
            turn = min(_TURN, self._tokens, self._room // 4)
            starts = prompts.invented(self._tokenizer, lambda s: [t for _, t in write([s], turn)])
        return write(starts, self._tokens)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Makes a data set's augmentations and a collator's masks repeatable."""
    with torch.random.fork_rng(devices=[]), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield


def _is_sft(trainer: Any) -> bool:
    return "SFTTrainer" in peft.class_names(trainer, "trl")


def _text(ids: Tensor, labels: Tensor) -> Text:
    own = labels != IGNORED
    return ids[: int(own.byte().argmax())].tolist(), ids[own].tolist()


def _padded(texts: list[Text]) -> dict[str, Tensor]:
    def rows(lists: Iterable[Ids], padding: int) -> Tensor:
        return nn.utils.rnn.pad_sequence([*map(torch.tensor, lists)], True, padding)

    return {
        "input_ids": rows((prompt + own for prompt, own in texts), 0),
        "attention_mask": rows(([1] * len(prompt + own) for prompt, own in texts), 0),
        "labels": rows(([IGNORED] * len(prompt) + own for prompt, own in texts), IGNORED),
    }
