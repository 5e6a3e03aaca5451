"""Times the narrow storages beside peers whose storage differs, after checking that they agree.

`ratio` is the peer's time over ours. ATEN_CPU_CAPABILITY=avx2 holds both sides to AVX2; give
that run a TORCHINDUCTOR_CACHE_DIR of its own.
"""

from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import torch

from lifelong_kernels import _C
from lifelong_kernels.timing import interleaved, ratio

from ..common import peers, report
from ..common.problem import Problem
from ..common.shapes import shapes_of
from .steps import Contender, check_agreement, ours

SUITES = ("SGD+penalty", "AdamW+penalty", "AdamW")


def rivals(suite: str) -> dict[str, Contender]:
    if suite != "AdamW":
        kind = suite.split("+")[0]
        return {"compile float32": Contender(partial(peers.compiled, kind=kind, foreach=False))}
    return {
        library: Contender(partial(peers.eight_bit, library=library), dtype=torch.bfloat16)
        for library in filter(find_spec, peers.EIGHT_BIT)
    }


def run_suite(shapes: str, suite: str, args: Any, out: report.Report) -> None:
    own = {
        "float32": ours(suite),
        "compact": ours(suite, torch.bfloat16, compact=True),
        "8bit": ours(suite, torch.bfloat16, compact="8bit"),
    }
    entrants = own | rivals(suite)
    by_dtype = {
        d: Problem(shapes_of(shapes), args.device, d) for d in (torch.float32, torch.bfloat16)
    }
    problems = {name: by_dtype[contender.dtype] for name, contender in entrants.items()}
    steps = {name: contender.make(problems[name]) for name, contender in entrants.items()}
    check_agreement(steps, problems)
    times = interleaved(
        steps, args.device, args.rounds, lambda: [p.reset() for p in by_dtype.values()]
    )
    for peer, name in product(rivals(suite), own):
        out.add(
            shapes=shapes,
            suite=suite,
            storage=name,
            ms=times[name].total,
            peer=peer,
            peer_ms=times[peer].total,
            **report.columns(ratio(times[peer], times[name])),
        )


def main(argv: list[str]) -> None:
    parser = report.parser(__doc__, "storage", rounds=15)
    parser.add_argument("--shapes", nargs="+", default=["6x2048x2048"], help=shapes_of.__doc__)
    parser.add_argument("--suites", nargs="+", default=SUITES, choices=SUITES)
    args = parser.parse_args(argv)
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        _C.use_instruction_set("avx2")
    out = report.Report(args.csv, args.device)
    for shapes, suite in product(args.shapes, args.suites):
        run_suite(shapes, suite, args, out)
        torch.compiler.reset()
