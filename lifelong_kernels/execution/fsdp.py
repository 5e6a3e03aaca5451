"""FSDP2 models. A rank holds the whole weights, and the whole sums, of the layer at hand only.

FSDP2's own hooks need every rank to run the same passes, and they reduce gradients before they
could be squared. So they rest, and their layers are gathered here, on request (see `ranks`).
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import autograd
from .._compat.autograd import Node
from ..distributed import sharding
from ..distributed.ranks import Ranks
from . import trees
from .weights import Finish, Sums, Weights, zeros


class _Layer:
    """A module given to `fully_shard`, less the ones inside it that were given too."""

    def __init__(self, module: nn.Module, nested: set[nn.Module]) -> None:
        self.precision = autograd.fsdp_precision(module)
        self.slots = list(_sharded_slots(module, nested))
        self.params = list(dict.fromkeys(param for _, _, param in self.slots))


def _sharded_slots(module: nn.Module, nested: set[nn.Module]) -> Iterator[tuple[Any, str, Any]]:
    for name, param in module._parameters.items():
        if param is not None and sharding.is_sharded(param):
            yield module._parameters, name, param
    for child in module.children():
        if child not in nested:
            yield from _sharded_slots(child, nested)


class _Moment(NamedTuple):
    """From this reading of autograd's clock on, the forward pass was inside these layers."""

    time: int
    layers: tuple[_Layer, ...]


class _ShardedSums(Sums):
    def __init__(
        self, whole: dict[Tensor, Tensor], params: Iterable[Tensor], ranks: Ranks, signed: bool
    ) -> None:
        super().__init__(params, ranks, signed)
        self._whole, self._signed = whole, signed
        self.pending: dict[Tensor, Tensor] = {}

    def __getitem__(self, param: Tensor) -> Tensor:
        if not sharding.is_sharded(param):
            return super().__getitem__(param)
        if param not in self.pending:
            self.pending[param] = zeros(self._whole[param], self._signed)
        return self.pending[param]

    def scatter(self, params: Iterable[Any]) -> None:
        """Adds all ranks' pending sums to the shards. Every rank must call this."""
        from torch.distributed.tensor import DTensor, Partial

        for param in filter(self._parts.__contains__, params):
            mesh, part = param.device_mesh, self._parts[param]
            summed = DTensor.from_local(self[param], mesh, [Partial()] * mesh.ndim)
            part += summed.redistribute(mesh, param.placements).to_local().to(part.device)
            del self.pending[param]


class ShardedWeights(Weights):
    """A stand-in has memory only while its layer is held. The graph's saved views share that."""

    def __init__(self, model: nn.Module, ranks: Ranks, undo: ExitStack) -> None:
        super().__init__(model, ranks, undo)
        modules = sharding.fsdp_modules(model)
        layers = {module: _Layer(module, set(modules)) for module in modules}
        self._whole: dict[Tensor, Tensor] = {}
        for module, layer in layers.items():
            autograd.remove_fsdp_hooks(module)
            module.register_forward_pre_hook(
                partial(self._enter, layer), prepend=True, with_kwargs=True
            )
            module.register_forward_hook(partial(self._leave, layer))
            for param in layer.params:
                self._whole[param] = _hollow(param, layer.precision.param_dtype)
                if param.requires_grad:
                    self.leaves[param] = [self._whole[param]]
        # Offered in the order of need, so that ranks that have drifted apart fall into step again.
        self._to_scatter, self._for_backward, self._for_forward = {}, {}, {}
        for layer in reversed(layers.values()):
            self._for_backward[layer] = ranks.offer(partial(self._gather, layer))
            self._to_scatter[layer] = ranks.offer(partial(self._scatter, layer))
        for layer in layers.values():
            self._for_forward[layer] = ranks.offer(partial(self._gather, layer))
        # A forward of the user's may call the parts of the root without the root.
        self._root = tuple(layers[m] for m in [sharding.unwrap(model)] if m in layers)
        self._held: tuple[_Layer, ...] = ()
        self._moments: list[_Moment] = []
        self._going_forward = False
        undo.callback(self._hold, ())

    def sums(self, signed: bool = False) -> Sums:
        """The latest are the ones that this rank scatters into, for itself or for others."""
        self._sums = _ShardedSums(self._whole, self.params, self._ranks, signed)
        return self._sums

    @contextmanager
    def forward(self) -> Iterator[None]:
        self._hold(())
        self._moments, self._going_forward = [], True
        try:
            self._move_to(self._root)
            with super().forward():
                yield
        finally:
            self._going_forward = False

    @contextmanager
    def backward(self, nodes: Iterable[Node], finish: Finish) -> Iterator[None]:
        times = [moment.time for moment in self._moments]
        first_use = {
            key: moment.time
            for moment in reversed(self._moments)
            for layer in moment.layers
            for key in (layer, *layer.params)
        }
        unfinished = sorted(first_use.keys() & self._to_scatter, key=first_use.__getitem__)
        reached = autograd.clock()

        def finish_layers_since(time: int) -> None:
            while unfinished and first_use[unfinished[-1]] > time:
                layer = unfinished.pop()
                finish(p for p in layer.params if p.requires_grad and first_use[p] > time)
                if any(param in self._sums.pending for param in layer.params):
                    self._ranks.ask(self._to_scatter[layer])

        def before_node(time: int, _: Any) -> None:
            nonlocal reached
            layers = self._moments[max(bisect_right(times, time) - 1, 0)].layers
            if layers != self._held:
                self._hold(tuple(layer for layer in self._held if layer in layers))
            # Judged by the node before: a reentrant checkpoint is older than the layers inside it.
            finish_layers_since(reached)
            self._hold(layers)
            reached = time

        with ExitStack() as hooks:
            for node in nodes:
                if not hasattr(node, "variable"):
                    hook = partial(before_node, autograd.made_at(node))
                    hooks.enter_context(node.register_prehook(hook))
            yield
        self._hold(())
        finish_layers_since(-1)
        finish(param for param in self.params if not sharding.is_sharded(param))

    def _enter(self, layer: _Layer, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._move_to((*self._held, layer))
        precision = layer.precision
        return _cast((args, kwargs), precision.cast_forward_inputs and precision.param_dtype)

    def _leave(self, layer: _Layer, module: nn.Module, args: Any, output: Any) -> Any:
        if self._going_forward:  # a layer that is recomputed is about to be needed again
            self._move_to(self._held[:-1])
        return _cast(output, layer.precision.output_dtype)

    def _move_to(self, layers: tuple[_Layer, ...]) -> None:
        self._hold(layers)
        if self._going_forward:
            self._moments.append(_Moment(autograd.clock(), layers))

    def _hold(self, layers: tuple[_Layer, ...]) -> None:
        if layers == self._held:
            return
        before, self._held = self._held, layers
        needed = {param for layer in layers for param in layer.params}
        for layer in set(before) - set(layers):
            for slots, name, param in layer.slots:
                slots[name] = param
                if param not in needed:
                    self._whole[param].untyped_storage().resize_(0)
        tickets = self._for_forward if self._going_forward else self._for_backward
        for layer in dict.fromkeys(layers):
            if layer not in before:
                self._ranks.ask(tickets[layer])
                for slots, name, param in layer.slots:
                    slots[name] = self._whole[param]

    @torch.no_grad()
    def _gather(self, layer: _Layer) -> None:
        for param in layer.params:
            whole = self._whole[param]
            part = sharding.local(param).detach().to(whole.device, whole.dtype)
            values = sharding.full_tensor(sharding.sharded_like(part, param))
            if layer in self._held:
                if not whole.untyped_storage().nbytes():
                    whole.untyped_storage().resize_(whole.nbytes)
                whole.data.copy_(values)  # through `data`, as the graph has saved this version

    @torch.no_grad()
    def _scatter(self, layer: _Layer) -> None:
        self._sums.scatter(layer.params)


def _hollow(param: Any, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype if dtype and param.is_floating_point() else param.dtype
    whole = torch.empty(param.shape, dtype=dtype, device=param.device_mesh.device_type)
    whole.untyped_storage().resize_(0)
    return nn.Parameter(whole, param.requires_grad)


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    if not dtype:
        return tree
    return trees.mapped(lambda t: t.to(dtype) if t.is_floating_point() else t, tree)
