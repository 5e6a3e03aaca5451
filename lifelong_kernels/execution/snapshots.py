"""A model made ready to be measured, and put back as it was, even after an exception."""

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from operator import is_
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat import autograd
from ..distributed import sharding
from . import trees

_CONTAINERS = {dict, OrderedDict, defaultdict, list, set}
_SMALL_BYTES = 1 << 18


class Items:
    """What some containers hold."""

    def __init__(self, candidates: Iterable[Any]) -> None:
        containers = {id(each): each for each in candidates if type(each) in _CONTAINERS}.values()
        self._filled = [(each, each.copy()) for each in containers if each]
        self._empty = [each for each in containers if not each]

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, items in self._filled:
            if not _holds_the_same(container, items):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(items)


def _holds_the_same(a: Any, b: Any) -> bool:
    same = len(a) == len(b) and all(map(is_, a, b))
    return same and (not isinstance(a, dict) or all(map(is_, a.values(), b.values())))


class Data(Items):
    """A batch. A forward pass may pop its labels, or scale its input in place."""

    def __init__(self, batch: Any, copied: bool) -> None:
        super().__init__(trees.containers(batch))
        self.written = False
        self._tensors = [
            (tensor, autograd.version(tensor), tensor.detach().clone() if copied else None)
            for tensor in trees.leaves(batch)
        ]

    def restore(self) -> None:
        super().restore()
        for tensor, version, values in self._tensors:
            if autograd.version(tensor) == version:
                continue
            if values is None:
                raise ValueError("the model wrote to this batch but not the first; clone its input")
            tensor.detach().copy_(values)
            self.written = True


class Attributes(Items):
    """Each module's class and attributes, and one level further: the items of a container, and the
    attributes of a weight or of another object, such as a quantizer's state."""

    def __init__(self, model: nn.Module) -> None:
        self._classes = [(module, type(module)) for module in model.modules()]
        owners: list[Any] = [*model.modules(), *model.parameters()]
        items = [item for owner in owners for item in vars(owner).values()]
        owners += [item for item in items if not (callable(item) or isinstance(item, ModuleType))]
        super().__init__([*(getattr(owner, "__dict__", None) for owner in owners), *items])

    def restore(self) -> None:
        for module, kind in self._classes:
            if type(module) is not kind:  # a lazy module changes its class on its first call
                module.__class__ = kind
        super().restore()


class Contents:
    """The values of the model's tensors.

    Small buffers are copied at once. A copy of the weights would not fit, so a weight is copied
    just before an op writes to it. Watching for such ops slows every op, so a model that writes
    nothing at first is no longer watched. Checksums then show whether it wrote later.
    """

    def __init__(self, model: nn.Module) -> None:
        self.watched = True
        self._named = dict([*model.named_parameters(), *model.named_buffers()])
        weights: list[Any] = list(model.parameters())
        weights += [item for weight in weights for item in vars(weight).values()]  # such as scales
        attributes = (item for module in model.modules() for item in vars(module).values())
        others = [*model.buffers(), *attributes]
        weights, others = (list(filter(_is_plain, each)) for each in (weights, others))
        self._tensors = [(tensor, tensor.detach()) for tensor in (*weights, *others)]
        self._unsaved = {id(storage := t.untyped_storage()): storage for t, _ in self._tensors}
        self._saved: list[tuple[Tensor, Tensor]] = []
        for tensor in others:
            if tensor.untyped_storage().nbytes() <= _SMALL_BYTES:
                self._save(tensor)
        self._saved_at_once = len(self._saved)
        self._checksums: list[tuple[str, Tensor, Tensor]] | None = None

    def watching(self) -> AbstractContextManager[Any]:
        """Around each forward and backward pass."""
        if self.watched:
            return autograd.watching_writes(self._before_write)
        if self._checksums is None:
            saved = {id(memory.untyped_storage()) for memory, _ in self._saved}
            tensors = ((name, sharding.local(tensor)) for name, tensor in self._named.items())
            plain = {id(t.untyped_storage()): (name, t) for name, t in tensors if _is_plain(t)}
            unsaved = (plain[key] for key in plain if key not in saved)
            self._checksums = [(name, t.detach(), _checksum(t)) for name, t in unsaved]
        return nullcontext()

    def stop_watching_if_unwritten(self) -> None:
        self.watched = len(self._saved) > self._saved_at_once

    def _before_write(self, tensor: Tensor) -> None:
        if sharding.is_sharded(tensor):
            # Ranks run their passes independently, so others would gather a mix of old and new.
            storage = sharding.local(tensor).untyped_storage()
            for name, own in self._named.items():
                if sharding.is_sharded(own) and sharding.local(own).untyped_storage() is storage:
                    raise ValueError(
                        f"the model writes to {name!r} while FSDP2 has it sharded; shard only the "
                        "module that writes, or switch the write off (RWKV: rescale_every=0)"
                    )
        self._save(tensor)

    def _save(self, tensor: Tensor) -> None:
        if _is_plain(tensor) and self._unsaved.pop(id(tensor.untyped_storage()), None) is not None:
            memory = _memory(tensor)
            self._saved.append((memory, memory.clone()))

    def restore(self) -> None:
        for tensor, original in self._tensors:
            if not tensor.is_set_to(original):
                tensor.data = original
        for memory, values in self._saved:
            # Host memory may be a read-only mapping. On a device, comparing would make us wait.
            if not (memory.is_cpu and memory.equal(values)):
                memory.copy_(values)

    def verify(self) -> None:
        """After `restore`, raises if a pass that was not watched has changed a tensor."""
        changes = [(name, _checksum(t) != before) for name, t, before in self._checksums or ()]
        if changes and sharding.sum_scalars(
            changed for _, changed in changes
        ):  # one host synchronization
            raise RuntimeError(
                f"the model wrote to {next(name for name, changed in changes if changed)!r} on a "
                "later batch but not on the first, so the old values were not kept and the tensor "
                "is now changed; reload the weights, and pass a batch that causes the write first"
            )


def _memory(tensor: Tensor) -> Tensor:
    """The tensor's whole storage, as bytes."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _checksum(tensor: Tensor) -> Tensor:
    memory = _memory(tensor)
    if not (tail := len(memory) % 8):
        return memory.view(torch.int64).sum()
    return memory[:-tail].view(torch.int64).sum() + memory[-tail:].sum()


def _is_plain(item: Any) -> bool:
    """Whether it is a tensor whose values lie in its own storage."""
    return (
        isinstance(item, Tensor)
        and not is_lazy(item)
        and type(item).__torch_dispatch__ is Tensor.__torch_dispatch__
        and item.layout == torch.strided
        and not (item.is_meta or item.is_quantized)
    )


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Dropout is off and statistics are held, but the model takes the paths that training takes.

    Whatever is done to the modules' attributes meanwhile is undone.
    """
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(_exact_convolutions())
        if "torch._dynamo" in sys.modules:  # a compiled graph would hide its layers
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        # The fused inference path of nn.Transformer skips adapters, and has no backward pass.
        undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        undo.callback(Attributes(model).restore)
        checkpointed = [_keep_checkpointing(module) for module in model.modules()]
        for name, module in model.named_modules():
            undo.callback(setattr, module, "training", module.training)  # TorchScript's is no item
            # Not eval(), which some LoRA layers take as the cue to merge their weights.
            module.training = _needs_training_mode(module)
            if isinstance(module, nn.RNNBase):
                module.dropout = 0.0
            if any(map(is_lazy, (*module._parameters.values(), *module._buffers.values()))):
                module.register_forward_pre_hook(partial(_refuse_lazy, name), prepend=True)
            config = vars(module).get("config")
            if any(checkpointed) and getattr(config, "use_cache", False):
                undo.callback(setattr, config, "use_cache", config.use_cache)
                config.use_cache = False  # or a recomputed layer adds to the cache again
        yield


def _needs_training_mode(module: nn.Module) -> bool:
    """Outside it, cuDNN's recurrent layers and bitsandbytes' may have no backward pass."""
    packages = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    return isinstance(module, nn.RNNBase) or "bitsandbytes" in packages


def _refuse_lazy(name: str, *_: Any) -> NoReturn:
    raise ValueError(f"the lazy module {name!r} has no weights yet; run the model once first")


def _keep_checkpointing(module: Any) -> bool:
    """Hugging Face's layers checkpoint only in training mode, which also has dropout."""
    is_layer = any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)
    if not (is_layer and module.gradient_checkpointing):
        return False
    forward, checkpoint = module.forward, module._gradient_checkpointing_func
    if getattr(checkpoint, "keywords", {}).get("use_reentrant"):
        checkpoint = partial(checkpoint, use_reentrant=False)  # which leaves the graph in view
    module.gradient_checkpointing = False
    module.forward = partial(_checkpointed, checkpoint, forward)
    return True


def _checkpointed(
    checkpoint: Callable[..., Any], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get("use_cache") or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args)


@contextmanager
def _exact_convolutions() -> Iterator[None]:
    """By default cuDNN rounds float32 to the 10 bits of TF32. torch has two interfaces to that,
    and raises when the older is read unless they agree, so both are set."""
    cudnn: Any = torch.backends.cudnn
    before = {op: op.fp32_precision for op in (cudnn.conv, cudnn.rnn)}
    try:
        allowed = cudnn.allow_tf32
    except RuntimeError:
        allowed = "tf32" not in before.values()  # they disagree
    cudnn.allow_tf32 = False
    for op in before:
        op.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32 = allowed
        for op, precision in before.items():
            op.fp32_precision = precision
