"""Instructions for each element in the GPU kernels for compact state, which needs no GPU.

    python -m bench instructions --arch 90

The steps have bfloat16 weights and a penalty. `loop` is what a thread executes for each element in
the main loop. `total` adds the thread's share of the work for each block, which includes a search
among 256 tensors. common/sass.py says how the path is found. `spills` counts the instructions that
access local memory, anywhere in the kernel.
"""

import re
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from lifelong_kernels import _C

from ..common import options, sass
from ..common.report import Report

THREADS = 128  # in a block, in both back ends
SEARCH_ITERATIONS = 8
# For each rule and storage: a hex digit of csrc/span.h's Format for each stream, the weight last,
# and the bytes that vector stores write for each element.
LAYOUTS = {
    ("Momentum", "compact"): (0x330333, 4),
    ("Momentum", "8bit"): (0x360633, 3),
    ("Adam", "compact"): (0x333333, 6),
    ("Adam", "8bit"): (0x366633, 4),
}


def cuda_code(rule: str, layout: int, arch: int) -> str:
    # The name of a kernel for a KnownLayout contains the layout's bits.
    name = re.compile(rf"update.*{rule}If.*Lm{layout}E")
    kernels = sass.kernels("-arch", f"sm_{arch}", _C.__file__)
    return next(code for kernel, code in kernels.items() if name.search(kernel))


def triton_code(rule: str, layout: int, arch: int) -> str:
    from lifelong_kernels.triton import compile_arguments, kernels

    from ..common.triton_binary import compile_kernel

    _, arguments = compile_arguments(rule, layout, False)
    with TemporaryDirectory() as folder:
        path = Path(folder, "update.cubin")
        path.write_bytes(compile_kernel(kernels.update, arguments, arch))
        return sass.kernels(path)["update"]


def main(argv: list[str]) -> None:
    parser = options.Parser(__name__, __doc__)
    parser.add_csv()
    parser.add_argument("--arch", type=int, default=90, help="such as 80 (default: %(default)s)")
    args = parser.parse_args(argv)
    back_ends = {"CUDA": cuda_code, "Triton": triton_code}
    if str(args.arch) not in _C.cuda_architectures.split():
        print(f"This build has no CUDA code for sm_{args.arch}.")
        del back_ends["CUDA"]
    report = Report(args.csv)
    for back_end, (rule, storage) in product(back_ends, LAYOUTS):
        formats, stored_bytes = LAYOUTS[rule, storage]
        layout = formats | _C.layout_flags[0]
        code = back_ends[back_end](rule, layout, args.arch)
        count = sass.count(code)
        loop = len(count.main_loop) * stored_bytes / sass.vector_bytes(count.main_loop, "STG")
        for_block = count.rest + SEARCH_ITERATIONS * len(count.search_loop)
        report.add(
            arch=args.arch,
            back_end=back_end,
            rule=rule,
            storage=storage,
            loop=loop,
            total=loop + for_block * THREADS / _C.chunk_size(layout, False),
            spills=len(re.findall(r"\b(?:LDL|STL)\b", code)),
        )
