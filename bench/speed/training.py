"""Times a whole training step of GPT-2 (124 M weights) with AdamW: forward, backward and update.

`total_mb` is what the weights, the optimizer and the penalty hold, plus the peak of one step.
"""

from functools import partial

import torch
from torch import Tensor, nn

import lifelong_kernels as lk
from lifelong_kernels.timing import interleaved

from ..common import machine, report
from ..common.models import Batch, gpt2, summed_loss, tokens

Task = list[tuple[Tensor, Tensor, Tensor]]  # parameter, importance, anchor


def step(
    model: nn.Module, batch: Batch, optimizer: torch.optim.Optimizer, tasks: list[Task]
) -> None:
    x, y = batch
    with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
        loss = summed_loss(model(x), y) / y.numel()
    for task in tasks:
        loss = loss + sum((b * (p - anchor) ** 2).sum() for p, b, anchor in task)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def main(argv: list[str]) -> None:
    parser = report.parser(__doc__, "training", rounds=5)
    parser.add_argument(
        "--batch", type=int, nargs=2, default=(4, 128), metavar=("SAMPLES", "TOKENS")
    )
    args = parser.parse_args(argv)
    model = gpt2(12).to(args.device)
    params: list[Tensor] = list(model.parameters())
    x, y = (tensor.to(args.device) for tensor in tokens(50257, *args.batch))
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1e-3)
    tasks = [[(p, torch.full_like(p, 1e-3), p.detach().clone()) for p in params] for _ in range(5)]
    stock = torch.optim.AdamW(params, 1e-5, fused=True)
    runs: dict[str, tuple[torch.optim.Optimizer, list[Task], int]] = {  # with copies of the weights
        "lk, any number of tasks": (lk.AdamW(params, 1e-5, penalty=penalty), [], 5),
        "no penalty": (stock, [], 3),
        "in the loss, 1 task": (stock, tasks[:1], 5),
        "in the loss, 5 tasks": (stock, tasks, 13),
    }
    steps = {name: partial(step, model, (x, y), *run[:2]) for name, run in runs.items()}
    out, times = report.Report(args.csv, args.device), interleaved(steps, args.device, args.rounds)
    for name, time in times.items():
        held = runs[name][2] * sum(param.nbytes for param in params) / 1e6
        peak = machine.peak_megabytes(steps[name], args.device)
        ratio = time.total / times["no penalty"].total
        out.add(contender=name, tokens=y.numel(), ms=time.total, ratio=ratio, total_mb=held + peak)
