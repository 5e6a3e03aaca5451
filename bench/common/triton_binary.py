"""Compiles one of our Triton kernels for a GPU, without needing one."""

from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_TYPES = {"records": "*i64", "prepared": "*i64", "first": "i32", "spans": "i32"}  # others are i64


def compile_kernel(kernel: Any, arguments: dict[str, Any], arch: int) -> bytes:
    """The cubin for sm_`arch`. `arguments` are the kernel's from `compile_arguments`."""
    fixed = {name: value for name, value in arguments.items() if name.isupper()}
    options = {name: value for name, value in arguments.items() if name not in fixed}
    types = {n: "constexpr" if n in fixed else _TYPES.get(n, "i64") for n in kernel.arg_names}
    source = ASTSource(kernel, types, fixed)
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options).asm["cubin"]
