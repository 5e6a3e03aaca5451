"""A penalty's state as one safetensors file. docs/checkpoints.md has the format."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..distributed import sharding

KEY = "lifelong_kernels"  # in the file's metadata
_TENSOR = "/tensor"  # the key of a reference, which is no parameter's name


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy()) if tensor.numel() else 0  # type: ignore[arg-type]


def write(state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """The file appears whole or not at all. Sharded tensors are gathered on the first rank."""
    tensors: dict[str, Tensor] = {}
    meshes = {t.device_mesh for t in state["anchor"].values() if sharding.is_sharded(t)}
    writes = not any(any(mesh.get_coordinate()) for mesh in meshes)

    def described(item: Any, name: str) -> Any:
        if isinstance(item, Mapping):
            return {key: described(own, f"{name}/{key}") for key, own in item.items()}
        if isinstance(item, tuple):
            return [described(own, f"{name}/{index}") for index, own in enumerate(item)]
        if not isinstance(item, Tensor):
            return item
        whole = sharding.full_tensor(item)
        if not writes:
            return None
        real = torch.view_as_real(whole) if whole.is_complex() else whole
        tensors[name[1:]] = own = real.cpu().contiguous()
        return {_TENSOR: name[1:], "crc32": _checksum(own), "complex": whole.is_complex()}

    manifest, failed = json.dumps(described(state, "")), torch.ones(())
    try:
        if writes:
            with TemporaryDirectory(dir=Path(path).parent) as folder:
                draft = Path(folder, "draft")
                draft.touch()
                mode = draft.stat().st_mode  # the user's; safetensors makes a private file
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
    """Its tensors are mapped, so a rank holds no more of them than it copies."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder; name the penalty's file")
    try:
        with safe_open(path, "pt") as file:
            if (manifest := (file.metadata() or {}).get(KEY)) is None:
                raise ValueError(f"{str(path)!r} holds no penalty: penalty.save did not write it")

            def resolved(item: dict[str, Any]) -> Any:
                if _TENSOR not in item:
                    return item
                tensor = file.get_tensor(item[_TENSOR])
                if _checksum(tensor) != item["crc32"]:
                    raise ValueError(f"{str(path)!r} is damaged: {item[_TENSOR]!r} has changed")
                return torch.view_as_complex(tensor) if item["complex"] else tensor

            return json.loads(manifest, object_hook=resolved)
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{str(path)!r} is truncated, or no saved penalty: {error}") from error
