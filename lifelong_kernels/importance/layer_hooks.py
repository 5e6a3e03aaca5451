"""Leaves a mark in the autograd graph wherever a chosen layer is called."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.autograd import Node
from .passes import Run

_KEY = "lifelong_kernels.mark"  # in a node's metadata, so that a mark dies with its graph


class _Keep(torch.autograd.Function):
    """Saves a tensor as autograd does, so activation checkpointing recomputes it."""

    @staticmethod
    def forward(ctx: Any, zero: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return zero.clone()


class Mark(NamedTuple):
    layer: nn.Module
    rows: int
    masks: list[Tensor]  # the attention masks that the models around the layer were given
    kept: Any

    def inputs(self) -> Tensor:
        """Once, during the backward pass."""
        return self.kept.grad_fn.saved_tensors[0]


def marks_in(run: Run) -> dict[Node, Mark]:
    """By the node that makes the layer's output."""
    nodes = run.graph.sources if run.graph else {}
    if any("CheckpointFunction" in type(node).__name__ for node in nodes):
        raise ValueError("reentrant checkpointing hides layers; pass use_reentrant=False")
    return {node: node.metadata[_KEY] for node in nodes if _KEY in node.metadata}


def mark_calls(model: nn.Module, layers: Iterable[nn.Module], undo: ExitStack) -> None:
    """It wraps `forward`, as a hook would miss a direct call of that."""
    masks: list[Tensor] = []
    for layer in layers:
        _wrap(layer, partial(_marked, layer, masks), undo)
    for module in model.modules():
        if hasattr(module, "base_model_prefix") and "config" in vars(module):  # Hugging Face's
            _wrap(module, partial(_noting_mask, masks), undo)


def _wrap(module: nn.Module, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    own = vars(module)
    if "forward" in own:
        undo.callback(own.__setitem__, "forward", own["forward"])
    else:
        undo.callback(own.pop, "forward")
    forward = module.forward
    own["forward"] = update_wrapper(partial(wrapper, forward), forward)


def _noting_mask(
    masks: list[Tensor], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    count = len(masks)
    masks += [mask for mask in [kwargs.get("attention_mask")] if isinstance(mask, Tensor)]
    try:
        return forward(*args, **kwargs)
    finally:
        del masks[count:]


def _marked(
    layer: Any,
    masks: list[Tensor],
    forward: Callable[..., Tensor],
    x: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    output = forward(x, *args, **kwargs)
    if not torch.is_grad_enabled():
        return output
    # A model may go on to overwrite the input, unless the adapter has saved that very tensor.
    down = next(layer.lora_A.parameters())
    saved = (
        down.requires_grad
        and down.dtype == x.dtype
        and not torch.is_autocast_enabled(x.device.type)
    )
    zero = output.new_zeros((), requires_grad=True)  # so there is a node behind frozen weights too
    kept = _Keep.apply(zero, x.detach() if saved else x.detach().clone())
    marked: Any = output + zero
    marked.grad_fn.metadata[_KEY] = Mark(layer, output.shape[:-1].numel(), [*masks], kept)
    return marked
