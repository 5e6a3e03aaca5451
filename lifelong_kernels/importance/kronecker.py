"""`kronecker`: the curvature of each trainable parameter, in the form that suits its layer."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import check_count, check_number, is_trainable
from .._compat import peft
from .._compat.autograd import Node
from .._compat.modules import strip_wrappers, unwrap
from ..distributed import sharding
from ..execution.readers import Forward
from ..execution.weights import Sums
from .batch_cache import epochs
from .batches import Batch
from .estimation import Estimation, estimating
from .ewc_mas import add_powers, needs_full_trace
from .layer_hooks import Masks, calls_in, record_calls
from .likelihoods import LogLikelihood, declared_likelihood
from .lora_factors import LoraFactors
from .padding import Padding
from .passes import ForwardPass, GradOutputs, Objective
from .weight_factors import WeightFactors


def kronecker(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    labels: str = "true",
    rank: int = 32,
    damping: float = 0.0,
    skip: Iterable[str] = (),
    min_width: int = 1,
    likelihood: str | None = None,
    split: bool = False,
    max_samples: int | None = None,
    generator: torch.Generator | None = None,
    group: Any = None,
) -> dict[str, Any]:
    """The curvature of every trainable parameter, for `Penalty.consolidate`, in little memory.

    A layer's Fisher information is taken as the Kronecker product of `C`, the mean of `x x.T` over
    its inputs, and `G`, the sum of `g g.T` over the gradients at its outputs, for each sample.

    - A layer whose own weight `W` trains gets `sum_i G_ii * |V (W_i - W0_i)|**2` over the rows of
      `W`, where `V` is the top of `C`. Other directions stay free, so use an `lk.Budget` too.
    - A LoRA layer gets `trace(D.T @ G @ D @ C)`, where `D` is the change of its whole weight.
    - Any other parameter, such as a bias or a norm's scale, gets the diagonal Fisher of `lk.ewc`.

    Args:
        model: The model. It runs in evaluation mode, and is left as it was.
        batches: An iterable of batches of old data, as for `lk.ewc`. It is read once.
        forward: As for `lk.ewc`. For a language model, pass `lk.causal_lm`.
        labels: "true", "predicted", "sampled" or "expected", as for `lk.ewc`.
        rank: The number of eigenvectors that are kept of each factor.
        damping: The share of a factor's mean eigenvalue that is added to its diagonal.
        skip: The names of modules that are left out.
        min_width: A weight whose rows are shorter gets the diagonal Fisher, not a low-rank term.
        likelihood: "softmax", "bernoulli" or "gaussian", as for `lk.ewc`.
        split: Promises that each tensor in a batch has a row for each sample.
        max_samples: Stop after this many samples, over all ranks.
        generator: The source of the draws for `labels="sampled"`.
        group: The process group whose ranks hold different data. DDP and FSDP2 models imply it.

    Returns:
        An entry for each LoRA layer, under its name in the base model, and for each other
        parameter, under its own name. docs/low_rank.md and docs/lora.md describe the entries. To
        give a parameter a diagonal term instead, use `curvature | {name: importance}`.

    Raises:
        ValueError: If an adapter that is not in `skip` is merged, or for any cause that `lk.ewc`
            lists.

    Example:
        >>> model = torch.nn.Linear(16, 3)
        >>> curvature = lk.kronecker(model, [torch.randn(8, 16)], labels="sampled", rank=2)
        >>> curvature["weight"]["directions"].shape, curvature["bias"].shape
        (torch.Size([1, 2, 16]), torch.Size([3]))
    """
    rank, damping = check_count("rank", rank), check_number("damping", damping)
    log_likelihood = LogLikelihood(declared_likelihood(model, likelihood), labels, generator)
    min_width, skip = check_count("min_width", min_width), [skip] if isinstance(skip, str) else skip
    with torch.inference_mode(False):  # as in `estimating`, where the sketches are written
        curvature = _Curvature(model, [*skip], rank, min_width)
    with ExitStack() as undo:
        masks = record_calls(model, curvature.layers, undo)
        estimation = undo.enter_context(estimating("Kronecker", model, forward, split, group))
        ranks, rounds = estimation.ranks, estimation.rounds(batches, max_samples, curvature.needs)
        data = epochs(filter(None, rounds), curvature.epochs, batches)
        objectives = []  # kept, so that the second epoch has the same sampled labels
        for batch in next(data):
            objectives.append(log_likelihood.objective_for(batch))
            curvature.add(estimation, batch, objectives[-1], masks)
        for second_epoch in data:
            curvature.end_first_epoch(estimation)
            for batch, objective in zip(second_epoch, objectives, strict=True):
                curvature.add(estimation, batch, objective, masks)
        divisor = estimation.samples * log_likelihood.divisor(ranks)
        return curvature.finish(estimation, divisor, damping)


class _Curvature:
    """The sums of one call. The first epoch also finds out which parameters need a diagonal."""

    def __init__(self, model: nn.Module, skip: list[str], rank: int, min_width: int) -> None:
        def is_skipped(name: str) -> bool:
            return any(f".{each}." in f".{peft.base_name(strip_wrappers(name))}." for each in skip)

        sharding.reshard(model)
        adapters = {name: m for name, m in peft.adapter_layers(model) if not is_skipped(name)}
        self.layers = {name: m for name, m in adapters.items() if _is_plain_lora(m, name)}
        named = unwrap(model).named_parameters(remove_duplicate=False)
        wanted: set[Tensor] = {p for name, p in named if is_trainable(p) and not is_skipped(name)}
        wanted.difference_update(*map(peft.lora_parameters, self.layers.values()))
        self._params = [param for param in model.parameters() if param in wanted]
        if skip and not (self._params or self.layers):
            raise ValueError("skip leaves out every trainable parameter")
        # Other adapters multiply a factor by one that starts at zero, which leaves it no gradient.
        factors = set().union(*map(peft.adapter_parameters, adapters.values()))
        self._weights = WeightFactors(
            (p for p in self._params if p not in factors), rank, min_width
        )
        self._lora = {name: LoraFactors(layer, rank) for name, layer in self.layers.items()}
        is_exact = all(sketch.exact for each in self._lora.values() for sketch in each.sketches)
        self.epochs = 1 if is_exact and not self._params else 2
        self._diagonal: list[Tensor] = []
        self._sums: Sums | None = None

    def needs(self, run: ForwardPass) -> str:
        """`g g.T` of a row that several samples share would have terms across samples."""
        for node, call in calls_in(run).items() if self.layers else ():
            if run.trace.rows(node, call.rows) is None:
                return f"the rows of the layer {call.name!r} do not each belong to one sample"
        for _, _, use in self._weights.uses_in(run):
            if run.trace.rows(use.node, use.rule.rows) is None:
                return (
                    f"the rows of {run.graph.describe(use.node)} do not each belong to one sample"
                )
        return needs_full_trace(run) if self._params else ""

    def add(self, estimation: Estimation, batch: Batch, objective: Objective, masks: Masks) -> None:
        paddings: list[Padding] = []

        def noting_padding(run: ForwardPass) -> GradOutputs:
            paddings[:] = [Padding(batch, run)]  # now, as the prediction is freed next
            return objective(run)

        def hooks(run: ForwardPass) -> Iterator[tuple[Node, Any]]:
            def real_rows(node: Node, has_gradient: Tensor) -> Tensor:
                return paddings[0].real_rows(has_gradient, masks.around(node))

            for node, call in calls_in(run).items() if self.layers else ():
                rows = None if run.index else partial(real_rows, node)  # the inputs count once
                yield node, partial(self._lora[call.name].add, call, rows, run.scale)
            yield from self._weights.hooks(run, real_rows)

        hooked = replace(batch, node_hooks=lambda run: [*hooks(run)])
        sums = self._sums or estimation.weights.sums(params=[])
        add_powers(estimation, sums, 2, hooked, noting_padding, self._diagonal)
        masks.clear()

    def end_first_epoch(self, estimation: Estimation) -> None:
        for sketch in (sketch for each in self._lora.values() for sketch in each.sketches):
            sketch.refine_basis(estimation.ranks)
        self._weights.end_first_epoch(estimation.ranks, estimation.partly_hidden)
        low_rank = {*self._weights.params}
        self._diagonal = [param for param in self._params if param not in low_rank]
        self._sums = estimation.weights.sums(params=self._diagonal)

    def finish(self, estimation: Estimation, divisor: float, damping: float) -> dict[str, Any]:
        names, settings = estimation.weights.names, (estimation.ranks, divisor, damping)
        totals = self._sums.over_ranks() if self._sums else {}
        found = {name: self._lora.pop(name).finish(*settings) for name in self.layers}
        found |= {names[p]: self._weights.finish(p, *settings) for p in self._weights.params}
        if invalid := [name for name, entry in found.items() if entry is None]:
            raise ValueError(
                f"the curvature of {invalid[0]!r} is not finite: an input or a gradient was NaN or "
                "inf; check the batches, or use a wider dtype"
            )
        return found | estimation.by_name({p: total.div_(divisor) for p, total in totals.items()})


def _is_plain_lora(layer: Any, name: str) -> bool:
    if layer.merged_adapters:
        raise ValueError(
            f"the adapter of {name!r} is merged; call unmerge_adapter() first. To leave the layer "
            "out, name it in skip="
        )
    try:
        peft.check_lora_layer(layer, name)
        peft.active_adapters(layer, name)
    except ValueError:
        return False
    return bool(len(layer.lora_A))
