"""Keeps a function out of torch.compile's graphs."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, but with no import or overhead outside a compiled function."""
    disabled = getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (disabled if torch.compiler.is_compiling() else function)(*args, **kwargs)

    # Dynamo caches by code object, so each wrapper needs a separate one.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return cast(Function, wrapper)


def is_dynamo_imported() -> bool:
    """If not, nothing is compiled. Most of `torch.compiler` imports it, which takes seconds."""
    return "torch._dynamo" in sys.modules
