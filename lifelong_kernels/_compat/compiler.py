"""torch.compile."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, which costs no import and no time outside a compiled function."""
    disabled = getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (disabled if torch.compiler.is_compiling() else function)(*args, **kwargs)

    # The compiler keeps what it learns with the code, which must therefore not be shared.
    own = cast(Any, wrapper)
    own.__code__ = own.__code__.replace(co_name=function.__name__)
    return own
