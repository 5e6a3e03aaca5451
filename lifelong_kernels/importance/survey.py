"""What every estimator does around its own work, and undoes even after an exception."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .. import shards
from . import forwards, replicas


class Batch(NamedTuple):
    data: Any
    result: forwards.Result
    taken: Tensor | None  # False for positions that are ignored or past max_samples; None if none


class Survey:
    """A model that is ready to be measured."""

    def __init__(self, model: nn.Module, group: Any, undo: ExitStack) -> None:
        shards.reshard(model)
        self._originals = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not self._originals:
            raise ValueError("the model has no trainable parameter")
        self.replicas = replicas.Replicas(model, group)
        stand_ins = replicas.gather(model, undo)
        self.model = shards.unwrap(model)
        self.params: list[Tensor] = [stand_ins.get(p, p) for p in self._originals.values()]
        self.samples = 0  # that counted in the latest pass, on this rank
        for param in self.params:
            undo.callback(setattr, param, "grad", param.grad)
            param.grad = None
            # Hooks may mask a gradient, or even step an optimizer.
            for hooks in filter(None, (param._backward_hooks, param._post_accumulate_grad_hooks)):
                undo.callback(hooks.update, dict(hooks))
                hooks.clear()
        for module in model.modules():
            # Not eval(), which some LoRA layers take as the cue to merge their weights.
            undo.callback(setattr, module, "training", module.training)
            module.training = isinstance(module, nn.RNNBase)  # or cuDNN refuses to go backward
            if isinstance(module, nn.RNNBase):
                undo.callback(setattr, module, "dropout", module.dropout)
                module.dropout = 0.0

    def zeros(self) -> dict[Tensor, Tensor]:
        """A sum for each parameter, in at least float32."""
        return {
            p: torch.zeros(
                p.shape, dtype=torch.promote_types(p.real.dtype, torch.float32), device=p.device
            )
            for p in self.params
        }

    def batches(
        self, batches: Iterable[Any], forward: forwards.Forward, max_samples: int | None, label: str
    ) -> Iterator[Batch]:
        """One pass over the data, with the model run on each batch."""
        if isinstance(batches, Tensor | Mapping):
            raise TypeError(
                "batches must be an iterable of batches; for a single one, pass [batch]"
            )
        if max_samples is not None and max_samples < 1:
            raise ValueError(f"max_samples must be at least 1, not {max_samples}")
        limit = sys.maxsize if max_samples is None else self.replicas.share(max_samples)
        self.samples = 0
        quiet = True if self.replicas.rank else None  # None: unless there is a terminal
        for data in tqdm(batches if limit else (), label, leave=False, disable=quiet):
            result = forwards.run(forward, self.model, data)
            size = len(result.output)
            taken = result.counted
            if taken is None and self.samples + size > limit:
                taken = torch.ones(size, dtype=torch.bool, device=result.output.device)
            if taken is not None and size:
                counts = taken.reshape(size, -1).any(1).cumsum(0)
                taken = taken & (counts <= limit - self.samples).reshape(
                    -1, *[1] * (taken.dim() - 1)
                )
                size = min(int(counts[-1]), limit - self.samples)
            self.samples += size
            if size:
                if not result.output.requires_grad:
                    raise ValueError("the output does not depend on any trainable parameter")
                yield Batch(data, result, None if taken is None or taken.all() else taken)
            del result  # two batches' graphs are never alive at once
            if self.samples == limit:
                break

    def total(self, own: int) -> int:
        """A count over all ranks, which must not be zero."""
        if count := self.replicas.count(own):
            return count
        raise ValueError("batches has no sample that counts; is it empty, or a used-up iterator?")

    def named(self, importances: Mapping[Tensor, Tensor]) -> dict[str, Tensor]:
        """The result, sharded as the parameters are."""
        named = {}
        for (name, original), param in zip(self._originals.items(), self.params, strict=True):
            if param.numel() and not importances[param].max().isfinite():
                raise ValueError(
                    f"the importance of {name!r} is not finite: a gradient was NaN or inf"
                )
            part = shards.part_for(importances[param], original)
            named[name] = shards.sharded_like(part.to(original.device), original)
        return named


@contextmanager
def surveying(model: nn.Module, group: Any) -> Iterator[Survey]:
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:  # a compiled graph would hide its layers
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield Survey(model, group, undo)


def masked(values: Tensor, taken: Tensor | None) -> Tensor:
    """Zeroes, in place, what does not count."""
    if taken is None:
        return values
    return values.masked_fill_(~taken.reshape(*taken.shape, *[1] * (values.dim() - taken.dim())), 0)
