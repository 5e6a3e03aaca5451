"""Records each call of a LoRA layer in the autograd graph, and the attention masks around it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.autograd import Node, sequence_nr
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
    saver: Any  # the result of `_SaveInput`

    def inputs(self) -> Tensor:
        """The layer's input. It can be read once, during the backward pass."""
        return self.saver.grad_fn.saved_tensors[0]


def calls_in(run: ForwardPass) -> dict[Node, LayerCall]:
    """The recorded calls, each under the node that makes the layer's output."""
    if any("CheckpointFunction" in type(node).__name__ for node in run.graph.sources):
        raise ValueError("reentrant checkpointing hides layers; pass use_reentrant=False")
    return {node: node.metadata[_KEY] for node in run.graph.sources if _KEY in node.metadata}


class Masks(list[tuple[range, Tensor]]):
    """The sequence numbers of the nodes of each call of a model, and the call's attention mask."""

    def around(self, node: Node) -> list[Tensor]:
        return [mask for numbers, mask in self if sequence_nr(node) in numbers]


def record_calls(model: nn.Module, layers: dict[str, nn.Module], undo: ExitStack) -> Masks:
    """Records the calls of these LoRA layers, and the masks, until `undo` closes."""
    masks = Masks()
    wrappers = {layer: partial(_record, name, layer) for name, layer in layers.items()}
    for module in model.modules():
        if hasattr(module, "base_model_prefix") and "config" in vars(module):  # Hugging Face's
            wrappers[module] = partial(_note_mask, masks)
    undo.callback(ContainerSnapshot(map(vars, wrappers)).restore)
    for module, wrapper in wrappers.items():  # a module hook would miss a direct call of `forward`
        vars(module)["forward"] = update_wrapper(partial(wrapper, module.forward), module.forward)
    return masks


def _note_mask(masks: Masks, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    first, output = sequence_nr(), forward(*args, **kwargs)
    if isinstance(mask := kwargs.get("attention_mask"), Tensor):
        masks.append((range(first, sequence_nr()), mask))
    return output


def _record(name: str, layer: Any, forward: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    output = forward(x, *args, **kwargs)
    if not torch.is_grad_enabled():
        return output
    # The model may overwrite x later, so we save a copy, unless the adapter has saved x itself.
    down = next(layer.lora_A.parameters())
    is_cast = down.dtype != x.dtype or torch.is_autocast_enabled(x.device.type)
    x = x.detach() if down.requires_grad and not is_cast else x.detach().clone()
    zero = output.new_zeros((), requires_grad=True)  # so that frozen layers get a node too
    call = LayerCall(name, output.shape[:-1].numel(), _SaveInput.apply(zero, x))
    output = output + zero
    output.grad_fn.metadata[_KEY] = call
    return output
