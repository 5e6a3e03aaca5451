"""The Triton back end. csrc/triton.cpp calls `run_rule` with checked spans and planned launches.

csrc/span.h defines the terms span, stream and slot, and csrc/launches.h the term chunk.
"""

from functools import cache
from typing import Any

import torch

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("the Triton back end needs Triton: pip install triton") from error

from .._native.extension import _C
from . import kernels
from .rules import RULES
from .storage import BFLOAT16, FLOAT64, format_of, has_quantized

WARPS = 4  # not autotuned, because autotuning would repeat an in-place update
# No implicit fused multiply-add and no flushing of subnormals, as in the native kernels.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


@cache
def compile_arguments(name: str, layout: int, is_reduction: bool) -> tuple[dict[str, Any], ...]:
    """The compile-time arguments of `prepare` and of `update`."""
    rule = RULES[name]
    formats = [format_of(layout, stream) for stream in range(len(_C.streams))]
    dtype = tl.float64 if FLOAT64.value in formats else tl.float32
    narrowest = 8 if dtype == tl.float64 else 2 if max(formats) >= BFLOAT16.value else 4  # bytes
    shared, settings = {"T": dtype, **OPTIONS}, _C.rule_settings[name]
    for_prepare = {"NUM_SETTINGS": len(settings), "SETTING_NAMES": " ".join(settings)}
    return {**shared, **for_prepare, "COEFFICIENTS": rule.coefficients, "num_warps": 1}, {
        **shared,
        "APPLY": rule.apply,
        "NUM_COEFFICIENTS": rule.coefficient_count,
        "WRITES": _C.rule_writes[name],
        "IS_REDUCTION": is_reduction,
        "LAYOUT": layout,
        "CHUNK": _C.chunk_size(layout, is_reduction),
        "BLOCK": WARPS * 32 * 16 // narrowest,  # per thread: 16 bytes, or 8 codes
        "TAIL": WARPS * 32 * 2,
        "num_warps": WARPS,
        # Without an explicit limit, ptxas may spill registers to fit one more block.
        "maxnreg": 168 if has_quantized(layout) else 128 if name == "Fold" else None,
    }


def run_rule(name: str, raw: bytearray, launches: list[tuple[int, ...]], device: int) -> None:
    """Runs the rule `name` on the current device.

    Args:
        raw: The bytes of a CallScalars struct, followed by those of the Span structs.
        launches: For each launch: the layout's bits, its first span, its numbers of spans, chunks
            and blocks, and the address for its partial sums (0 unless the rule is a reduction).
        device: A CUDA index, or -1 for the CPU under Triton's interpreter.
    """
    if (device < 0) != triton.knobs.runtime.interpret:
        raise ValueError(
            "backend='triton' takes CUDA tensors, or else CPU tensors under TRITON_INTERPRET=1"
        )
    records = torch.frombuffer(raw, dtype=torch.int64)
    if device >= 0:
        # Pinned memory makes the copy asynchronous, and torch keeps it for a CUDA graph's replays.
        records = records.pin_memory().to(device, non_blocking=True)
    span_count = sum(launch[2] for launch in launches)
    prepared = records.new_empty(span_count * kernels.PREPARED_SIZE.value)
    for layout, first, spans, chunks, blocks, partial_sums in launches:
        for_prepare, for_update = compile_arguments(name, layout, partial_sums != 0)
        kernels.prepare[(spans,)](records, prepared, first, **for_prepare)
        if blocks:
            arguments = records, prepared, first, spans, chunks, partial_sums
            kernels.update[(blocks,)](*arguments, **for_update)
