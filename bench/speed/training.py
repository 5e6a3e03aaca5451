"""Time of a whole GPT-2 training step, against no penalty and a penalty in the loss.

    python -m bench training --batch 4 128

The model has 124 M random weights. A step is the forward pass, the backward pass and AdamW's
update. `ratio` is a row's time over that with no penalty. `total_mb` is the memory of the weights,
the optimizer and the penalty, plus the peak of one step.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import lifelong_kernels as lk
from lifelong_kernels.timing import interleaved

from ..common import machine, options
from ..common.models import Batch, gpt2, random_tokens, summed_loss
from ..common.report import Report

Task = list[tuple[Tensor, Tensor, Tensor]]  # parameter, importance, anchor


class Contender(NamedTuple):
    optimizer: torch.optim.Optimizer
    tasks_in_loss: list[Task]
    model_copies: int  # how many tensors it keeps for each parameter, the parameter included


def training_step(model: nn.Module, batch: Batch, contender: Contender) -> None:
    x, y = batch
    with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
        loss = summed_loss(model(x), y) / y.numel()
    for task in contender.tasks_in_loss:
        loss = loss + sum((b * (p - anchor) ** 2).sum() for p, b, anchor in task)
    loss.backward()
    contender.optimizer.step()
    contender.optimizer.zero_grad()


def main(argv: list[str]) -> None:
    parser = options.timing_parser(__name__, __doc__, rounds=5)
    parser.add_argument(
        "--batch",
        type=int,
        nargs=2,
        default=(4, 128),
        metavar=("SAMPLES", "TOKENS"),
        help="the shape of a batch (default: 4 128)",
    )
    args = parser.parse_args(argv)
    model = gpt2(12).to(args.device)
    params: list[Tensor] = list(model.parameters())
    x, y = (tensor.to(args.device) for tensor in random_tokens(50257, *args.batch))
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1e-3)
    tasks = [[(p, torch.full_like(p, 1e-3), p.detach().clone()) for p in params] for _ in range(5)]
    torch_adamw = torch.optim.AdamW(params, 1e-5, fused=True)
    contenders = {
        "lk, any number of tasks": Contender(lk.AdamW(params, 1e-5, penalty=penalty), [], 5),
        "no penalty": Contender(torch_adamw, [], 3),
        "in the loss, 1 task": Contender(torch_adamw, tasks[:1], 5),
        "in the loss, 5 tasks": Contender(torch_adamw, tasks, 13),
    }
    steps = {name: partial(training_step, model, (x, y), c) for name, c in contenders.items()}
    report = Report(args.csv, args.device)
    times = interleaved(steps, args.device, args.rounds)
    for name, time in times.items():
        kept_mb = contenders[name].model_copies * sum(param.nbytes for param in params) / 1e6
        report.add(
            contender=name,
            tokens=y.numel(),
            ms=time.total,
            ratio=time.total / times["no penalty"].total,
            total_mb=kept_mb + machine.peak_megabytes(steps[name], args.device),
        )
