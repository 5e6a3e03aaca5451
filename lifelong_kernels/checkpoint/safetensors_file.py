"""A penalty's state dict as one safetensors file.

The file's metadata holds the state dict as JSON, with each tensor replaced by a reference to it.
"""

import json
import os
import zlib
from collections.abc import Mapping, Set
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..distributed import sharding

KEY = "lifelong_kernels"  # in the file's metadata
_TENSOR = "/tensor"  # marks a reference to a tensor; no parameter can have this name


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy()) if tensor.numel() else 0  # type: ignore[arg-type]


def write(state: Mapping[str, Any], path: str | os.PathLike[str], meshes: Set[Any]) -> None:
    """Writes the file atomically. All ranks of the `meshes` call this, and the first writes."""
    tensors: dict[str, Tensor] = {}
    writes = not any(any(mesh.get_coordinate()) for mesh in meshes)

    def to_json(item: Any, name: str) -> Any:
        if isinstance(item, Mapping):
            return {key: to_json(child, f"{name}/{key}") for key, child in item.items()}
        if isinstance(item, tuple):
            return [to_json(child, f"{name}/{index}") for index, child in enumerate(item)]
        if not isinstance(item, Tensor):
            return item
        whole = sharding.full_tensor(item)
        if not writes:
            return None
        real = torch.view_as_real(whole) if whole.is_complex() else whole
        tensors[name[1:]] = stored = real.cpu().contiguous()
        return {_TENSOR: name[1:], "crc32": _checksum(stored), "complex": whole.is_complex()}

    manifest, failed = json.dumps(to_json(state, "")), torch.ones((), device="cpu")
    try:
        if writes:
            with TemporaryDirectory(dir=Path(path).parent) as folder:
                draft = Path(folder, "draft")
                draft.touch()
                mode = draft.stat().st_mode  # from the user's umask, which safetensors ignores
                save_file(tensors, draft, {"format": "pt", KEY: manifest})
                draft.chmod(mode)
                draft.replace(path)
        failed.zero_()
    finally:
        for mesh in meshes:  # so no rank returns before the file exists
            sharding.all_reduce(failed, "MAX", mesh.get_all_groups(), mesh.device_type)
    if failed:
        raise OSError(f"the first rank could not write {str(path)!r}; its error names the cause")


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the state dict. Its tensors are memory-mapped, and their checksums are verified."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder; name the penalty's file")
    try:
        with safe_open(path, "pt") as file:
            if (manifest := (file.metadata() or {}).get(KEY)) is None:
                raise ValueError(f"{str(path)!r} holds no penalty: penalty.save did not write it")

            def resolve_reference(item: dict[str, Any]) -> Any:
                if _TENSOR not in item:
                    return item
                tensor = file.get_tensor(item[_TENSOR])
                if _checksum(tensor) != item["crc32"]:
                    raise ValueError(f"{str(path)!r} is damaged: {item[_TENSOR]!r} has changed")
                return torch.view_as_complex(tensor) if item["complex"] else tensor

            return json.loads(manifest, object_hook=resolve_reference)
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{str(path)!r} is truncated, or no saved penalty: {error}") from error
