"""A budget's state dict as one file in torch's format, which is a zip archive with checksums."""

import os
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

_CHUNK = 1 << 24  # bytes that are read at a time


def write(state: Any, path: str | os.PathLike[str], must_load: bool = False) -> None:
    """Writes the file atomically. With `must_load`, it refuses objects that `read` would."""
    with_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with TemporaryDirectory(dir=Path(path).parent) as folder:
            torch.save(state, draft := Path(folder, "budget"))
            unsafe = must_load and torch.serialization.get_unsafe_globals_in_checkpoint(draft)
            if unsafe:
                raise ValueError(
                    f"the batches hold a {unsafe[0]}, which cannot be loaded safely; remove such "
                    "items from them, or save with batches=False"
                )
            draft.replace(path)
    finally:
        torch.serialization.set_crc32_options(with_checksums)


def read(path: str | os.PathLike[str]) -> Any:
    """Verifies the checksums, which `torch.load` does not. The tensors are memory-mapped."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # A checksum is 0 if the program that saved it had switched checksums off.
                for member in (member for member in archive.infolist() if member.CRC):
                    with archive.open(member) as content:
                        while content.read(_CHUNK):
                            pass
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception as error:  # a damaged archive or pickle raises errors of many classes
            raise ValueError(
                f"{str(path)!r} is damaged, truncated or no saved budget: {error}"
            ) from error
