"""Finds the trainable parameters that no gradient of the model's output would reach."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from ..distributed.ranks import Ranks
from . import trees
from .placement import model_devices
from .randomness import RandomState
from .readers import Forward, reader_for
from .sandbox import sandboxed


def unreached_params(
    model: nn.Module, forward: Forward | None, batches: Iterable[Any], ranks: Ranks
) -> set[Tensor]:
    """The trainable parameters that are in no output's autograd graph, on any rank's batches.

    The output may still depend on them, through `detach`, `argmax` or reentrant checkpointing.
    """
    random_state = RandomState(model_devices(model))
    no_activations = saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0, device="cpu"))
    with sandboxed(model, ranks) as sandbox, random_state.replayed(), no_activations:
        reader, weights = reader_for(sandbox.model, forward), sandbox.weights
        unreached = {*weights.params}
        for batch in batches:
            for each in reader.unpack(trees.mapped(torch.clone, batch)):
                with random_state.replayed(seed=0), sandbox.forward_pass():
                    output = reader.predict(each).output
                unreached.difference_update(map(weights.param_of_leaf.get, _leaves(output)))
            if not unreached:
                break
        flags = torch.tensor([param in unreached for param in weights.params], device="cpu").int()
        ranks.reduce(flags, how="MIN")
    return {param for param, flag in zip(weights.params, flags.tolist(), strict=True) if flag}


def _leaves(output: Tensor) -> Iterator[Tensor]:
    pending: list[Any] = [get_gradient_edge(output).node] if output.requires_grad else []
    seen = {*pending, None}
    while pending:
        node = pending.pop()
        if type(node).__name__ == "AccumulateGrad":
            yield node.variable
        sources = {source for source, _ in node.next_functions} - seen
        pending += sources
        seen |= sources
