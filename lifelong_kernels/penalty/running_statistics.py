"""Running statistics, as in BatchNorm. They have no gradient, so no term can protect them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.modules import module_buffers
from .names import Names

_KEYS = ("running_mean", "running_var")


class Record(NamedTuple):
    """A layer's statistics when they were consolidated."""

    name: str
    values: tuple[Tensor, ...]  # in the order of _KEYS, on the CPU


Records = dict[nn.Module, Record]


class RunningStatistics:
    """The recorded statistics of a model's layers, and whether the layers are held at them."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.held = model, False
        self._records: Records = {}

    def current(self, names: Names) -> Records:
        """What a `consolidate` records now. Held layers keep the records that they have."""
        records = {
            layer: Record(names.modules[layer].name, tuple(t.detach().cpu().clone() for t in live))
            for layer in self._model.modules()
            if (live := _buffers(layer))
        }
        return records | self._records if self.held else records

    def hold(self, held: bool, has_terms: bool) -> None:
        """Implements `penalty.hold_statistics`."""
        if not held:  # release every layer, even one that another Penalty holds
            self._release(self._model.modules())
        missing = held and has_terms and not self._records  # a loaded penalty may have none
        self.replace(self.current(Names(self._model)) if missing else self._records, held)

    def replace(self, records: Records, held: bool) -> None:
        """Takes new records. If `held`, each layer gets its record and stays in evaluation mode."""
        if self.held:
            self._release(self._records)
        self._records, self.held = records, held
        for layer, record in records.items() if held else ():
            for live, value in zip(_buffers(layer), record.values, strict=True):
                live.data[: len(value)] = value  # `data`, as autograd may have saved this version
            vars(layer)["train"] = partial(_train_only_children, layer)
            vars(layer)["reset_running_stats"] = _keep
            layer.training = False

    def relocate(self, names: Names) -> None:
        """Follows a change of the model. A record passes to a layer that has taken over the old
        layer's name and statistics, as SyncBatchNorm does."""
        records = {}
        for old, record in self._records.items():
            new = old if old in names.modules else names.layers.get(record.name)
            if new is None or not (live := _buffers(new)) or len(live[0]) < len(record.values[0]):
                continue
            pairs = zip(live, _buffers(old), strict=False)
            if new is old or all(a.cpu().equal(b.cpu()) for a, b in pairs):
                records[new] = record._replace(name=names.modules[new].name)
        self.replace(records, self.held)

    def drifts(self) -> Iterator[tuple[str, float]]:
        """Each buffer's name, and its root mean square distance from the record."""
        for layer, record in self._records.items():
            for key, live, value in zip(_KEYS, _buffers(layer), record.values, strict=False):
                gap = live.cpu().double()[: len(value)] - value
                yield f"{record.name}.{key}".removeprefix("."), gap.square().mean().sqrt().item()

    def recorded(self) -> dict[Tensor, Tensor]:
        """The record of each buffer."""
        return {
            live: value
            for layer, record in self._records.items()
            for live, value in zip(_buffers(layer), record.values, strict=False)
        }

    def export(self) -> dict[str, Any]:
        return {r.name: dict(zip(_KEYS, r.values, strict=True)) for r in self._records.values()}

    def read(self, saved: Mapping[str, Any], names: Names, fits: Callable[..., bool]) -> Records:
        """Checks and copies what `export` returned, for `replace`."""
        records = {}
        for name, by_key in saved.items():
            layer = names.find_layer(name, "the saved penalty")
            values = [torch.as_tensor(by_key[k], dtype=torch.float64, device="cpu") for k in _KEYS]
            pairs = [*zip(values, _buffers(layer), strict=False)]
            if not (pairs and all(fits(value.shape, live.shape) for value, live in pairs)):
                raise ValueError(f"the saved running statistics of {name!r} do not fit that layer")
            exact = tuple(value.to(live.dtype, copy=True) for value, live in pairs)
            records[layer] = Record(names.modules[layer].name, exact)
        return records

    def _release(self, layers: Iterable[nn.Module]) -> None:
        for layer in layers:
            if getattr(vars(layer).get("train"), "func", None) is _train_only_children:
                del vars(layer)["train"], vars(layer)["reset_running_stats"]
                layer.training = self._model.training


def _buffers(layer: nn.Module) -> list[Tensor]:
    """A layer's running statistics in the order of _KEYS, or [] if it has none."""
    buffers = module_buffers(layer)
    found = [buffers[key] for key in _KEYS] if _KEYS[0] in buffers and _KEYS[1] in buffers else []
    usable = (t is not None and not (nn.parameter.is_lazy(t) or t.is_meta) for t in found)
    return found if all(usable) else []


def _train_only_children(layer: nn.Module, mode: bool = True) -> nn.Module:
    """Replaces a held layer's `train`."""
    type(layer).train(layer, mode)
    layer.training = False
    return layer


def _keep() -> None:
    """Replaces a held layer's `reset_running_stats`, which `update_bn` calls before it refills."""
