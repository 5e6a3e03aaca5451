"""Batches of old data, from the user's data set or written by the model.

Some samples are *held out* for the budget, and the others serve to estimate the curvature.
"""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from .._checks import check_count
from .._compat import peft, trainers
from .._compat.modules import unwrap
from ..distributed.ranks import Ranks
from ..execution import Forward, causal_lm, placement
from .pacing import PROBE_POSITIONS, PROBE_TOKENS, tokens_in
from .writing import Writer, collate_texts, length_of, texts_in

# The samples in all, and how many of them are held out. One label tells far less than one text.
_FOR_TEXTS, _FOR_OTHERS = (256, 32), (1536, 512)

# How to make the budget's batches again from the user's data, which no checkpoint may hold. For
# `old_data` it has the "seed" that chose "count" samples, the most that were "held" out (None for
# all), and their "batch_size". For `prompts` it has "replies": each text's prompt number and reply.
# For batches that cannot be made again, it has only the name of the "file" that holds them.
Recipe = dict[str, Any]


class OldData:
    """Takes `protect`'s arguments and checks them at once. It reads nothing until `batches`."""

    def __init__(
        self,
        trainer: Any,
        data: Any,
        prompts: Iterable[Any] | None,
        forward: Forward | None,
        likelihood: str | None,
        samples: int | None,
        tokens: int,
    ) -> None:
        base = peft.base_model(unwrap(trainer.model))
        generates = getattr(base, "can_generate", bool)()
        causal = forward is causal_lm or (generates and not base.config.is_encoder_decoder)
        default_samples, self._held = _FOR_TEXTS if generates or causal else _FOR_OTHERS
        self._samples = check_count("samples", default_samples if samples is None else samples, 2)
        check_count("tokens", tokens)
        self.forward: Forward | None = causal_lm if causal else None
        if forward not in (None, causal_lm):  # the batches are made on the CPU
            self.forward = partial(placement.call_on_device, forward)
        self.likelihood, self._trainer, self._data = likelihood, trainer, data
        self._writes_texts = generates or causal
        self._held_batch_size = trainer.args.per_device_train_batch_size
        self._streamed: list[Any] = []  # the start of a stream, which may be readable only once
        is_plain = not peft.class_names(trainer, "trl") or trainers.is_sft_trainer(trainer)
        if not (is_plain or causal):
            raise ValueError(
                f"protect cannot read a {type(trainer).__name__}'s data; use a plain Trainer, or "
                "lk.Budget in a loop of your own"
            )
        if data is None and not causal:
            raise ValueError(
                f"a {type(base).__name__} cannot generate its own old data, as a causal language "
                "model can; pass old_data"
            )
        self._writer = Writer(trainer, prompts, tokens) if data is None else None
        if data is None:
            return
        if prompts is not None:
            raise ValueError("prompts are to generate old data; pass them or old_data, not both")
        if not is_plain:
            raise ValueError(
                f"a {type(trainer).__name__}'s data is no plain text; pass prompts, not old_data"
            )
        if isinstance(data, str | Tensor | Mapping | DataLoader):
            raise TypeError(
                f"old_data must be a data set like train_dataset, not a {type(data).__name__}"
            )

    def batches(self, ranks: Ranks, group: Any, estimates: bool) -> tuple[list[Any], list[Any]]:
        """This rank's held-out batches, and its batches for the estimate if there is to be one.

        Writing draws from torch's default generator, which all ranks must have seeded alike.
        """
        recipe = self._settings(estimates)
        if self._writer:
            rows = self._writer.write(recipe["count"], ranks, group)
        else:
            rows = self._sample(recipe)
        if len(rows) < 2:
            raise ValueError(f"old_data has {len(rows)} samples, and some must be kept apart")
        size = self._trainer.args.per_device_train_batch_size
        size = max(size, 4) if self._writer else size  # written texts are short
        held_rows, other_rows = _split(rows, recipe)
        if self._writer:  # so that the estimate runs on little padding
            other_rows.sort(key=length_of)
        self._held_batch_size = min(size, self._probe_rows(held_rows))
        held_out, rest = _cut(held_rows, self._held_batch_size), _cut(other_rows, size)
        local, seed = slice(ranks.rank, None, ranks.size), recipe["seed"]
        # Every rank collates every held-out batch, so random masks do not depend on the ranks.
        return self._collate(held_out, seed)[local], self._collate(rest[local], seed + 1)

    def recipe(self, held_out: list[Any], estimated: bool) -> Recipe | None:
        """The recipe for all ranks' `held_out` batches, or None if they hold no user data."""
        if not self._writer:
            return self._settings(estimated)
        if not self._writer.prompts:
            return None
        numbers = {tuple(prompt): number for number, prompt in enumerate(self._writer.prompts)}
        texts = map(texts_in, held_out)
        return {"replies": [[(numbers.get(tuple(p), 0), r) for p, r in batch] for batch in texts]}

    def rebuild(self, recipe: Recipe) -> list[Any]:
        """The batches that `recipe` describes, provided that the user has passed the same data."""
        if "replies" in recipe and self._writer and (prompts := self._writer.prompts):
            batches = recipe["replies"]
            return [collate_texts([(prompts[n % len(prompts)], r) for n, r in b]) for b in batches]
        if "replies" in recipe or self._writer:
            return []
        held_rows, _ = _split(self._sample(recipe), recipe)
        return self._collate(_cut(held_rows, recipe["batch_size"]), recipe["seed"])

    def _probe_rows(self, rows: list[Any]) -> int:
        """The most rows in a held-out batch, which is the least that the budget can measure."""
        if not self._writes_texts:
            return PROBE_POSITIONS
        lengths = (length_of(row) if self._writer else tokens_in(row) for row in rows)
        return ceil(PROBE_TOKENS * len(rows) / max(sum(lengths), 1))

    def _settings(self, estimates: bool) -> Recipe:
        count = self._samples if estimates else min(self._held, self._samples)
        held, size = self._held if estimates else None, self._held_batch_size
        return {"seed": self._trainer.args.seed, "count": count, "held": held, "batch_size": size}

    def _sample(self, recipe: Recipe) -> list[Any]:
        """Rows at random from a data set, or from the start of a stream, ready to collate."""
        data, count = self._data, recipe["count"]
        if not hasattr(data, "__len__") or isinstance(data, IterableDataset):
            if len(self._streamed) < count:
                with _seeded(recipe["seed"]):
                    self._streamed = [*islice(data, count)] or self._streamed
            data = self._streamed[:count]
        with _seeded(recipe["seed"]):
            chosen = torch.randperm(len(data), device="cpu")[:count]
            rows = [data[index] for index in chosen.tolist()]
        return trainers.prepare_rows(self._trainer, rows, recipe["seed"])

    def _collate(self, batches: list[list[Any]], seed: int) -> list[Any]:
        collate = collate_texts if self._writer else trainers.new_collator(self._trainer)
        with _seeded(seed):
            return [*map(collate, batches)]


def _split(rows: list[Any], recipe: Recipe) -> tuple[list[Any], list[Any]]:
    """The held-out rows, and the others."""
    held = min(recipe["held"], len(rows) // 2) if recipe["held"] else len(rows)
    return rows[:held], rows[held:]


def _cut(rows: list[Any], size: int) -> list[list[Any]]:
    return [rows[at : at + size] for at in range(0, len(rows), size)]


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
