"""Identifies a batch by a hash of its content, so that saved state need not hold the batch."""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from ..execution import trees


def digest(batch: Any) -> str:
    """The SHA-256 of a batch's values. Devices, strides and container classes do not count."""
    result = sha256()
    for chunk in _chunks(trees.plain(batch)):
        result.update(chunk)
    return result.hexdigest()


def find_batches(digests: Iterable[str], batches: Iterable[Any]) -> list[Any] | None:
    """The batch that has each digest, or None if any is not among `batches`."""
    by_digest = {digest(batch): batch for batch in batches}
    found = [by_digest.get(wanted) for wanted in digests]
    return None if any(batch is None for batch in found) else found


def _chunks(item: Any) -> Iterator[Any]:
    if isinstance(item, Tensor):
        yield f"{item.dtype}{tuple(item.shape)}".encode()
        values = item.detach().to_dense().cpu().flatten()
        yield values.new_empty(values.shape).copy_(values).view(torch.uint8).numpy()
    elif isinstance(item, dict | list):
        yield f"[{len(item)}".encode()
        for key in sorted(item, key=str) if isinstance(item, dict) else range(len(item)):
            yield repr(key).encode()
            yield from _chunks(item[key])
    else:  # the repr of any other object may hold its address
        yield repr(item if isinstance(item, str | bytes | int | float) else type(item)).encode()
