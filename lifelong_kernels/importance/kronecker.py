"""The Kronecker factors of the Fisher information, for the layers that carry a LoRA adapter."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import peft
from ..distributed import sharding
from ..execution.readers import Forward
from .batch_cache import SPOOL_BYTES, Spool
from .batches import Batch
from .cotangents import Objective
from .estimation import Measurement, measuring
from .layer_hooks import Mark, mark_calls, marks_in
from .likelihoods import Scores, declared_likelihood
from .padding import Padding
from .passes import Run
from .sketch import Sketch
from .spectrum import FACTORS


def kronecker(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    labels: str = "true",
    rank: int = 32,
    damping: float = 0.0,
    skip: Iterable[str] = (),
    likelihood: str | None = None,
    split: bool = False,
    max_samples: int | None = None,
    generator: torch.Generator | None = None,
    group: Any = None,
) -> dict[str, dict[str, Tensor]]:
    """For `Penalty.consolidate`, which then holds `trace(D.T @ G @ D @ C)` down for each layer.

    `D` is the change of the layer's weight. `C` is the mean of `x x.T` over its inputs, and `G` the
    sum of `g g.T` over the gradients at its outputs, for each sample. The result has each as its
    top `rank` eigenvectors and a diagonal, to which `damping` adds that share of the mean
    eigenvalue. `skip` names modules whose adapters are left out. The other arguments are `ewc`'s.
    """
    if not isinstance(rank, int) or rank < 1:
        raise ValueError(f"rank must be a whole number of at least 1, not {rank!r}")
    if not 0 <= damping < torch.inf:
        raise ValueError(f"damping must be finite and >= 0, not {damping}")
    scores = Scores(declared_likelihood(model, likelihood), labels, generator)
    layers = _layers(model, [skip] if isinstance(skip, str) else [*skip])
    factors = {layer: _Factors(layer, rank) for layer in layers.values()}
    sketches = [sketch for own in factors.values() for sketch in (own.inputs, own.outputs)]
    with ExitStack() as undo:
        mark_calls(model, factors, undo)
        measurement = undo.enter_context(measuring(model, forward, split, group))
        if sharding.fsdp_modules(model):
            measurement.weights.sums()  # which the backward pass of a sharded model looks at
        add = partial(_add, factors, model)
        stream = filter(None, measurement.rounds(batches, max_samples, "Kronecker"))
        if all(sketch.exact for sketch in sketches):
            for batch in stream:
                add(batch, scores(batch))
        else:
            file = undo.enter_context(SpooledTemporaryFile(SPOOL_BYTES))
            spool = Spool(None if isinstance(batches, list | tuple) else file)
            objectives = [add(batch, scores(batch)) for batch in spool.keeping(stream)]
            for sketch in sketches:
                sketch.start_again(measurement.ranks)
            for batch, objective in zip(spool.again(), objectives, strict=True):
                add(batch, objective)
        sketches.clear()
        found = {
            name: factors.pop(layer).finish(name, measurement, damping)
            for name, layer in layers.items()
        }
        measurement.check_the_absent()
    return found


def _layers(model: nn.Module, skip: list[str]) -> dict[str, nn.Module]:
    sharding.reshard(model)
    found = {}
    for name, module in peft.adapter_layers(model):
        if not any(f".{own}." in f".{name}." for own in skip):
            try:
                peft.check_lora_layer(module, name)
                peft.active_adapters(module, name)  # what the penalty would refuse is refused now
            except ValueError as error:
                raise ValueError(f"{error}. To leave the layer out, name it in skip=") from None
            if len(module.lora_A):
                found[name] = module
    if not found:
        raise ValueError("the model has no LoRA layer; call get_peft_model first, or use lk.ewc")
    return found


class _Factors:
    def __init__(self, layer: Any, rank: int) -> None:
        like = peft.compute_like(layer)
        self.inputs = Sketch(layer.in_features, rank, like.dtype, like.device)
        self.outputs = Sketch(layer.out_features, rank, like.dtype, like.device)

    @torch.no_grad()
    def add(self, mark: Mark, padding: Padding | None, weight: float, grads: Any) -> None:
        if (grad := grads[0]) is None:
            return
        self.outputs.add(grad.reshape(-1, grad.shape[-1]), weight)
        if padding is not None:
            inputs, real = mark.inputs(), padding.real_rows(grad.any(-1), mark.masks)
            rows = inputs.reshape(-1, inputs.shape[-1])
            self.inputs.add(rows if real.all() else rows[real])

    def finish(self, name: str, measurement: Measurement, damping: float) -> dict[str, Tensor]:
        ranks = measurement.ranks
        inputs = self.inputs.finish(ranks, max(sum(ranks.each(self.inputs.count)), 1))
        outputs = self.outputs.finish(ranks, measurement.samples)
        if inputs is None or outputs is None:
            raise ValueError(f"the curvature of {name!r} is not finite: it met NaN or inf")
        for spectrum in inputs, outputs:
            spectrum.rest.add_(damping * spectrum.diagonal().mean())
        return dict(zip(FACTORS, (*inputs, *outputs), strict=True))


def _add(
    factors: dict[nn.Module, _Factors], model: nn.Module, batch: Batch, objective: Objective
) -> Objective:
    """Returns the objective, whose draws the second pass shares."""
    for first, again in _runs(batch):
        padding: Padding | None = Padding(batch, first, model)
        cotangents = objective(first)
        for run in cotangents.aimed(first, again):
            listeners = {
                node: partial(factors[mark.layer].add, mark, padding, cotangents.weight)
                for node, mark in marks_in(run).items()
            }
            if listeners:
                run.listen(dict(listeners), lambda _: None)
            padding = None  # the inputs count once
    return objective


def _runs(batch: Batch) -> Iterator[tuple[Run, Callable[[], Run]]]:
    """One for the whole batch if each row of each layer is one sample's, and else one for each."""
    if batch.together:
        run = batch.whole()
        owners = (run.trace.rows(node, mark.rows) for node, mark in marks_in(run).items())
        if batch.size == 1 or all(own is not None for own in owners):
            yield run, batch.whole
            return
    for make in batch.apart():
        yield make(), make
