"""Times every public call but the estimators beside the nearest PyTorch, to find slow corners.

The shapes are not those of any model, and not the ones that the kernels were tuned on.
"""

import copy
import io
import random
import subprocess
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import nn

import lifelong_kernels as lk
from lifelong_kernels.timing import Action, interleaved, ratio

from ..common import peers, report
from ..common.problem import STRENGTH, Problem
from ..common.shapes import shapes_of

Case = tuple[str, Action, list[Action]]  # a name, ours, and the peers
SHAPES = ["1x1000", "1x1e7", "500x1000", "30x300007", "3000x101"]
OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "SGD": ("SGD", {}),
    "SGD, momentum": ("SGD", {"momentum": 0.9}),
    "SGD, all options": (
        "SGD",
        {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1, "maximize": True},
    ),
    "Adam, decay": ("Adam", {"weight_decay": 0.1}),
    "AdamW": ("AdamW", {}),
}


def versus_stock(name: str, params: Any, kind: str, **options: Any) -> Case:
    def step(library: Any, **mode: Any) -> Action:
        return getattr(library, kind)(params(), 1e-5, **options, **mode).step

    modes = ({"foreach": False}, {"foreach": True}, {"fused": True})
    return name, step(lk), [step(torch.optim, **mode) for mode in modes]


def optimizer_cases(problem: Problem) -> Iterator[Case]:
    for name, (kind, options) in OPTIONS.items():
        yield versus_stock(name, lambda: problem.params, kind, **options)
    groups = lambda: [{"params": [param]} for param in problem.params]  # noqa: E731
    yield versus_stock("AdamW, a group each", groups, "AdamW")
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        other = Problem(problem.shapes, problem.device, dtype)
        for kind, options in (("SGD", {"momentum": 0.9}), ("AdamW", {})):
            yield versus_stock(f"{kind}, {str(dtype)[6:]}", other.model.parameters, kind, **options)
            if dtype == torch.bfloat16:
                compact = getattr(lk, kind)(other.params, 1e-5, **options, compact=True).step
                yield (
                    f"{kind}, compact",
                    compact,
                    versus_stock("", other.model.parameters, kind, **options)[2],
                )
    convs = Problem([(max(s[0] // 72, 1), 8, 3, 3) for s in problem.shapes], problem.device)
    convs.model.to(memory_format=torch.channels_last)
    yield versus_stock("AdamW, channels_last", convs.model.parameters, "AdamW")

    idle = Problem(problem.shapes, problem.device)
    case = versus_stock("SGD, long idle", idle.model.parameters, "SGD", momentum=0.9)
    torch._foreach_mul_(idle.grads, 1e-38)  # the momentum that some 800 idle steps leave
    for step in (case[1], *case[2]):
        step()
    torch._foreach_zero_(idle.grads)
    yield case


def missing_cases(problem: Problem) -> Iterator[Case]:
    """A random fifth of the gradients is missing at each step, as with routed experts."""
    draw, count = random.Random(0), len(problem.params)
    choices = [set(draw.sample(range(count), count // 5)) for _ in range(50)]

    def stepper(library: Any, **mode: Any) -> Action:
        own = Problem(problem.shapes, problem.device)
        optimizer, grads = library.AdamW(own.params, 1e-5, **mode), own.grads
        changes = cycle(zip(choices, [*choices[1:], choices[0]], strict=True))

        def step() -> None:  # both sides pay for setting the gradients
            back, gone = next(changes)
            for index in back:
                own.params[index].grad = grads[index]
            for index in gone:
                own.params[index].grad = None
            optimizer.step()

        return step

    yield "AdamW, gradients missing", stepper(lk), [stepper(torch.optim, fused=True)]


def penalty_cases(problem: Problem) -> Iterator[Case]:
    params, grads, b, anchors = problem.params, problem.grads, problem.importances, problem.anchors
    data, named = [p.detach() for p in params], {str(i): t for i, t in enumerate(b)}
    adders = [
        torch.no_grad()(make(problem)) for make in (peers.add_in_a_loop, peers.add_with_foreach)
    ]
    eager = [
        peers.eager(problem, "SGD", make) for make in (peers.add_in_a_loop, peers.add_with_foreach)
    ]
    penalty, pair = problem.penalty(), {"importances": b, "anchors": anchors, "strength": STRENGTH}

    def value() -> None:
        gaps = torch._foreach_sub(data, anchors)
        torch.stack([(w * gap).dot(gap) for w, gap in zip(b, gaps, strict=True)]).sum()

    accums = [torch.zeros_like(t) for t in data]
    op = partial(lk.ops.apply_momentum_, params, grads, accums, **pair, **peers.SETTINGS["SGD"])  # type: ignore[arg-type]
    yield "ops.apply_momentum_", op, eager
    yield "ops.add_penalty_grad_", partial(lk.ops.add_penalty_grad_, params, grads, **pair), adders  # type: ignore[arg-type]
    yield "ops.penalty_value", partial(lk.ops.penalty_value, params, **pair), [value]  # type: ignore[arg-type]
    yield (
        "ops.squared_norm",
        partial(lk.ops.squared_norm, grads),
        [partial(nn.utils.get_total_norm, grads, foreach=True)],
    )
    yield "value", penalty.value, [value]
    yield "add_to_grads", penalty.add_to_grads, adders
    stock = torch.optim.SGD(params, **peers.SETTINGS["SGD"], fused=True)
    problem.penalty().attach(stock)
    yield "attach", stock.step, eager

    totals, centres = [t.clone() for t in b], [t.clone() for t in anchors]

    def fold() -> None:  # with no checks, and no constant
        torch._foreach_add_(totals, b)
        torch._foreach_lerp_(centres, data, torch._foreach_div(b, totals))

    def checked_fold() -> None:
        ends = [end for tensors in (b, data) for t in tensors for end in t.aminmax()]
        lows = torch.stack(ends)
        if not (lows.isfinite().all() & (lows[: 2 * len(b)] >= 0).all()):
            raise ValueError
        gaps, new = torch._foreach_sub(data, centres), torch._foreach_add(totals, b)
        moves = torch._foreach_mul(torch._foreach_div(b, new), gaps)
        pulls = torch._foreach_mul(totals, gaps)
        torch.stack([pull.dot(move) for pull, move in zip(pulls, moves, strict=True)]).tolist()
        torch._foreach_add_(centres, moves)
        totals[:] = new

    yield "consolidate", partial(penalty.consolidate, named), [checked_fold]
    yield "consolidate, peer unchecked", partial(penalty.consolidate, named), [fold]


def state_cases(problem: Problem) -> Iterator[Case]:
    def save(optimizer: torch.optim.Optimizer) -> bytes:
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        return file.getvalue()

    def load(optimizer: torch.optim.Optimizer, saved: bytes) -> None:
        optimizer.load_state_dict(torch.load(io.BytesIO(saved)))

    ours, theirs = lk.AdamW(problem.params), torch.optim.AdamW(problem.params)
    ours.step(), theirs.step()
    yield "save", partial(save, ours), [partial(save, theirs)]
    yield "load", partial(load, ours, save(ours)), [partial(load, theirs, save(theirs))]
    # torch's optimizer goes on to write into what it was given, unless that is a copy.
    kept = copy.deepcopy(theirs.state_dict())
    copying = lambda: theirs.load_state_dict(copy.deepcopy(kept))  # noqa: E731
    yield "load, leaving the source alone", partial(ours.load_state_dict, kept), [copying]

    @torch.no_grad()
    def flatten() -> None:
        for tensors in (problem.params, problem.grads):
            nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(tensors), tensors)

    yield "flatten", partial(lk.flatten, problem.params), [flatten]


def main(argv: list[str]) -> None:
    parser = report.parser(__doc__, "calls", rounds=7)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help=shapes_of.__doc__)
    parser.add_argument("--calls", nargs="+", default=["*"], help="such as 'SGD*'")
    args = parser.parse_args(argv)
    out = report.Report(args.csv, args.device)

    def measure(shapes: str, name: str, ours: Action, others: list[Action]) -> None:
        if not any(fnmatch(name, pattern) for pattern in args.calls):
            return
        actions = {str(i): action for i, action in enumerate([ours, *others])}
        own, *rest = interleaved(actions, args.device, args.rounds).values()
        times = {"ms": own.total, "best_peer_ms": min(rest).total}
        out.add(shapes=shapes, call=name, **times, **report.columns(ratio(min(rest), own)))

    imports = [
        partial(subprocess.run, [sys.executable, "-c", f"import {n}"])
        for n in (lk.__name__, "torch")
    ]
    measure("-", "import", imports[0], [imports[1]])
    for shapes in args.shapes:
        for cases in (optimizer_cases, missing_cases, penalty_cases, state_cases):
            for case in cases(Problem(shapes_of(shapes), args.device)):
                measure(shapes, *case)
