"""Time of a step with 16- and 8-bit state, against torch.compile and 8-bit optimizers.

    python -m bench storage --shapes 6x2048x2048

With a penalty, the peer is a float32 step under torch.compile. Without one, the peers are the
AdamW8bit of bitsandbytes and of torchao, where installed. Before any timing, all must move the
weights alike. `ratio` is the peer's time over ours, and `low` and `high` are its 95% interval.

ATEN_CPU_CAPABILITY=avx2 restricts both sides to AVX2. Give such a run a separate
TORCHINDUCTOR_CACHE_DIR.
"""

import argparse
from functools import partial
from importlib.util import find_spec
from itertools import product

import torch

from lifelong_kernels import _C
from lifelong_kernels.timing import ratio

from ..common import options, peers
from ..common.contenders import Comparison, Contender, ours
from ..common.report import Report, ratio_columns
from ..common.shapes import shapes_of

SUITES = ("SGD+penalty", "AdamW+penalty", "AdamW")


def peer_contenders(suite: str) -> dict[str, Contender]:
    optimizer, *extras = suite.split("+")
    if "penalty" in extras:
        compiled = partial(peers.compiled_step, optimizer=optimizer, foreach=False)
        return {"compile float32": Contender(compiled)}
    return {
        library: Contender(partial(peers.eight_bit_step, library=library), dtype=torch.bfloat16)
        for library in filter(find_spec, peers.EIGHT_BIT_LIBRARIES)
    }


def run_suite(shapes: str, suite: str, args: argparse.Namespace, report: Report) -> None:
    storages = {
        "float32": ours(suite),
        "compact": ours(suite, torch.bfloat16, compact=True),
        "8bit": ours(suite, torch.bfloat16, compact="8bit"),
    }
    others = peer_contenders(suite)
    times = Comparison(storages | others, shapes_of(shapes), args.device).time(args.rounds)
    for peer, storage in product(others, storages):
        report.add(
            shapes=shapes,
            suite=suite,
            storage=storage,
            ms=times[storage].total,
            peer=peer,
            peer_ms=times[peer].total,
            **ratio_columns(ratio(times[peer], times[storage])),
        )


def main(argv: list[str]) -> None:
    parser = options.timing_parser(__name__, __doc__, rounds=15)
    parser.add_shapes(["6x2048x2048"])
    parser.add_subset("--suites", SUITES)
    args = parser.parse_args(argv)
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        _C.use_instruction_set("avx2")
    report = Report(args.csv, args.device)
    for shapes, suite in product(args.shapes, args.suites):
        run_suite(shapes, suite, args, report)
        torch.compiler.reset()
