"""Time of optimizer.step(), against torch.optim, eager code and torch.compile.

    python -m bench steps --shapes mlp 100x1000 --suites AdamW+penalty

A suite names what the step does, and a contender is one implementation of it. Before any timing,
the contenders must move the weights alike.

Columns:
  ratio      the contender's time over that of the suite's first row
  low, high  the ratio's 95% interval
  gb_per_s   the bytes that our step reads and writes, for each second
  share      gb_per_s over the machine's streaming rate
  peak_mb    the memory that one step allocates
"""

import argparse
import gc
from collections.abc import Callable
from functools import partial
from itertools import product

import torch

from lifelong_kernels.timing import Action, Timing, ratio

from ..common import machine, options, peers
from ..common.contenders import Comparison, Contender, ours
from ..common.report import Report, ratio_columns
from ..common.shapes import shapes_of

SUITES = ("SGD", "SGD+penalty", "AdamW", "AdamW+penalty", "AdamW+penalty+clip")


class Streaming:
    """Measures memory bandwidth as the better of torch's copy and in-place add on 512 MiB.

    A shared machine's bandwidth drifts, so `actions` are timed in turns with the contenders.
    """

    def __init__(self, device: torch.device) -> None:
        a, b = torch.rand(2, 1 << 27, device=device)
        self.actions: dict[str, Action] = {"copy": lambda: a.copy_(b), "add": lambda: a.add_(b)}
        self._bytes = a.nbytes

    def gb_per_s(self, times: dict[str, Timing]) -> float:
        """Counts bytes read and written: two arrays for the copy, and three for the add."""
        return max(2 / times["copy"].device, 3 / times["add"].device) * self._bytes / 1e6


def our_contenders(suite: str, device: torch.device) -> dict[str, Contender]:
    _, *extras = suite.split("+")
    contenders = {"lk": ours(suite)}
    if device.type == "cuda":
        contenders["lk triton"] = ours(suite, backend="triton")
    if extras == ["penalty"]:
        bfloat16 = partial(ours, suite, torch.bfloat16)
        contenders["lk bfloat16"] = bfloat16()
        contenders["lk compact"] = bfloat16(compact=True)
        contenders["lk 8bit"] = bfloat16(compact="8bit")
        if device.type == "cuda":
            contenders["lk compact triton"] = bfloat16(compact=True, backend="triton")
            contenders["lk 8bit triton"] = bfloat16(compact="8bit", backend="triton")
    return contenders


def peer_contenders(suite: str, device: torch.device) -> dict[str, Contender]:
    optimizer, *extras = suite.split("+")
    makers: dict[str, Callable[..., Action]] = {}
    if not extras:
        makers["torch default"] = peers.torch_step
        makers["torch fused"] = partial(peers.torch_step, fused=True)
    else:
        for name, adder in peers.PENALTY_ADDERS.items():
            makers[f"eager {name}"] = partial(peers.eager_step, adder=adder, clip="clip" in extras)
    if extras == ["penalty"]:
        makers["compile loop"] = partial(peers.compiled_step, foreach=False)
        if device.type == "cuda":
            makers["compile foreach"] = partial(peers.compiled_step, foreach=True)
    if suite == "SGD+penalty":
        makers["in the loss, 1 task"] = partial(peers.penalty_in_loss_step, tasks=1)
        makers["in the loss, 5 tasks"] = partial(peers.penalty_in_loss_step, tasks=5)
    return {name: Contender(partial(make, optimizer=optimizer)) for name, make in makers.items()}


def run_suite(
    shapes: str, suite: str, args: argparse.Namespace, streaming: Streaming, report: Report
) -> None:
    available = our_contenders(suite, args.device) | peer_contenders(suite, args.device)
    contenders = options.unskipped(available, args.skip)
    comparison = Comparison(contenders, shapes_of(shapes), args.device)
    times = comparison.time(args.rounds, **streaming.actions)
    baseline = next(iter(times.values()))
    for name, contender in contenders.items():
        time = times[name]
        gb_per_s = share = None
        if contender.bytes_per_weight:
            bytes_moved = contender.bytes_per_weight * comparison.problems[name].weight_count
            gb_per_s = bytes_moved / time.device / 1e6
            share = gb_per_s / streaming.gb_per_s(times)
        gpu_columns = {"host_ms": time.host, "device_ms": time.device}
        report.add(
            shapes=shapes,
            suite=suite,
            contender=name,
            ms=time.total,
            **(gpu_columns if args.device.type == "cuda" else {}),
            **ratio_columns(ratio(time, baseline)),
            gb_per_s=gb_per_s,
            share=share,
            peak_mb=machine.peak_megabytes(comparison.steps[name], args.device),
        )


def main(argv: list[str]) -> None:
    parser = options.timing_parser(__name__, __doc__, rounds=9)
    parser.add_shapes(["mlp", "lora", "resnet50", "gpt2"])
    parser.add_subset("--suites", SUITES)
    parser.add_skip("compile*")
    args = parser.parse_args(argv)
    report, streaming = Report(args.csv, args.device), Streaming(args.device)
    for shapes, suite in product(args.shapes, args.suites):
        run_suite(shapes, suite, args, streaming, report)
        torch.compiler.reset()
        gc.collect()
