"""How closely a budget is held on small models, and what they learn beside two peers.

    python -m bench budget_small --problems markov --seeds 0

`markov` is a one-layer Llama that knows one Markov language and learns another, in full or through
LoRA. `mnist` is an MLP that knows MNIST and learns it with permuted pixels.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

import lifelong_kernels as lk

from ..common import budget_runs, mnist, sweep
from ..common.budget_runs import Problem, Row
from ..common.markov import markov_model, markov_texts
from ..common.models import Batch, mlp
from ..common.report import Report

STEPS, CALM_STEPS, LR = 400, 200, 1e-3


def markov(seed: int, _: Path | None, lora: bool = False) -> Problem:
    def texts(language: int, count: int, part: int) -> Any:
        return markov_texts(language, count, seed=10 * seed + part)

    model, options = markov_model(), dict[str, Any](forward=lk.causal_lm, labels="sampled")
    if lora:
        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
        curvature: Any = lk.kronecker(model, texts(0, 224, 1).split(32), damping=0.3, **options)
    else:
        curvature = lk.ewc(model, texts(0, 224, 1).split(32), **options)
    return Problem(
        model,
        curvature,
        held_out=[texts(0, 32, 2)],
        unseen=[texts(0, 256, 3)],
        old_like=texts(0, 16 * CALM_STEPS, 4).split(16),
        new=texts(1, 16 * STEPS, 5).split(16),
        test=[texts(1, 256, 6)],
        loss=lambda model, ids: model(ids, labels=ids, use_cache=False).loss,
        lr=LR,
        budget=0.1,
        strength=100.0,
        floor=0.0 if lora else 0.05,
        reading={"forward": lk.causal_lm},
    )


def digits(seed: int, folder: Path | None) -> Problem:
    def batches(split: Batch, task: int, size: int) -> list[Batch]:
        x, y = mnist.permuted(split, pixel_orders[task])
        return [(x[chosen], y[chosen]) for chosen in torch.randperm(len(x)).split(size)]

    def loss(model: Any, batch: Batch) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])

    splits, pixel_orders = mnist.load(folder or mnist.download()), mnist.pixel_orders(2)
    model = mlp(784, 256, 256, 10)
    optimizer = lk.Adam(model.parameters(), LR)
    for batch in batches(splits.train, 0, 128):
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return Problem(
        model,
        lk.ewc(model, batches(splits.train, 0, 500)[:10], labels="sampled"),
        held_out=batches(splits.validation, 0, 1024)[:2],
        unseen=batches(splits.test, 0, 1000),
        old_like=batches(splits.train, 0, 128)[:CALM_STEPS],
        new=batches(splits.train, 1, 128)[:STEPS],
        test=batches(splits.test, 1, 1000),
        loss=loss,
        lr=LR,
        budget=0.03,
        strength=10.0,
    )


PROBLEMS: dict[str, Callable[[int, Path | None], Problem]] = {
    "markov": markov,
    "markov_lora": partial(markov, lora=True),
    "mnist": digits,
}


def rows_of(folder: Path | None, job: tuple[str, int]) -> list[Row]:
    name, seed = job
    torch.manual_seed(seed)
    runs = budget_runs.all_runs(PROBLEMS[name](seed, folder), seed)
    return [{"problem": name, "seed": seed} | row for row in runs]


def main(argv: list[str]) -> None:
    parser = sweep.parser(__name__, f"{__doc__}{budget_runs.DESCRIPTION}", resumes=False)
    parser.add_subset("--problems", [*PROBLEMS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="(default: 0 1 2)")
    args = parser.parse_args(argv)
    report = Report(args.csv)
    with sweep.process_pool(args.workers) as pool:
        for rows in pool.map(partial(rows_of, args.data), product(args.problems, args.seeds)):
            for row in rows:
                report.add(**row)
