"""The Kronecker factors of the Fisher information, for the layers that carry a LoRA adapter."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import check_count, check_number
from .._compat import peft
from ..distributed import sharding
from ..distributed.ranks import Ranks
from ..execution.readers import Forward
from .batch_cache import epochs
from .batches import Batch
from .estimation import estimating
from .layer_hooks import LayerCall, calls_in, record_calls
from .likelihoods import LogLikelihood, declared_likelihood
from .padding import Padding
from .passes import ForwardPass, GradOutputs, Objective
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
    """The curvature of each layer with a LoRA adapter, as two Kronecker factors `C` and `G`.

    `Penalty.consolidate` turns them into the penalty `trace(D.T @ G @ D @ C)`, where `D` is the
    change of the layer's whole weight. `C` is the mean of `x x.T` over the layer's inputs. `G` is
    the sum of `g g.T` over the gradients at its outputs, divided by the number of samples.

    Args:
        model: A PEFT model with LoRA. It runs in evaluation mode, and is left as it was.
        batches: An iterable of batches of old data, as for `lk.ewc`. It is read once.
        forward: As for `lk.ewc`. For a language model, pass `lk.causal_lm`.
        labels: "true", "predicted", "sampled" or "expected", as for `lk.ewc`.
        rank: The number of eigenvectors that are kept of each factor.
        damping: The share of a factor's mean eigenvalue that is added to its diagonal.
        skip: The names of modules whose adapters are left out.
        likelihood: "softmax", "bernoulli" or "gaussian", as for `lk.ewc`.
        split: Promises that each tensor in a batch has a row for each sample.
        max_samples: Stop after this many samples, over all ranks.
        generator: The source of the draws for `labels="sampled"`.
        group: The process group whose ranks hold different data. DDP and FSDP2 models imply it.

    Returns:
        Four tensors for each layer, under the layer's name in the base model. `inputs` and
        `outputs` are the top eigenvectors of `C` and `G`, each times the root of its eigenvalue.
        `input_diagonal` and `output_diagonal` are the rest of each factor's diagonal.

    Raises:
        ValueError: If the model has no LoRA layer, an adapter that is not in `skip` is merged or
            is not plain LoRA on a linear layer, or for any cause that `lk.ewc` lists.

    Example:
        >>> from peft import LoraConfig, get_peft_model
        >>> base = torch.nn.Sequential(torch.nn.Linear(4, 3))
        >>> model = get_peft_model(base, LoraConfig(r=2, target_modules=["0"]))
        >>> curvature = lk.kronecker(model, [torch.randn(8, 4)], labels="sampled", rank=2)
        >>> curvature["0"]["inputs"].shape
        torch.Size([2, 4])
    """
    rank, damping = check_count("rank", rank), check_number("damping", damping)
    log_likelihood = LogLikelihood(declared_likelihood(model, likelihood), labels, generator)
    layers = _lora_layers(model, [skip] if isinstance(skip, str) else [*skip])
    with torch.inference_mode(False):  # as in `estimating`, where the sketches are written
        factors = {name: _LayerFactors(layer, rank) for name, layer in layers.items()}
    exact = all(each.inputs.exact and each.outputs.exact for each in factors.values())
    with ExitStack() as undo:
        record_calls(model, layers, undo)
        estimation = undo.enter_context(estimating("Kronecker", model, forward, split, group))
        rounds = estimation.rounds(batches, max_samples, _needs_unshared_rows)
        data = epochs(filter(None, rounds), 1 if exact else 2, batches)
        objectives = []  # kept, so that the second epoch has the same sampled labels
        for batch in next(data):
            objectives.append(log_likelihood.objective_for(batch))
            _add_batch(factors, batch, objectives[-1])
        for second_epoch in data:
            for each in factors.values():
                each.inputs.refine_basis(estimation.ranks)
                each.outputs.refine_basis(estimation.ranks)
            for batch, objective in zip(second_epoch, objectives, strict=True):
                _add_batch(factors, batch, objective)
        ranks = estimation.ranks
        divisor = estimation.samples * log_likelihood.divisor(ranks)
        result = {name: factors.pop(name).finish(name, ranks, divisor, damping) for name in layers}
        estimation.check_unused_params()
    return result


def _lora_layers(model: nn.Module, skip: list[str]) -> dict[str, nn.Module]:
    sharding.reshard(model)
    found = {}
    for name, module in peft.adapter_layers(model):
        if not any(f".{skipped}." in f".{name}." for skipped in skip):
            try:  # refuse now what the penalty would refuse later
                peft.check_lora_layer(module, name)
                peft.active_adapters(module, name)
            except ValueError as error:
                raise ValueError(f"{error}. To leave the layer out, name it in skip=") from None
            if len(module.lora_A):
                found[name] = module
    if not found:
        raise ValueError("the model has no LoRA layer; call get_peft_model first, or use lk.ewc")
    return found


def _needs_unshared_rows(run: ForwardPass) -> str:
    """`g g.T` of a row that several samples share would have terms across samples."""
    for node, call in calls_in(run).items():
        if run.trace.rows(node, call.rows) is None:
            return f"the rows of the layer {call.name!r} do not each belong to one sample"
    return ""


class _LayerFactors:
    """The sketches of one layer's `C` and `G`."""

    def __init__(self, layer: Any, rank: int) -> None:
        like = peft.compute_like(layer)
        self.inputs = Sketch(layer.in_features, rank, like.dtype, like.device)
        self.outputs = Sketch(layer.out_features, rank, like.dtype, like.device)

    @torch.no_grad()
    def add(self, call: LayerCall, padding: Padding | None, scale: float, grads: Any) -> None:
        """A backward hook on the layer's output. With no `padding`, the inputs are not added."""
        if (grad := grads[0]) is None:
            return
        self.outputs.add(grad.reshape(-1, grad.shape[-1]), scale)
        if padding is not None:
            inputs, real = call.inputs(), padding.real_rows(grad.any(-1), call.masks)
            self.inputs.add(inputs.reshape(-1, inputs.shape[-1]), keep=real.to(inputs.device))

    def finish(self, name: str, ranks: Ranks, divisor: float, damping: float) -> dict[str, Tensor]:
        """The four tensors of `kronecker`'s result, with `G` divided by `divisor`."""
        rows = sum(ranks.gather_numbers(int(self.inputs.rows)))
        inputs = self.inputs.finish(ranks, max(rows, 1))
        outputs = self.outputs.finish(ranks, divisor)
        if inputs is None or outputs is None:
            raise ValueError(
                f"the curvature of {name!r} is not finite: an input or a gradient was NaN or inf; "
                "check the batches, or use a wider dtype"
            )
        for spectrum in inputs, outputs:
            spectrum.rest.add_(damping * spectrum.diagonal().mean())
        return dict(zip(FACTORS, (*inputs, *outputs), strict=True))


def _add_batch(factors: dict[str, _LayerFactors], batch: Batch, objective: Objective) -> None:
    paddings: list[Padding] = []

    def noting_padding(run: ForwardPass) -> GradOutputs:
        paddings[:] = [Padding(batch, run)]  # now, as the prediction is freed next
        return objective(run)

    for run in batch.backward_passes(noting_padding, whole=batch.path.fast):
        padding = paddings[0] if run.index == 0 else None  # the inputs count once
        hooks = {
            node: partial(factors[call.name].add, call, padding, run.scale)
            for node, call in calls_in(run).items()
        }
        if hooks:
            run.backward_to_nodes(hooks, lambda _: None)
