"""Times whole optimizer.step() calls beside their peers, after checking that the results agree.

`ratio` is a row's time over that of the first row of its suite, and `low` and `high` its interval.
`share` is GB/s over the machine's streaming rate. `peak_mb` is what a step allocates.
"""

import gc
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from typing import Any, NamedTuple

import torch

import lifelong_kernels as lk
from lifelong_kernels.timing import Action, interleaved, ratio

from ..common import machine, peers, report
from ..common.problem import Problem
from ..common.shapes import shapes_of

SUITES = ("SGD", "SGD+penalty", "AdamW", "AdamW+penalty", "AdamW+penalty+clip")


class Contender(NamedTuple):
    make: Callable[[Problem], Action]
    bytes_moved: float | None = None  # for each weight
    dtype: torch.dtype = torch.float32


def ours(suite: str, dtype: torch.dtype = torch.float32, **options: Any) -> Contender:
    kind, *extras = suite.split("+")
    compact = options.get("compact", False)

    def make(problem: Problem) -> Action:
        penalty = problem.penalty(compact) if "penalty" in extras else None
        clip = peers.MAX_NORM if "clip" in extras else None
        settings = {**peers.SETTINGS[kind], "penalty": penalty, "max_grad_norm": clip, **options}
        return getattr(lk, kind)(problem.params, **settings).step

    weight = dtype.itemsize if compact else max(dtype.itemsize, 4)  # with its correction
    state = {False: 4, True: 2, "8bit": 1 + 1 / 16}[compact]
    terms = state + (dtype.itemsize if compact else 4) if "penalty" in extras else 0
    grad = dtype.itemsize * (1 + ("clip" in extras))
    return Contender(make, 2 * weight + grad + (2 if kind == "SGD" else 4) * state + terms, dtype)


def contenders(suite: str, device: torch.device) -> dict[str, Contender]:
    kind, *extras = suite.split("+")
    found = {"lk": ours(suite)}
    if device.type == "cuda":
        found["lk triton"] = ours(suite, backend="triton")
    makers: dict[str, Callable[..., Action]] = {}
    if not extras:
        makers = {"torch default": peers.stock, "torch fused": partial(peers.stock, fused=True)}
    else:
        for name, adder in (("loop", peers.add_in_a_loop), ("foreach", peers.add_with_foreach)):
            makers[f"eager {name}"] = partial(peers.eager, adder=adder, clip="clip" in extras)
    if extras == ["penalty"]:
        found["lk bfloat16"] = ours(suite, torch.bfloat16)
        found["lk compact"] = ours(suite, torch.bfloat16, compact=True)
        found["lk 8bit"] = ours(suite, torch.bfloat16, compact="8bit")
        makers["compile loop"] = partial(peers.compiled, foreach=False)
        if device.type == "cuda":
            found["lk compact triton"] = ours(suite, torch.bfloat16, compact=True, backend="triton")
            found["lk 8bit triton"] = ours(suite, torch.bfloat16, compact="8bit", backend="triton")
            makers["compile foreach"] = partial(peers.compiled, foreach=True)
    if suite == "SGD+penalty":
        makers["in the loss, 1 task"] = partial(peers.in_the_loss, tasks=1)
        makers["in the loss, 5 tasks"] = partial(peers.in_the_loss, tasks=5)
    return found | {name: Contender(partial(make, kind=kind)) for name, make in makers.items()}


def check_agreement(steps: dict[str, Action], problems: dict[str, Problem]) -> None:
    """Two steps must move the weights alike: 16-bit ones on average, the others one by one."""
    expected = None
    for name, step in steps.items():
        problem = problems[name]
        problem.reset()
        for _ in range(2):
            step()
            problem.reset_grads()
        moved = problem.displacement()
        expected = moved if expected is None else expected
        if problem.dtype.itemsize == 2:
            agrees = abs(moved.dot(expected) / expected.dot(expected) - 1) < 0.03
        else:
            agrees = (moved - expected).norm() < 1e-3 * expected.norm()
        if not agrees:
            raise SystemExit(f"{name} disagrees with {next(iter(steps))}")


def run_suite(
    shapes: str, suite: str, args: Any, stream: machine.Streaming, out: report.Report
) -> None:
    entrants = {
        name: contender
        for name, contender in contenders(suite, args.device).items()
        if not any(fnmatch(name, pattern) for pattern in args.skip)
    }
    dtypes = {contender.dtype for contender in entrants.values()}
    by_dtype = {dtype: Problem(shapes_of(shapes), args.device, dtype) for dtype in dtypes}
    problems = {name: by_dtype[contender.dtype] for name, contender in entrants.items()}
    steps = {name: contender.make(problems[name]) for name, contender in entrants.items()}
    check_agreement(steps, problems)
    times = interleaved(
        steps | stream.actions,
        args.device,
        args.rounds,
        lambda: [p.reset() for p in by_dtype.values()],
    )
    rate = stream.rate(times)
    for name, time in times.items():
        moved = entrants[name].bytes_moved
        speed = moved and moved * problems[name].count / time.device / 1e6
        split = (
            {"host_ms": time.host, "device_ms": time.device} if args.device.type == "cuda" else {}
        )
        out.add(
            **{"shapes": shapes, "suite": suite, "contender": name, "ms": time.total, **split},
            **report.columns(ratio(time, next(iter(times.values())))),
            gb_per_s=speed or "",
            share=speed / rate if speed else "",
            peak_mb=machine.peak_megabytes(steps[name], args.device),
        )


def main(argv: list[str]) -> None:
    parser = report.parser(__doc__, "steps", rounds=9)
    parser.add_argument(
        "--shapes", nargs="+", default=["mlp", "lora", "resnet50", "gpt2"], help=shapes_of.__doc__
    )
    parser.add_argument("--suites", nargs="+", default=SUITES, choices=SUITES)
    parser.add_argument("--skip", nargs="+", default=[], help="contenders, such as 'compile*'")
    args = parser.parse_args(argv)
    out, stream = report.Report(args.csv, args.device), machine.Streaming(args.device)
    for shapes in args.shapes:
        for suite in args.suites:
            run_suite(shapes, suite, args, stream, out)
            torch.compiler.reset()
            gc.collect()
