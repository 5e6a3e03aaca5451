"""Time of a step in each storage, against torch.compile, DeepSpeed and 8-bit optimizers.

    python -m bench storage --shapes 15x2048x2048 --storages compact 8bit

With a penalty, the peer is a float32 step under torch.compile. Without one, the peers are
DeepSpeedCPUAdam in float32, and the 8-bit AdamW of bitsandbytes, torchao and flashoptim, where they
are installed and run on the device. Our float32 step is a peer too. Before any timing, all must
move the weights alike. `ratio` is the peer's time over ours, and `low` and `high` are its 95%
interval.

ATEN_CPU_CAPABILITY=avx2 restricts us and torch to AVX2, but not DeepSpeed. Give such a run a
separate TORCHINDUCTOR_CACHE_DIR. DeepSpeed needs DS_ACCELERATOR=cpu on a machine with no GPU.
"""

import argparse
import gc
from functools import partial
from importlib.util import find_spec
from itertools import product

import torch

from lifelong_kernels.timing import ratio

from ..common import machine, options, peers
from ..common.contenders import Comparison, Contender, ours
from ..common.problem import Compact
from ..common.report import Report, ratio_columns
from ..common.shapes import shapes_of

SUITES = ("SGD+penalty", "AdamW+penalty", "AdamW")
# For each storage's name, the dtype of the weights and the value of `compact=`.
STORAGES: dict[str, tuple[torch.dtype, Compact]] = {
    "bfloat16": (torch.bfloat16, False),
    "float16": (torch.float16, False),
    "compact": (torch.bfloat16, True),
    "8bit": (torch.bfloat16, "8bit"),
    "compact-float16": (torch.float16, True),
    "8bit-float16": (torch.float16, "8bit"),
    "compact-float32": (torch.float32, True),
}


def peer_contenders(suite: str, device: torch.device) -> dict[str, Contender]:
    optimizer, *extras = suite.split("+")
    if "penalty" in extras:
        compiled = partial(peers.compiled_step, optimizer=optimizer, foreach=False)
        return {"compile": Contender(compiled)}
    contenders = {
        library: Contender(partial(peers.eight_bit_step, library=library), dtype=torch.bfloat16)
        for library in peers.EIGHT_BIT_OPTIMIZERS
    } | {"deepspeed": Contender(peers.deepspeed_step)}
    del contenders["flashoptim" if device.type == "cpu" else "deepspeed"]
    return {library: peer for library, peer in contenders.items() if find_spec(library)}


def run_suite(shapes: str, suite: str, args: argparse.Namespace, report: Report) -> None:
    storages = {
        name: ours(suite, STORAGES[name][0], compact=STORAGES[name][1]) for name in args.storages
    }
    others = {"lk float32": ours(suite)} | options.unskipped(
        peer_contenders(suite, args.device), args.skip
    )
    comparison = Comparison(others | storages, shapes_of(shapes), args.device, args.channels_last)
    times = comparison.time(args.rounds)
    for peer, storage in product(others, storages):
        report.add(
            shapes=shapes + " channels_last" * args.channels_last,
            suite=suite,
            storage=storage,
            ms=times[storage].total,
            peer=peer,
            peer_ms=times[peer].total,
            **ratio_columns(ratio(times[peer], times[storage])),
        )


def main(argv: list[str]) -> None:
    parser = options.timing_parser(__name__, __doc__, rounds=15)
    parser.add_shapes(["15x2048x2048"])
    parser.add_subset("--suites", SUITES)
    parser.add_subset("--storages", [*STORAGES])
    parser.add_skip("torchao")
    parser.add_argument(
        "--channels-last", action="store_true", help="use that layout for 4-D parameters"
    )
    args = parser.parse_args(argv)
    machine.follow_torchs_instruction_set()
    report = Report(args.csv, args.device)
    for shapes, suite in product(args.shapes, args.suites):
        run_suite(shapes, suite, args, report)
        torch.compiler.reset()
        gc.collect()
