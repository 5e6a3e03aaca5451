"""Records each call of chosen layers in the autograd graph, with the layer's input."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.autograd import Node
from ..execution.snapshots import ContainerSnapshot
from .passes import ForwardPass

_KEY = "lifelong_kernels.layer_call"  # in a node's metadata, so a record is freed with its graph


class _SaveInput(torch.autograd.Function):
    """Saves a tensor as autograd does, so that activation checkpointing recomputes it."""

    @staticmethod
    def forward(ctx: Any, zero: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return zero.clone()


class LayerCall(NamedTuple):
    name: str
    rows: int  # of the layer's input and output
    masks: list[Tensor]  # the attention masks that the models around the layer were given
    saver: Any  # the result of `_SaveInput`

    def inputs(self) -> Tensor:
        """The layer's input. It can be read once, during the backward pass."""
        return self.saver.grad_fn.saved_tensors[0]


def calls_in(run: ForwardPass) -> dict[Node, LayerCall]:
    """The recorded calls, each under the node that makes the layer's output."""
    if any("CheckpointFunction" in type(node).__name__ for node in run.graph.sources):
        raise ValueError("reentrant checkpointing hides layers; pass use_reentrant=False")
    return {node: node.metadata[_KEY] for node in run.graph.sources if _KEY in node.metadata}


def record_calls(model: nn.Module, layers: dict[str, nn.Module], undo: ExitStack) -> None:
    """Records the calls of these LoRA layers, until `undo` closes."""
    masks: list[Tensor] = []
    wrappers = {layer: partial(_record, name, layer, masks) for name, layer in layers.items()}
    for module in model.modules():
        if hasattr(module, "base_model_prefix") and "config" in vars(module):  # Hugging Face's
            wrappers[module] = partial(_note_mask, masks)
    undo.callback(ContainerSnapshot(map(vars, wrappers)).restore)
    for module, wrapper in wrappers.items():  # a module hook would miss a direct call of `forward`
        vars(module)["forward"] = update_wrapper(partial(wrapper, module.forward), module.forward)


def _note_mask(masks: list[Tensor], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    count = len(masks)
    masks += [mask for mask in [kwargs.get("attention_mask")] if isinstance(mask, Tensor)]
    try:
        return forward(*args, **kwargs)
    finally:
        del masks[count:]


def _record(
    name: str, layer: Any, masks: list[Tensor], forward: Any, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    output = forward(x, *args, **kwargs)
    if not torch.is_grad_enabled():
        return output
    # The model may overwrite x later, so we save a copy, unless the adapter has saved x itself.
    down = next(layer.lora_A.parameters())
    is_cast = down.dtype != x.dtype or torch.is_autocast_enabled(x.device.type)
    x = x.detach() if down.requires_grad and not is_cast else x.detach().clone()
    zero = output.new_zeros((), requires_grad=True)  # so that frozen layers get a node too
    call = LayerCall(name, output.shape[:-1].numel(), [*masks], _SaveInput.apply(zero, x))
    output = output + zero
    output.grad_fn.metadata[_KEY] = call
    return output
