"""Debian's fortunes as blocks of tokens."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FORTUNES = Path("/usr/share/games/fortunes")


def blocks(path: Path, tokenizer: Any, length: int) -> Tensor:
    """In a fixed random order."""
    text = " ".join(path.read_text(encoding="utf-8-sig").replace("\n%\n", "\n").split())
    ids = torch.tensor(tokenizer(text[:400_000], verbose=False).input_ids)
    rows = ids[: len(ids) // length * length].view(-1, length)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
