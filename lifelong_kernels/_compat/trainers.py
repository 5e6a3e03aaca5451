"""The internals of transformers' Trainer and TRL's SFTTrainer."""

from collections.abc import Callable
from copy import copy
from typing import Any

from .peft import class_names


def is_sft_trainer(trainer: Any) -> bool:
    return "SFTTrainer" in class_names(trainer, "trl")


def new_collator(trainer: Any) -> Callable[[list[Any]], Any]:
    """The collator that training uses. It is a copy, as a collator may start a random generator."""
    collator = copy(trainer.data_collator)
    if hasattr(collator, "create_rng"):
        collator.generator = None  # it starts again from its seed, whatever it has collated
    return trainer._get_collator_with_removed_columns(collator)


def prepare_rows(trainer: Any, rows: list[Any], seed: int) -> list[Any]:
    """Formats and tokenizes raw rows, if the trainer does that for its training data."""
    if not rows or not is_sft_trainer(trainer) or trainer._skip_prepare_dataset:
        return rows
    from datasets import Dataset  # TRL depends on it

    args = copy(trainer.args)
    args.seed = seed  # for `shuffle_dataset`
    settings = trainer.processing_class, args, False, trainer._formatting_func, "old"
    return [*trainer._prepare_dataset(Dataset.from_list(rows), *settings)]
