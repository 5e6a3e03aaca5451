"""What a Penalty holds for each parameter, and the checks on what may go into it."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import buffers, shards
from .names import Names


class Term(NamedTuple):
    """`sum(importance * (param - anchor)**2) + constant`"""

    importance: Tensor
    anchor: Tensor
    constant: float


class Bound(NamedTuple):
    """A term with the parameter that has its name now."""

    name: str
    param: Tensor
    importance: Tensor
    anchor: Tensor


def by_home(bound: Sequence[Bound]) -> list[tuple[shards.Home, list[Bound]]]:
    homes = shards.by_home(entry.param for entry in bound)
    return [(home, [bound[i] for i in positions]) for home, positions in homes.items()]


def is_frozen(param: Tensor) -> bool:
    """Plain tensors that are given a gradient by hand, such as master weights, are not frozen."""
    return not param.requires_grad and isinstance(param, torch.nn.Parameter)


def check_number(argument: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, Real):
        raise TypeError(f"{argument} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) < float("inf"):
        raise ValueError(f"{argument} must be finite and >= 0, not {value}")
    return float(value)


def check_shape(label: str, tensor: Any, param: Tensor) -> None:
    """`param` may have grown since `tensor` was taken."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{label} must be a tensor, not {type(tensor).__name__}")
    if not buffers.fits_in(tensor.shape, param.shape):
        raise ValueError(
            f"{label} has shape {tuple(tensor.shape)} but the parameter has {tuple(param.shape)}"
        )


def _extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return (real if real.numel() else real.new_zeros(1)).aminmax()


def check_values(tensors: Mapping[str, Tensor], *, signed: bool = False) -> None:
    """Refuses NaN, inf and negative numbers on every rank alike, with one sync for each device."""
    labels, values = list(tensors), list(tensors.values())
    for home, positions in shards.by_home(values).items():
        pairs = [_extremes(shards.local(values[i]).detach()) for i in positions]
        extremes = torch.stack([end for pair in pairs for end in pair]).double().view(-1, 2)
        limit = torch.finfo(torch.float32).max
        good = (extremes[:, 0] >= (-limit if signed else 0)) & (extremes[:, 1] <= limit)
        for i, fine in zip(positions, home.reduce(good.int(), "MIN").tolist(), strict=True):
            if not fine:
                kinds = "NaN or inf" if signed else "NaN, inf or a negative number"
                raise ValueError(f"{labels[i]} contains {kinds}")


def read_importance(importance: Any, names: Names) -> dict[str, Tensor]:
    """`consolidate`'s argument, checked, under the model's own names."""
    if not isinstance(importance, Mapping):
        number = torch.tensor(check_number("importance", importance), dtype=torch.float64)
        check_values({"importance": number})
        found = {name: number for name, param in names.params.items() if param.requires_grad}
    else:
        found = {}
        for given, tensor in importance.items():
            name, label = names.resolve(given, "importance"), f"importance[{given!r}]"
            if name in found:
                raise ValueError(
                    f"importance names the parameter {name!r} twice, once as {given!r}"
                )
            if not isinstance(tensor, Tensor) or tensor.is_complex():
                raise TypeError(f"{label} must be a real tensor")
            if tensor.shape != names.params[name].shape:
                raise ValueError(
                    f"{label} has shape {tuple(tensor.shape)} but the parameter has "
                    f"{tuple(names.params[name].shape)}"
                )
            found[name] = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()
        check_values({f"importance[{name!r}]": tensor for name, tensor in found.items()})
    if not found:
        raise ValueError("importance covers no parameter")
    return found


def local_addition(importance: Tensor, param: Tensor) -> Tensor:
    """One checked importance, as the fold op takes it."""
    own = shards.local(param)
    part = shards.part_for(importance, param) if importance.dim() else importance
    part = part.to(own.device, buffers.state_dtype(param, compact=False))
    return (part * (1 + 1j) if param.is_complex() else part).expand_as(own)
