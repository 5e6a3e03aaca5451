"""Runs an FSDP2 model while each rank makes its own number of forward and backward passes.

FSDP2's hooks need every rank to run the same passes, and they reduce gradients before those could
be squared. So we remove the hooks, and all-gather a layer when any rank requests it (see
distributed/ranks.py). A rank holds full weights and full sums only for the layers that it is in.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.autograd import Node, sequence_nr
from .._compat.fsdp import precision_policy
from .._compat.hooks import remove_fsdp_hooks
from .._compat.modules import module_parameters, unwrap
from ..distributed import sharding
from ..distributed.ranks import Ranks
from . import trees
from .weights import OnComplete, Sums, Weights, new_sum


class _Layer:
    """A module that was given to `fully_shard`, without the modules inside it that were too."""

    def __init__(self, module: nn.Module, fsdp_modules: set[nn.Module]) -> None:
        self.precision = precision_policy(module)
        self.slots = list(_sharded_slots(module, fsdp_modules))
        self.params = list(dict.fromkeys(param for _, _, param in self.slots))


def _sharded_slots(module: nn.Module, skip: set[nn.Module]) -> Iterator[tuple[Any, str, Any]]:
    """Each sharded parameter, after the dictionary that holds it and its key there."""
    for name, param in module_parameters(module).items():
        if sharding.is_sharded(param):
            yield module_parameters(module), name, param
    for child in module.children():
        if child not in skip:
            yield from _sharded_slots(child, skip)


class _ShardedSums(Sums):
    """A sharded parameter's sum is full-sized and `pending` until its layer's reduce-scatter."""

    def __init__(
        self, full: dict[Tensor, Tensor], params: Iterable[Tensor], ranks: Ranks, signed: bool
    ) -> None:
        super().__init__(params, ranks, signed)
        self._full = full
        self.pending: dict[Tensor, Tensor] = {}

    def __getitem__(self, param: Tensor) -> Tensor:
        if not sharding.is_sharded(param):
            return super().__getitem__(param)
        if param not in self.pending:
            self.pending[param] = new_sum(self._full[param], self._signed)
        return self.pending[param]

    @torch.no_grad()
    def reduce_scatter(self, params: Iterable[Any]) -> None:
        """Adds all ranks' pending sums to the shards. Every rank must call this."""
        from torch.distributed.tensor import DTensor, Partial

        for param in filter(self._local.__contains__, params):
            mesh, shard = param.device_mesh, self._local[param]
            summed = DTensor.from_local(self[param], mesh, [Partial()] * mesh.ndim)
            shard += summed.redistribute(mesh, param.placements).to_local().to(shard.device)
            del self.pending[param]


class ShardedWeights(Weights):
    """A sharded parameter's stand-in is full-sized, and has memory only while it is gathered.

    The views that the graph has saved share its storage, so they are freed and refilled with it.
    """

    def __init__(self, model: nn.Module, ranks: Ranks, undo: ExitStack) -> None:
        super().__init__(model, ranks, undo)
        modules = sharding.fsdp_modules(model)
        layers = {module: _Layer(module, set(modules)) for module in modules}
        self._full: dict[Tensor, Tensor] = {}
        self._sums = _ShardedSums(self._full, [], ranks, signed=False)
        for module in filter(layers.__contains__, model.modules()):
            remove_fsdp_hooks(module)
        for module, layer in layers.items():
            # The sandbox calls the model without its compiled wrapper, which may be FSDP2's root.
            called, enter = unwrap(module), partial(self._enter, layer)
            called.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
            called.register_forward_hook(partial(self._leave, layer))
            for param in layer.params:
                self._full[param] = _unallocated(param, layer.precision.param_dtype)
                if param.requires_grad:
                    self.leaves[param] = [self._full[param]]
        # Registered in the order of need, so that ranks that have drifted apart fall into step.
        self._scatter_ids, self._backward_ids, self._forward_ids = {}, {}, {}
        for layer in reversed(layers.values()):
            self._backward_ids[layer] = ranks.register(partial(self._gather, layer))
            self._scatter_ids[layer] = ranks.register(partial(self._scatter, layer))
        for layer in layers.values():
            self._forward_ids[layer] = ranks.register(partial(self._gather, layer))
        # A user's forward may call the root's children directly, so the root is always gathered.
        self._root = tuple(layers[m] for m in layers if unwrap(m) is unwrap(model))
        self._gathered: tuple[_Layer, ...] = ()
        # From each of these autograd sequence numbers on, the forward pass was in these layers.
        self._timeline: list[tuple[int, tuple[_Layer, ...]]] = []
        self._in_forward = False
        undo.callback(self._set_gathered, ())

    def sums(self, signed: bool = False, params: list[Tensor] | None = None) -> Sums:
        """New sums. From now on every reduce-scatter goes into these, whichever rank asks."""
        params = self.params if params is None else params
        self._sums = _ShardedSums(self._full, params, self._ranks, signed)
        return self._sums

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        self._set_gathered(())
        self._timeline, self._in_forward = [], True
        try:
            self._set_gathered(self._root)
            with super().forward_pass():
                yield
        finally:
            self._in_forward = False

    @contextmanager
    def backward_pass(self, nodes: Iterable[Node], on_complete: OnComplete) -> Iterator[None]:
        """Before each node, gathers the layers that the forward pass was in when it made the node.

        A layer's sums are reduce-scattered once the backward pass is past the layer's first use.
        """
        times = [time for time, _ in self._timeline]
        first_use = {
            key: time
            for time, layers in reversed(self._timeline)
            for layer in layers
            for key in (layer, *layer.params)
        }
        unfinished = sorted(first_use.keys() & self._scatter_ids, key=first_use.__getitem__)
        previous = sequence_nr()

        def finish_layers_after(time: int) -> None:
            while unfinished and first_use[unfinished[-1]] > time:
                layer = unfinished.pop()
                on_complete(p for p in layer.params if p.requires_grad and first_use[p] > time)
                if any(param in self._sums.pending for param in layer.params):
                    self._ranks.request(self._scatter_ids[layer])

        def before_node(time: int, _: Any) -> None:
            nonlocal previous
            _, layers = self._timeline[max(bisect_right(times, time) - 1, 0)]
            self._set_gathered(tuple(layer for layer in self._gathered if layer in layers))
            # Go by the previous node: a reentrant checkpoint is older than the layers inside it.
            finish_layers_after(previous)
            self._set_gathered(layers)
            previous = time

        with ExitStack() as hooks:
            for node in nodes:
                hooks.enter_context(node.register_prehook(partial(before_node, sequence_nr(node))))
            yield
        self._set_gathered(())
        finish_layers_after(-1)
        on_complete(param for param in self.params if not sharding.is_sharded(param))

    def _enter(self, layer: _Layer, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._set_gathered((*self._gathered, layer))
        precision = layer.precision
        return _cast((args, kwargs), precision.cast_forward_inputs and precision.param_dtype)

    def _leave(self, layer: _Layer, module: nn.Module, args: Any, output: Any) -> Any:
        if self._in_forward:  # a layer that checkpointing has recomputed is needed again at once
            self._set_gathered(self._gathered[:-1])
        return _cast(output, layer.precision.output_dtype)

    def _set_gathered(self, layers: tuple[_Layer, ...]) -> None:
        """Gathers these layers, and frees all others."""
        before, self._gathered = self._gathered, layers
        for layer in set(before) - set(layers):
            needed = {param for each in layers for param in each.params}  # weights may be tied
            for slots, name, param in layer.slots:
                slots[name] = param
                if param not in needed:
                    self._full[param].untyped_storage().resize_(0)
        ids = self._forward_ids if self._in_forward else self._backward_ids
        for layer in dict.fromkeys(layers):
            if layer not in before:
                self._ranks.request(ids[layer])
                for slots, name, param in layer.slots:
                    slots[name] = self._full[param]
        if self._in_forward:
            self._timeline.append((sequence_nr(), layers))

    @torch.no_grad()
    def _gather(self, layer: _Layer) -> None:
        """Every rank takes part in the all-gather, and those that are in the layer keep it."""
        for param in layer.params:
            full = self._full[param]
            shard = sharding.local(param).detach().to(full.device, full.dtype)
            values = sharding.full_tensor(sharding.sharded_like(shard, param))
            if layer in self._gathered:
                if not full.untyped_storage().nbytes():
                    full.untyped_storage().resize_(full.nbytes)
                full.data.copy_(values)  # `.data` keeps the version that the graph has saved

    def _scatter(self, layer: _Layer) -> None:
        self._sums.reduce_scatter(layer.params)


def _unallocated(param: Any, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype if dtype and param.is_floating_point() else param.dtype
    full = torch.empty(param.shape, dtype=dtype, device=param.device_mesh.device_type)
    full.untyped_storage().resize_(0)
    return nn.Parameter(full, param.requires_grad)


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    if not dtype:
        return tree
    return trees.mapped(lambda t: t.to(dtype) if t.is_floating_point() else t, tree)
