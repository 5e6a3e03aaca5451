"""Checks of arguments, with errors that name the argument."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor


def check_number(argument: str, value: Any, limit: float = torch.inf) -> float:
    """Returns `value` as a float, if it is at least 0 and below `limit`."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, float | Real):
        raise TypeError(f"{argument} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) < limit:
        bound = "finite" if limit == torch.inf else f"below {limit:g}"
        raise ValueError(f"{argument} must be {bound} and >= 0, not {value}")
    return float(value)


def check_count(argument: str, value: Any, least: int = 1) -> int:
    """Returns `value`, if it is an integer of at least `least`."""
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{argument} must be a whole number of at least {least}, not {value!r}")
    return value


def is_trainable(param: Tensor) -> bool:
    """Whether `param` takes gradients. A lazy parameter does not until its module has run."""
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)
