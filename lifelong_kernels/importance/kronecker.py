"""The Kronecker factors of the Fisher information, for the layers that carry a LoRA adapter."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any

import torch
from torch import Tensor, nn

from .. import adapters, shards
from .batches import Batch
from .forwards import Forward
from .likelihoods import Scores
from .padding import Padding
from .ranks import Ranks
from .session import measuring
from .sketch import Sketch
from .spool import SPOOL_BYTES, Spool

_KEY = "lifelong_kernels.kronecker"  # in the metadata of the node that makes a layer's output


def kronecker(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    labels: str = "true",
    rank: int = 32,
    likelihood: str | None = None,
    split: bool = False,
    max_samples: int | None = None,
    generator: torch.Generator | None = None,
    group: Any = None,
) -> dict[str, dict[str, Tensor]]:
    """For `Penalty.consolidate`, which then holds `trace(D.T @ G @ D @ C)` down for each layer.

    `D` is the change of the layer's weight. `C` is the mean of `x x.T` over its inputs, and `G` the
    sum of `g g.T` over the gradients at its outputs, for each sample. The result has each as its
    top `rank` eigenvectors and a diagonal. The other arguments are `ewc`'s.
    """
    if not isinstance(rank, int) or rank < 1:
        raise ValueError(f"rank must be a whole number of at least 1, not {rank!r}")
    scores = Scores(likelihood, labels, generator)
    with ExitStack() as undo:
        layers = _layers(model, rank, undo)
        session = undo.enter_context(measuring(model, forward, split, group))
        file = undo.enter_context(SpooledTemporaryFile(SPOOL_BYTES))
        if shards.fsdp_modules(model):
            session.weights.sums()  # which the backward pass of a sharded model looks at
        sketches = [sketch for layer in layers.values() for sketch in (layer.inputs, layer.outputs)]
        stream: Iterable[Batch] = filter(None, session.rounds(batches, max_samples, "Kronecker"))
        if not all(sketch.exact for sketch in sketches):
            spool = Spool(None if isinstance(batches, list | tuple) else file)
            objectives = [_add(batch, scores(batch), model) for batch in spool.keeping(stream)]
            for sketch in sketches:
                sketch.start_again(session.ranks)
            for batch, objective in zip(spool.again(), objectives, strict=True):
                _add(batch, objective, model)
        else:
            for batch in stream:
                _add(batch, scores(batch), model)
        found = {n: layer.finish(n, session.ranks, session.samples) for n, layer in layers.items()}
    if not any(own["outputs"].any() or own["output_diagonal"].any() for own in found.values()):
        raise ValueError("the output does not depend on any layer that carries an adapter")
    return found


class _Keep(torch.autograd.Function):
    """Saves a tensor as autograd does, so activation checkpointing recomputes it."""

    @staticmethod
    def forward(ctx: Any, zero: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return zero.clone()


class _Layer:
    def __init__(self, layer: Any, rank: int, like: Tensor) -> None:
        dtype, mesh = (
            torch.promote_types(like.dtype, torch.float32),
            getattr(like, "device_mesh", None),
        )
        device = like.device if mesh is None else torch.device(mesh.device_type)
        self.inputs = Sketch(layer.in_features, rank, dtype, device)
        self.outputs = Sketch(layer.out_features, rank, dtype, device)

    def mark(self, module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        """A forward hook. It gives the output a node of its own, even behind frozen weights."""
        if not torch.is_grad_enabled():
            return output
        zero, inputs = output.new_zeros((), requires_grad=True), args[0] if args else kwargs["x"]
        marked: Any = output + zero
        marked.grad_fn.metadata[_KEY] = self, _Keep.apply(zero, inputs.detach())
        return marked

    @torch.no_grad()
    def add(self, kept: Any, padding: Padding | None, weight: float, grads: Any) -> None:
        if (grad := grads[0]) is None:
            return
        self.outputs.add(grad.reshape(-1, grad.shape[-1]), weight)
        if padding is not None:
            (inputs,) = kept.grad_fn.saved_tensors
            rows, real = inputs.reshape(-1, inputs.shape[-1]), padding.real_rows(grad.any(-1))
            self.inputs.add(rows if real.all() else rows[real])

    def finish(self, name: str, ranks: Ranks, samples: int) -> dict[str, Tensor]:
        positions = max(sum(ranks.each(self.inputs.count)), 1)
        inputs, outputs = self.inputs.finish(ranks, positions), self.outputs.finish(ranks, samples)
        if inputs is None or outputs is None:
            raise ValueError(f"the curvature of {name!r} is not finite: it met NaN or inf")
        del self.inputs, self.outputs
        keys = "inputs", "input_diagonal", "outputs", "output_diagonal"
        return dict(zip(keys, (*inputs, *outputs), strict=True))


def _layers(model: nn.Module, rank: int, undo: ExitStack) -> dict[str, _Layer]:
    shards.reshard(model)
    found = {}
    for raw, module in shards.unwrap(model).named_modules():
        if adapters.is_tuned(module):
            name = adapters.base_name(shards.without_wrappers(raw))
            adapters.check_layer(module, name)
            adapters.active(module, name)  # so that what the penalty would refuse is refused now
            layer = found[name] = _Layer(module, rank, next(module.lora_A.parameters()))
            undo.enter_context(module.register_forward_hook(layer.mark, with_kwargs=True))
    if not found:
        raise ValueError("the model has no LoRA layer; call get_peft_model first, or use lk.ewc")
    return found


def _add(batch: Batch, objective: Any, model: nn.Module) -> Any:
    """Returns the objective, whose draws the second pass shares."""
    for make in [batch.whole] if batch.together else batch.apart():
        first = make()
        padding: Padding | None = Padding(batch, first, model)
        cotangents = objective(first)
        for run in cotangents.aimed(first, make):
            nodes = run.graph.sources if run.graph else {}
            if any("CheckpointFunction" in type(node).__name__ for node in nodes):
                raise ValueError("reentrant checkpointing hides layers; pass use_reentrant=False")
            marks = {node: node.metadata[_KEY] for node in nodes if _KEY in node.metadata}
            listeners = {
                node: partial(layer.add, kept, padding, cotangents.weight)
                for node, (layer, kept) in marks.items()
            }
            if listeners:
                run.listen(dict(listeners), lambda _: None)
            padding = None  # the inputs count once
    return objective
