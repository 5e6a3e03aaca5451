"""Compiles the Triton kernels for a GPU, without needing one: the arguments are ARCH and FOLDER.

A separate script, because a process that interprets Triton cannot also compile it.
"""

import sys
from pathlib import Path

from bench.common.triton_binary import compile_kernel
from lifelong_kernels import _C
from lifelong_kernels.triton import compile_arguments, kernels

# A hex digit of csrc/span.h's Format for each stream, the weight last.
STOCHASTIC = _C.layout_flags[0]
STEP_LAYOUTS = [
    0x110111,
    0x220222,
    0x5110133,
    0x5110144,
    0x330333 | STOCHASTIC,
    0x360633 | STOCHASTIC,
]
LAYOUTS = {
    "Momentum": STEP_LAYOUTS,
    "Adam": [layout | (layout & 0xF00) << 4 for layout in STEP_LAYOUTS],
    "PenaltyGrad": [0x110011, 0x110033, 0x360033],
    "PenaltyValue": [0x110001, 0x330003, 0x360003],
    "SquaredNorm": [0x10, 0x30],
    "CountInvalid": [0x11, 0x13],
    "Fold": [0x110011, 0x330013, 0x360013 | STOCHASTIC],
    "Encode": [0x610],
    "Decode": [0x60010],
}


if __name__ == "__main__":
    arch, folder = int(sys.argv[1]), Path(sys.argv[2])
    for rule, layouts in LAYOUTS.items():
        for layout in layouts:
            is_reduction = rule in ("PenaltyValue", "SquaredNorm", "CountInvalid", "Fold")
            for_prepare, for_update = compile_arguments(rule, layout, is_reduction)
            compile_kernel(kernels.prepare, for_prepare, arch)
            cubin = compile_kernel(kernels.update, for_update, arch)
            (folder / f"{rule}_{layout:x}.cubin").write_bytes(cubin)
