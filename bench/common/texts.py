"""Text for the language models: Debian's fortunes, and text that a model generates."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lifelong_kernels as lk

FORTUNES = Path("/usr/share/games/fortunes")
# Files in that folder, from the packages fortunes, fortunes-de and fortunes-es.
ENGLISH, GERMAN, SPANISH = "cookie", "de/zitate", "es/refranes.fortunes"


def token_blocks(path: Path, tokenizer: Any, length: int) -> Tensor:
    """Returns the start of a fortune file as rows of `length` tokens, in a fixed random order."""
    text = " ".join(path.read_text(encoding="utf-8-sig").replace("\n%\n", "\n").split())
    ids = torch.tensor(tokenizer(text[:400_000], verbose=False).input_ids)
    rows = ids[: len(ids) // length * length].view(-1, length)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def generate(model: Any, count: int, length: int, batch_size: int) -> list[dict[str, Tensor]]:
    """Has the model generate `count` texts at once, and returns them in batches.

    A text has up to `length` tokens, the starting token included.
    """
    (texts,) = lk.generated_batches(model, samples=count, tokens=length - 1, batch_size=count)
    return [
        {key: rows[start : start + batch_size] for key, rows in texts.items()}
        for start in range(0, count, batch_size)
    ]


@torch.no_grad()
def mean_loss(model: Any, batches: Iterable[Tensor]) -> float:
    """Returns the mean next-token loss over batches of token ids."""
    losses = [model(ids, labels=ids, use_cache=False).loss for ids in batches]
    return torch.stack(losses).mean().item()
