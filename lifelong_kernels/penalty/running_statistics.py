"""Running statistics. They move with the data and have no gradient, so no term can hold them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.modules import module_buffers
from .names import Names

KEYS = ("running_mean", "running_var")


class Record(NamedTuple):
    """A layer's statistics when they were consolidated."""

    name: str
    values: tuple[Tensor, ...]  # in the order of KEYS, on the CPU


Records = dict[nn.Module, Record]


def _live(layer: nn.Module) -> list[Tensor]:
    """Its buffers in the order of KEYS, or none."""
    own = module_buffers(layer)
    found = [own[key] for key in KEYS] if KEYS[0] in own and KEYS[1] in own else []
    usable = (t is not None and not (nn.parameter.is_lazy(t) or t.is_meta) for t in found)
    return found if all(usable) else []


def recorded(model: nn.Module, names: Names) -> Records:
    return {
        layer: Record(names.modules[layer].name, tuple(t.detach().cpu().clone() for t in live))
        for layer in model.modules()
        if (live := _live(layer))
    }


def followed(records: Records, names: Names) -> Records:
    """A record stays with its layer, or goes to one that has taken over its place and its
    statistics, as SyncBatchNorm does."""
    found = {}
    for layer, record in records.items():
        heir = layer if layer in names.modules else names.layers.get(record.name)
        if heir is None or not (live := _live(heir)) or len(live[0]) < len(record.values[0]):
            continue
        if heir is layer or all(
            a.cpu().equal(b.cpu()) for a, b in zip(live, _live(layer), strict=False)
        ):
            found[heir] = record._replace(name=names.modules[heir].name)
    return found


def _train_the_children(layer: nn.Module, mode: bool = True) -> nn.Module:
    type(layer).train(layer, mode)
    layer.training = False
    return layer


def _keep_the_statistics() -> None:
    """`update_bn` resets them, and would count on training mode to fill them again."""


@torch.no_grad()
def hold(records: Records) -> None:
    """Each layer gets its record back, and stays in evaluation mode whatever `train()` says."""
    for layer, record in records.items():
        for live, value in zip(_live(layer), record.values, strict=True):
            live.data[: len(value)] = value  # a pending backward pass may have saved this version
        vars(layer)["train"] = partial(_train_the_children, layer)
        vars(layer)["reset_running_stats"] = _keep_the_statistics
        layer.training = False


def let_go(layers: Iterable[nn.Module], training: bool) -> None:
    for layer in layers:
        if getattr(vars(layer).get("train"), "func", None) is _train_the_children:
            del vars(layer)["train"], vars(layer)["reset_running_stats"]
            layer.training = training


@torch.no_grad()
def drifts(records: Records) -> Iterator[tuple[str, float]]:
    """Each buffer's name, and its root mean square distance from the record."""
    for layer, record in records.items():
        for key, live, value in zip(KEYS, _live(layer), record.values, strict=False):
            gap = live.cpu().double()[: len(value)] - value
            yield f"{record.name}.{key}".removeprefix("."), gap.square().mean().sqrt().item()


def pack(records: Records) -> dict[str, Any]:
    return {r.name: dict(zip(KEYS, r.values, strict=True)) for r in records.values()}


def unpack(saved: Mapping[str, Any], names: Names, fits: Callable[..., bool]) -> Records:
    records = {}
    for name, own in saved.items():
        layer = names.find_layer(name, "the saved penalty")
        values = [torch.as_tensor(own[key], dtype=torch.float64, device="cpu") for key in KEYS]
        live = _live(layer)
        if not (live and all(fits(v.shape, t.shape) for v, t in zip(values, live, strict=True))):
            raise ValueError(f"the saved running statistics of {name!r} do not fit that layer")
        exact = (v.to(t.dtype, copy=True) for v, t in zip(values, live, strict=True))
        records[layer] = Record(names.modules[layer].name, tuple(exact))
    return records
