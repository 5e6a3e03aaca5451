"""The hooks on tensors and modules, which torch lets one add but not list."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


def next_hook_id() -> int:
    """The id that the next hook will get. A tensor's hook shows nowhere in the autograd graph,
    but it uses up an id."""
    return RemovableHandle.next_id


def gradient_hooks(leaf: Tensor) -> Iterator[dict[int, Any]]:
    """The live dictionaries that hold a leaf tensor's hooks, by id."""
    return filter(None, (leaf._backward_hooks, leaf._post_accumulate_grad_hooks))


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """The live dictionaries that hold a module's hooks before and after `forward`, by id."""
    return module._forward_pre_hooks, module._forward_hooks


def remove_fsdp_hooks(module: nn.Module) -> None:
    for hooks in forward_hooks(module):
        for key, hook in list(hooks.items()):
            if str(getattr(hook, "func", hook).__module__).startswith("torch.distributed.fsdp"):
                del hooks[key]
