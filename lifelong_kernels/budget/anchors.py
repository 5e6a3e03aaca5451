"""The values that a penalty pulls toward, which can serve a Budget as its reference weights."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._compat import peft
from ..distributed import sharding
from ..penalty import Penalty


def diagonal_anchor(penalty: Penalty, param: Tensor, shape: list[int]) -> Tensor | None:
    """This rank's shard of the parameter's anchor, as it was when it had this shape. No copy."""
    if (term := penalty.term_set().diagonal.get(param)) is None:
        return None
    if sharding.is_sharded(param):
        fits = [*term.anchor.shape] == [*param.shape] == shape
        return sharding.matching_shard(term.anchor, param) if fits else None
    return corner(term.anchor, shape)


def corner(tensor: Tensor, shape: list[int] | torch.Size) -> Tensor:
    """The elements that a tensor had before it grew from `shape`."""
    return tensor[tuple(map(slice, shape))]


def lora_ups(model: nn.Module) -> set[Tensor]:
    """The B of each LoRA adapter that has left the base weights alone, so that zero undoes it."""
    rewriting = peft.base_rewriting_adapters(model)
    ups = (getattr(layer, "lora_B", {}).items() for _, layer in peft.adapter_layers(model))
    kept = (up for each in ups for adapter, up in each if adapter not in rewriting)
    return {p for up in kept for p in (up.parameters() if isinstance(up, nn.Module) else [up])}


def other_anchors(penalty: Penalty) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each running statistic and LoRA factor whose anchor is known, and that anchor.

    The term of a new adapter has no record of A, which gets None: scaling B alone undoes it.
    """
    yield from penalty.recorded_statistics().items()
    for layer, term in penalty.term_set().kronecker.items():
        adapters, part = peft.active_adapters(layer, term.location.name), term.parts[-1]
        for up, down, scale in adapters:
            if not len(part.up):
                yield up, torch.zeros(up.shape, dtype=up.dtype, device="cpu")
                yield down, None
            elif len(adapters) == 1 and part.down.shape == down.shape and scale:
                yield up, part.up.T / scale
                yield down, part.down
