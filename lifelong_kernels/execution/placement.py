"""The devices of a model, and moving batches to and between them."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._compat.dtensor import compute_device
from ..distributed.ranks import Ranks
from . import trees

_CPU = torch.device("cpu")


def model_devices(model: nn.Module) -> tuple[torch.device, ...]:
    """The devices on which the model computes, in the order of its parameters.

    A weight that accelerate has offloaded is on the meta device, which is not among them.
    """
    devices = dict.fromkeys(map(compute_device, model.parameters()))
    return tuple(device for device in devices if device.type != "meta") or (_CPU,)


def input_device(model: nn.Module) -> torch.device:
    """The device of the first parameter, or of the input embedding if a split model names one."""
    devices = model_devices(model)
    if len(devices) == 1:
        return devices[0]
    try:
        device = compute_device(model.get_input_embeddings().weight)  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return devices[0]
    return device if device in devices else devices[0]


def mover(model: nn.Module, cast: bool = True) -> Callable[[Any], Any]:
    """A function that moves a batch to the model's input device.

    A tensor that is on another of the model's accelerators stays there. With `cast`, floats take
    the model's dtype if it has just one.
    """
    first, *others = model.parameters()
    uniform = cast and first.is_floating_point() and all(p.dtype == first.dtype for p in others)
    device, accelerators = input_device(model), set(model_devices(model)) - {_CPU}

    def move(item: Any) -> Any:
        dtype = first.dtype if uniform and item.data.is_floating_point() else None
        return item.to(item.data.device if item.data.device in accelerators else device, dtype)

    # PackedSequence.to keeps the lengths on the CPU, where they must be.
    return partial(trees.mapped, move, is_leaf=lambda x: isinstance(x, Tensor | PackedSequence))


def call_on_device(forward: Callable[[nn.Module, Any], Any], model: nn.Module, batch: Any) -> Any:
    """Calls a user's `forward` on a batch that this library has made, and so must place."""
    return forward(model, mover(model, cast=False)(batch))


def on_host(tree: Any) -> Any:
    return trees.mapped(Tensor.cpu, tree)


def placed_like(batches: list[Any], examples: list[Any]) -> list[Any]:
    """The batches with each tensor on the device that the examples have under the same keys.

    A tensor with no counterpart goes to the examples' first accelerator, if they have one.
    """
    found = (trees.leaves_by_path(example).items() for example in examples)
    devices = {path: tensor.device for path, tensor in chain.from_iterable(found)}
    default = next((device for device in devices.values() if device != _CPU), _CPU)
    return [
        _placed(batch, (devices.get(path, default) for path in trees.leaves_by_path(batch)))
        for batch in batches
    ]


def gather_batches(batches: list[Any], model: nn.Module, ranks: Ranks) -> list[Any]:
    """Every rank's batches, placed on this rank's devices as they were on the sender's.

    They travel on the host, because a pickled tensor would arrive on the sender's device.
    """
    if ranks.size == 1:
        return batches
    ours = model_devices(model)

    def received(batch: Any, devices: list[torch.device], theirs: Iterable[torch.device]) -> Any:
        counterparts = dict(zip(theirs, ours, strict=False))
        # With no index, torch takes this process's current device.
        return _placed(batch, (counterparts.get(d, torch.device(d.type)) for d in devices))

    sent = [(on_host(batch), _devices_in(batch), ours) for batch in batches]
    return [received(*each) for each in ranks.gather(sent)]


def _devices_in(batch: Any) -> list[torch.device]:
    return [tensor.device for tensor in trees.leaves(batch)]


def _placed(batch: Any, devices: Iterable[torch.device]) -> Any:
    remaining = iter(devices)
    return trees.mapped(lambda tensor: tensor.to(next(remaining)), batch)
