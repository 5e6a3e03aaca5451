"""Time of the optimizers', penalty's and ops' calls, against the nearest PyTorch code.

    python -m bench calls --shapes 500x1000 --calls 'AdamW*' consolidate

The purpose is to find slow cases, so the default shapes are neither those of a model nor those that
the kernels were tuned on. `ratio` is the fastest peer's time over ours, and `low` and `high` are
its 95% interval.
"""

import copy
import io
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import nn

import lifelong_kernels as lk
from lifelong_kernels.timing import Action, interleaved, ratio

from ..common import options, peers
from ..common.problem import STRENGTH, Problem
from ..common.report import Report, ratio_columns
from ..common.shapes import shapes_of

SHAPES = ["1x1000", "1x1e7", "500x1000", "30x300007", "3000x101"]
LR = 1e-5
# For each case's name, the optimizer and its settings.
OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "SGD": ("SGD", {}),
    "SGD, momentum": ("SGD", {"momentum": 0.9}),
    "SGD, all options": (
        "SGD",
        {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1, "maximize": True},
    ),
    "Adam, decay": ("Adam", {"weight_decay": 0.1}),
    "AdamW": ("AdamW", {}),
}


class Case(NamedTuple):
    name: str
    ours: Action
    peers: list[Action]


def step_case(name: str, get_params: Callable[[], Any], optimizer: str, **settings: Any) -> Case:
    """Returns our optimizer's step, with each of the three modes of `torch.optim` as a peer."""

    def make_step(library: Any, **mode: Any) -> Action:
        return getattr(library, optimizer)(get_params(), LR, **settings, **mode).step

    modes = ({"foreach": False}, {"foreach": True}, {"fused": True})
    return Case(name, make_step(lk), [make_step(torch.optim, **mode) for mode in modes])


def optimizer_cases(problem: Problem) -> Iterator[Case]:
    for name, (optimizer, settings) in OPTIMIZERS.items():
        yield step_case(name, lambda: problem.params, optimizer, **settings)
    yield step_case(
        "AdamW, a group each", lambda: [{"params": [param]} for param in problem.params], "AdamW"
    )
    for dtype in ("float64", "bfloat16", "float16"):
        cast = Problem(problem.shapes, problem.device, getattr(torch, dtype))
        for optimizer, settings in (("SGD", {"momentum": 0.9}), ("AdamW", {})):
            yield step_case(f"{optimizer}, {dtype}", cast.model.parameters, optimizer, **settings)
            if dtype == "bfloat16":
                compact = getattr(lk, optimizer)(cast.params, LR, **settings, compact=True)
                name = f"{optimizer}, compact"
                case = step_case(name, cast.model.parameters, optimizer, **settings)
                yield case._replace(ours=compact.step)
    convs = Problem([(max(s[0] // 72, 1), 8, 3, 3) for s in problem.shapes], problem.device)
    convs.model.to(memory_format=torch.channels_last)
    yield step_case("AdamW, channels_last", convs.model.parameters, "AdamW")

    # About 800 steps with zero gradients leave a subnormal momentum, which can be slow on a CPU.
    idle = Problem(problem.shapes, problem.device)
    case = step_case("SGD, long idle", idle.model.parameters, "SGD", momentum=0.9)
    torch._foreach_mul_(idle.grads, 1e-38)
    for step in (case.ours, *case.peers):
        step()
    torch._foreach_zero_(idle.grads)
    yield case


def missing_gradient_cases(problem: Problem) -> Iterator[Case]:
    """A random fifth of the gradients is missing at each step, as with routed experts."""
    rng, count = random.Random(0), len(problem.params)
    missing = [set(rng.sample(range(count), count // 5)) for _ in range(50)]

    def make_step(library: Any, **mode: Any) -> Action:
        separate = Problem(problem.shapes, problem.device)
        optimizer, grads = library.AdamW(separate.params, LR, **mode), separate.grads
        changes = cycle(zip(missing, [*missing[1:], missing[0]], strict=True))

        def step() -> None:  # both sides' times include setting the gradients
            missing_before, missing_now = next(changes)
            for index in missing_before:
                separate.params[index].grad = grads[index]
            for index in missing_now:
                separate.params[index].grad = None
            optimizer.step()

        return step

    yield Case("AdamW, gradients missing", make_step(lk), [make_step(torch.optim, fused=True)])


def penalty_cases(problem: Problem) -> Iterator[Case]:
    params, grads = problem.params, problem.grads
    importances, anchors = problem.importances, problem.anchors
    weights = [param.detach() for param in params]
    adders = peers.PENALTY_ADDERS.values()
    eager_adds = [torch.no_grad()(adder(problem)) for adder in adders]
    eager_steps = [peers.eager_step(problem, "SGD", adder) for adder in adders]
    penalty = problem.penalty()
    terms: dict[str, Any] = {"importances": importances, "anchors": anchors, "strength": STRENGTH}

    def eager_value() -> None:
        drifts = torch._foreach_sub(weights, anchors)
        torch.stack([(b * d).dot(d) for b, d in zip(importances, drifts, strict=True)]).sum()

    momenta = [torch.zeros_like(weight) for weight in weights]
    yield Case(
        "ops.apply_momentum_",
        partial(lk.ops.apply_momentum_, params, grads, momenta, **terms, **peers.SETTINGS["SGD"]),
        eager_steps,
    )
    yield Case(
        "ops.add_penalty_grad_",
        partial(lk.ops.add_penalty_grad_, params, grads, **terms),
        eager_adds,
    )
    yield Case("ops.penalty_value", partial(lk.ops.penalty_value, params, **terms), [eager_value])
    yield Case(
        "ops.squared_norm",
        partial(lk.ops.squared_norm, grads),
        [partial(nn.utils.get_total_norm, grads, foreach=True)],
    )
    yield Case("value", penalty.value, [eager_value])
    yield Case("add_to_grads", penalty.add_to_grads, eager_adds)
    torch_sgd = torch.optim.SGD(params, **peers.SETTINGS["SGD"], fused=True)
    problem.penalty().attach(torch_sgd)
    yield Case("attach", torch_sgd.step, eager_steps)

    # Merging a task sums the importances, and moves each anchor to the importance-weighted mean.
    totals = [importance.clone() for importance in importances]
    mean_anchors = [anchor.clone() for anchor in anchors]

    def unchecked_merge() -> None:
        torch._foreach_add_(totals, importances)
        torch._foreach_lerp_(mean_anchors, weights, torch._foreach_div(importances, totals))

    def checked_merge() -> None:
        """Also validates the inputs and computes the penalty's constant, as `consolidate` does."""
        extremes = torch.stack([x for tensor in importances + weights for x in tensor.aminmax()])
        if not (extremes.isfinite().all() & (extremes[: 2 * len(importances)] >= 0).all()):
            raise ValueError
        drifts = torch._foreach_sub(weights, mean_anchors)
        new_totals = torch._foreach_add(totals, importances)
        moves = torch._foreach_mul(torch._foreach_div(importances, new_totals), drifts)
        weighted = torch._foreach_mul(totals, drifts)
        torch.stack([w.dot(move) for w, move in zip(weighted, moves, strict=True)]).tolist()
        torch._foreach_add_(mean_anchors, moves)
        totals[:] = new_totals

    consolidate = partial(penalty.consolidate, problem.named_importances)
    yield Case("consolidate", consolidate, [checked_merge])
    yield Case("consolidate, peer unchecked", consolidate, [unchecked_merge])


def state_cases(problem: Problem) -> Iterator[Case]:
    def save(optimizer: torch.optim.Optimizer) -> bytes:
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        return file.getvalue()

    def load(optimizer: torch.optim.Optimizer, saved: bytes, **options: bool) -> None:
        optimizer.load_state_dict(torch.load(io.BytesIO(saved)), **options)

    ours, peer = lk.AdamW(problem.params), torch.optim.AdamW(problem.params)
    ours.step()
    peer.step()
    yield Case("save", partial(save, ours), [partial(save, peer)])
    load_ours, load_peer = (partial(load, each, save(each)) for each in (ours, peer))
    yield Case("load", load_ours, [load_peer])
    yield Case("load, assign", partial(load_ours, assign=True), [load_peer])
    # torch's optimizer keeps the loaded tensors and updates them in place, so it needs a copy.
    state = copy.deepcopy(peer.state_dict())
    yield Case(
        "load, leaving the source alone",
        partial(ours.load_state_dict, state),
        [lambda: peer.load_state_dict(copy.deepcopy(state))],
    )

    @torch.no_grad()
    def flatten() -> None:
        for tensors in (problem.params, problem.grads):
            nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(tensors), tensors)

    yield Case("flatten", partial(lk.flatten, problem.params), [flatten])


def import_in_new_process(module: str) -> Action:
    return partial(subprocess.run, [sys.executable, "-c", f"import {module}"])


def main(argv: list[str]) -> None:
    parser = options.timing_parser(__name__, __doc__, rounds=7)
    parser.add_shapes(SHAPES)
    parser.add_argument(
        "--calls", nargs="+", default=["*"], metavar="PATTERN", help="calls to time, such as 'SGD*'"
    )
    args = parser.parse_args(argv)
    report = Report(args.csv, args.device)

    def measure(shapes: str, case: Case) -> None:
        if not any(fnmatch(case.name, pattern) for pattern in args.calls):
            return
        actions = {str(index): action for index, action in enumerate([case.ours, *case.peers])}
        our_time, *peer_times = interleaved(actions, args.device, args.rounds).values()
        best_peer = min(peer_times)
        report.add(
            shapes=shapes,
            call=case.name,
            ms=our_time.total,
            best_peer_ms=best_peer.total,
            **ratio_columns(ratio(best_peer, our_time)),
        )

    import_ours, import_torch = map(import_in_new_process, (lk.__name__, "torch"))
    measure("-", Case("import", import_ours, [import_torch]))
    for shapes in args.shapes:
        for cases in (optimizer_cases, missing_gradient_cases, penalty_cases, state_cases):
            for case in cases(Problem(shapes_of(shapes), args.device)):
                measure(shapes, case)
