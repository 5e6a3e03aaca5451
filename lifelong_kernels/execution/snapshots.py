"""Snapshots of what a forward pass may write to: the batch, attributes, weights and buffers."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from operator import is_
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat import autograd
from ..distributed.sharding import is_sharded, local, sum_scalars
from . import trees

_CONTAINERS = {dict, OrderedDict, defaultdict, list, deque, set}
_SMALL_BYTES = 1 << 18  # a buffer up to this size is copied without waiting for a write


class ContainerSnapshot:
    """The items of the dictionaries, lists and sets among `candidates`."""

    def __init__(self, candidates: Iterable[Any]) -> None:
        containers = {id(each): each for each in candidates if type(each) in _CONTAINERS}.values()
        self._filled = [(each, each.copy()) for each in containers if each]
        self._empty = [each for each in containers if not each]  # most are: a module's hooks

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, items in self._filled:
            if not _same_items(container, items):
                container.clear()
                (container.update if isinstance(items, dict | set) else container.extend)(items)


def _same_items(a: Any, b: Any) -> bool:
    same = len(a) == len(b) and all(map(is_, a, b))
    return same and (not isinstance(a, dict) or all(map(is_, a.values(), b.values())))


class BatchSnapshot(ContainerSnapshot):
    """A batch, from which a forward pass may pop the labels, or whose input it may scale in place.

    Without `copy_tensors`, a write to one of the batch's tensors is detected but cannot be undone.
    """

    def __init__(self, batch: Any, copy_tensors: bool) -> None:
        super().__init__(trees.containers(batch))
        self.was_written = False
        self._tensors = [
            (tensor, autograd.version(tensor), tensor.detach().clone() if copy_tensors else None)
            for tensor in trees.leaves(batch)
        ]

    def restore(self) -> None:
        super().restore()
        for tensor, version, values in self._tensors:
            if autograd.version(tensor) == version:
                continue
            if values is None:
                raise ValueError(
                    f"the model wrote to a tensor of shape {tuple(tensor.shape)} in this batch but "
                    "to none in the first, so we kept no copy; have the model clone its input"
                )
            tensor.detach().copy_(values)
            self.was_written = True


class AttributeSnapshot(ContainerSnapshot):
    """Each module's class and attributes, and what lies one level below them.

    That level is the items of a container, and the attributes of a weight or of another object,
    such as a quantizer's state.
    """

    def __init__(self, model: nn.Module) -> None:
        self._classes = [(module, type(module)) for module in model.modules()]
        objects: list[Any] = [*model.modules(), *model.parameters()]
        items = [item for each in objects for item in vars(each).values()]
        objects += [item for item in items if not (callable(item) or isinstance(item, ModuleType))]
        super().__init__([*(getattr(each, "__dict__", None) for each in objects), *items])

    def restore(self) -> None:
        for module, kind in self._classes:
            if type(module) is not kind:  # a lazy module changes its class on its first call
                module.__class__ = kind
        super().restore()


class TensorSnapshot:
    """The values of the model's weights, buffers and other tensors.

    Small buffers are copied at once. A copy of the weights would not fit, so a weight is copied
    just before an op writes to it. Watching for such ops slows every op, so a model that writes
    nothing at first is no longer watched. Checksums then show whether it wrote later.
    """

    def __init__(self, model: nn.Module) -> None:
        self.watched = True
        self._named = dict([*model.named_parameters(), *model.named_buffers()])
        weights: list[Any] = list(model.parameters())
        weights += [item for weight in weights for item in vars(weight).values()]  # such as scales
        attributes = [item for module in model.modules() for item in vars(module).values()]
        for item in [item for item in attributes if type(item) in _CONTAINERS and item]:
            members = item.values() if isinstance(item, dict) else item
            attributes += [member for member in members if not isinstance(member, nn.Parameter)]
        buffers = [*dict.fromkeys(filter(_is_plain, (*model.buffers(), *attributes)))]
        self._tensors = [(t, t.detach()) for t in (*filter(_is_plain, weights), *buffers)]
        self._uncopied = {tensor.untyped_storage() for tensor, _ in self._tensors}
        self._copies: list[tuple[Tensor, Tensor]] = []
        for buffer in buffers:
            if buffer.untyped_storage().nbytes() <= _SMALL_BYTES:
                self._before_write(buffer)
        self._small_copies = len(self._copies)
        self._checksums: list[tuple[str, Tensor, Tensor]] | None = None

    def watching(self) -> AbstractContextManager[Any]:
        """A context for each forward and backward pass."""
        if self.watched:
            return autograd.write_watcher(self._before_write)
        if self._checksums is None:
            shards = ((name, local(tensor)) for name, tensor in self._named.items())
            # Detached, as the model may point a tensor at other memory, which `restore` undoes.
            plain = [(name, shard.detach()) for name, shard in shards if _is_plain(shard)]
            # Weights can share one flat storage, which is summed once.
            storages = {t.untyped_storage(): (name, t) for name, t in reversed(plain)}
            for memory, _ in self._copies:
                storages.pop(memory.untyped_storage(), None)
            self._checksums = [(name, t, _checksum(t)) for name, t in storages.values()]
        return nullcontext()

    def stop_watching_if_unwritten(self) -> None:
        self.watched = len(self._copies) > self._small_copies

    def _before_write(self, tensor: Tensor) -> None:
        if not _is_plain(local(tensor)):
            return
        storage = local(tensor).untyped_storage()
        # Ranks run their passes independently, so others would gather old and new shards mixed.
        for name, known in self._named.items() if is_sharded(tensor) else ():
            if is_sharded(known) and local(known).untyped_storage() is storage:
                raise ValueError(
                    f"the model writes to {name!r} while FSDP2 has it sharded; shard no module "
                    "below the one that writes, or switch the write off (RWKV: rescale_every=0)"
                )
        if storage in self._uncopied:
            self._uncopied.remove(storage)
            self._copies.append((memory := _storage_as(tensor, torch.uint8), memory.clone()))

    def restore(self) -> None:
        for tensor, original in self._tensors:
            if not tensor.is_set_to(original):
                tensor.data = original
        for memory, values in self._copies:
            # Host memory may be a read-only mapping. On a GPU, comparing would synchronize.
            if not (memory.is_cpu and memory.equal(values)):
                memory.copy_(values)

    def verify(self) -> None:
        """After `restore`, raises if a pass that was not watched has changed a tensor."""
        changes = {name: _checksum(t) != before for name, t, before in self._checksums or ()}
        if changes and sum_scalars(changes.values()):  # one host synchronization
            raise RuntimeError(
                f"the model wrote to {next(filter(changes.get, changes))!r} on a later batch but "
                "not on the first, so we kept no copy and the tensor is now changed; reload the "
                "weights, and pass a batch that causes the write first"
            )


def _storage_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A flat view of as much of the tensor's storage as fills whole elements of `dtype`."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def _checksum(tensor: Tensor) -> Tensor:
    total = _storage_as(tensor, torch.int64).sum()
    tail = tensor.untyped_storage().nbytes() % 8
    return total + _storage_as(tensor, torch.uint8)[-tail:].sum() if tail else total


def _is_plain(item: Any) -> bool:
    """Whether `item` is a tensor whose values lie in its storage."""
    return (
        isinstance(item, Tensor)
        and not is_lazy(item)
        and type(item).__torch_dispatch__ is Tensor.__torch_dispatch__
        and item.layout == torch.strided
        and not (item.is_meta or item.is_quantized)
    )
