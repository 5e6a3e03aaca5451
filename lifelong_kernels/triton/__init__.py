"""The Triton walker. csrc/triton.cpp calls it with checked spans, cut into launches."""

from functools import cache
from typing import Any

import torch

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("the Triton back end needs Triton: pip install triton") from error

from .. import _C
from . import kernels
from .rules import RULES
from .storage import BFLOAT16, FLOAT64, format_of, is_coded

# Elements per program. They are fixed, because autotuning would repeat an in-place update.
CHUNK, SUM_CHUNK = 2048, 16384
WARPS = 4
# No fused multiply-add and no flushing of subnormals, as in the native kernels.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


@cache
def constants(name: str, layout: int, sums: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The compile-time arguments of `prepare` and of `update`."""
    rule = RULES[name]
    formats = [format_of(layout, stream) for stream in range(len(_C.streams))]
    double = FLOAT64.value in formats
    narrowest = 8 if double else 2 if max(formats) >= BFLOAT16.value else 4
    shared = {"COUNT": rule.coefficient_count, "T": tl.float64 if double else tl.float32, **OPTIONS}
    taken = [_C.settings[name].index(setting) for setting in rule.coefficients.arg_names[3:]]
    order = {"ORDER": sum(index << 4 * i for i, index in enumerate(taken)), "TAKEN": len(taken)}
    return {**shared, **order, "COEFFICIENTS": rule.coefficients, "num_warps": 1}, {
        **shared,
        "APPLY": rule.apply,
        "WRITES": _C.writes[name],
        "SUMS": sums,
        "LAYOUT": layout,
        "CHUNK": SUM_CHUNK if sums else CHUNK,
        "BLOCK": WARPS * 32 * 16 // narrowest,  # for each thread, 16 bytes of a stream, or 8 codes
        "TAIL": WARPS * 32 * 2,
        "num_warps": WARPS,
        # Or ptxas may spill to fit one more block.
        "maxnreg": 168 if is_coded(layout) else 128 if name == "Fold" else None,
    }


def walk(name: str, records: bytearray, launches: list[tuple[int, ...]], device: int) -> None:
    """Runs a rule. The caller has made `device` current; -1 is the CPU."""
    if (device < 0) != triton.knobs.runtime.interpret:
        raise ValueError(
            "backend='triton' takes CUDA tensors, or else CPU tensors under TRITON_INTERPRET=1"
        )
    table = torch.frombuffer(records, dtype=torch.int64)
    if device >= 0:
        # Pinned memory makes the copy asynchronous, and torch keeps it for a CUDA graph's replays.
        table = table.pin_memory().to(device, non_blocking=True)
    prepared = table.new_empty(sum(launch[2] for launch in launches) * kernels.PREPARED.value)
    for layout, first, spans, chunks, blocks, partial_sums in launches:
        for_prepare, for_update = constants(name, layout, partial_sums != 0)
        kernels.prepare[(spans,)](table, prepared, first, **for_prepare)
        if blocks:
            kernels.update[(blocks,)](
                table, prepared, first, spans, chunks, partial_sums, **for_update
            )
