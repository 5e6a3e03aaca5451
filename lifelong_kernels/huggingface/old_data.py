"""This rank's batches of old data: those for the curvature, and those kept apart for the budget."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from .. import adapters, shards
from ..importance import causal_lm, generated_batches
from ..importance.forwards import Forward
from ..importance.ranks import Ranks
from ..importance.texts import IGNORED
from . import prompts
from .prompts import Ids

# Samples in all, and those of them that the budget gets. One label tells far less than a text.
_TEXTS, _OTHERS = (256, 32), (1536, 512)
_WRITTEN_AT_ONCE, _TURN = 32, 64  # texts; the most tokens in a user's turn
Text = tuple[Ids, Ids]  # a prompt, and what the model wrote after it


class OldData(NamedTuple):
    estimated: list[Any]
    held_out: list[Any]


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
        base = adapters.base_model(shards.unwrap(trainer.model))
        generates = getattr(base, "can_generate", bool)()
        causal = forward is causal_lm or (generates and not base.config.is_encoder_decoder)
        most, self._held = _TEXTS if generates or causal else _OTHERS
        self.forward = forward or (causal_lm if causal else None)
        self._trainer, self._data = trainer, data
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
        elif adapters.kinds(trainer, "trl") and not _is_sft(trainer):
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
        size, collate = self._trainer.args.per_device_train_batch_size, _padded
        if self._data is None:
            rows, size = self._written(ranks, group, count), max(size, 4)  # they are short
        else:
            rows = self._chosen(count)
            collate = self._trainer._get_collator_with_removed_columns(self._trainer.data_collator)
        if len(rows) < 2:
            raise ValueError(f"old_data has {len(rows)} samples, and some must be kept apart")
        held = min(self._held, len(rows) // 2) if estimated else len(rows)

        def own(rows: list[Any]) -> list[Any]:
            firsts = range(0, len(rows), size)[ranks.rank :: ranks.size]
            return [collate(rows[first : first + size]) for first in firsts]

        return OldData(own(rows[held:]), own(rows[:held]))

    def _chosen(self, count: int) -> list[Any]:
        """At random from a data set, or from the start of a stream; prepared as for training."""
        data, trainer = self._data, self._trainer
        if hasattr(data, "__len__") and not isinstance(data, IterableDataset):
            rows = [data[index] for index in torch.randperm(len(data))[:count].tolist()]
        else:
            rows = [*islice(data, count)]
            rows = [rows[index] for index in torch.randperm(len(rows))]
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


def _is_sft(trainer: Any) -> bool:
    return "SFTTrainer" in adapters.kinds(trainer, "trl")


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
