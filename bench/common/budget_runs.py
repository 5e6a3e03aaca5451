"""The runs that judge a Budget on one problem, and the peers that they are compared with."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import log, sqrt
from typing import Any

import torch
from torch import Tensor, nn

import lifelong_kernels as lk

SETTLED, STARTED, RECOVERED = 100, 50, 20  # steps after which the band and the shrinking count
FIXED, ONCE = "fixed strength", "shrunk once"
COLUMNS = ("run", "strength", "kl", "unseen_kl", "loss", "low", "high", "shrunk", "peer_loss")
Row = dict[str, Any]

DESCRIPTION = f"""
The runs, all under AdamW:
  constant        a constant rate, and a measurement at every step
  sparse          the same with rarer measurements
  shift           the same as `constant`, but the new task begins only after data like the old
  falling         a rate that falls to zero, as Trainer's does
  {FIXED}  that schedule with no budget, at strengths that bracket the KL of `falling`
  {ONCE}     that schedule unprotected, and then one shrinking to the KL of `falling`

Columns, with every KL as a share of the budget:
  kl, unseen_kl  at the end, on the budget's batches and on others of their kind
  loss           on test data of the new task
  low, high      the KL on all of the budget's batches, from step {SETTLED} on
                 or from {RECOVERED} steps after the shift
  shrunk         the share of the steps that shrank, from step {STARTED} on
  peer_loss      for `falling`: the loss of a fixed strength, interpolated at the same KL
"""


@dataclass
class Problem:
    model: nn.Module  # trained on the old task
    curvature: dict[str, Any]
    held_out: Sequence[Any]  # the budget's batches
    unseen: Sequence[Any]
    old_like: Sequence[Any]  # batches for training, before a shift
    new: Sequence[Any]  # batches for training, one for each step
    test: Sequence[Any]
    loss: Callable[[Any, Any], Tensor]  # of a model on a batch
    lr: float
    budget: float
    strength: float  # where the search for a fixed strength starts
    floor: float = 0.05
    reading: dict[str, Any] = field(default_factory=dict)  # `forward` and `likelihood`
    dense: dict[str, int] = field(default_factory=lambda: {"every": 1})
    sparse: dict[str, int] = field(default_factory=lambda: {"every": 4})
    watch_every: int = 1  # steps between two measurements of the band
    fixed_runs: int = 7  # the most, once two strengths bracket the KL


def all_runs(problem: Problem, seed: int) -> Iterator[Row]:
    """Yields a row with `COLUMNS` for each run."""

    def row(name: str, results: Row) -> Row:
        return {column: results.get(column) for column in COLUMNS} | {"run": name}

    falling = train(problem, seed, pace=problem.dense, falls=True)
    fixed = [*_fixed_strengths(problem, seed, falling["kl"])]
    yield row("falling", falling | {"peer_loss": _loss_at(falling["kl"], fixed)})
    yield from (row(FIXED, results) for results in fixed)
    yield row(ONCE, train(problem, seed, strength=0.0, falls=True, shrink_to=falling["kl"]))
    yield row("constant", train(problem, seed, pace=problem.dense))
    yield row("sparse", train(problem, seed, pace=problem.sparse))
    yield row("shift", train(problem, seed, pace=problem.dense, shifts=True))


def train(
    problem: Problem,
    seed: int,
    *,
    pace: dict[str, Any] | None = None,
    strength: float = 1.0,
    falls: bool = False,
    shifts: bool = False,
    shrink_to: float | None = None,
) -> Row:
    """Trains a copy of the model. With a `pace`, which holds arguments for it, a Budget steers."""
    torch.manual_seed(seed)
    model, calm = copy.deepcopy(problem.model).train(), len(problem.old_like) * shifts
    batches = [*problem.old_like[:calm], *problem.new[: len(problem.new) - calm // 2]]
    penalty = lk.Penalty(model, strength)
    penalty.consolidate(problem.curvature, floor=problem.floor)
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = lk.AdamW(params, problem.lr, weight_decay=0, penalty=penalty)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 1 - falls, len(batches))
    limit = problem.budget if pace else None  # with None, a Budget only measures
    budget = lk.Budget(penalty, problem.held_out, kl=limit, **problem.reading, **pace or {})
    unseen = lk.Budget(penalty, problem.unseen, kl=None, **problem.reading)
    band, shrinks, watch_from = [], [], calm + RECOVERED if calm else SETTLED
    for step, batch in enumerate(batches, 1):
        problem.loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if pace:
            budget.step()
            shrinks.append(budget.shrinks)
            if not falls and step >= watch_from and not step % problem.watch_every:
                band.append(budget.measure() / problem.budget)
    if shrink_to:
        _shrink_to(budget, shrink_to * problem.budget, problem.model)
    results = {"kl": budget.enforce() / problem.budget, "strength": None if pace else strength}
    with torch.no_grad():
        loss = torch.stack([problem.loss(model.eval(), batch) for batch in problem.test]).mean()
    results |= {"unseen_kl": unseen.measure() / problem.budget, "loss": loss.item()}
    if pace:
        results["shrunk"] = (shrinks[-1] - shrinks[STARTED - 1]) / (len(shrinks) - STARTED)
    return results | {"low": min(band, default=None), "high": max(band, default=None)}


@torch.no_grad()
def _shrink_to(meter: lk.Budget, kl: float, original: nn.Module) -> None:
    """Interpolates between the original and the trained weights, until the KL is `kl`."""
    params = [*meter.penalty.model.parameters()]
    trained, low, high = [param.clone() for param in params], 0.0, 1.0
    while high - low > 0.003 * high:
        factor = (low + high) / 2
        for param, start, end in zip(params, original.parameters(), trained, strict=True):
            param.copy_(start.lerp(end, factor))
        low, high = (factor, high) if meter.measure() < kl else (low, factor)


def _fixed_strengths(problem: Problem, seed: int, kl: float) -> Iterator[Row]:
    """Brackets `kl` between strengths a factor of 2 apart, and then narrows the bracket."""
    strength, weak, strong, runs = problem.strength, 0.0, 0.0, 0
    while not (weak and strong and runs >= problem.fixed_runs):
        yield (results := train(problem, seed, strength=strength, falls=True))
        weak, strong = (strength, strong) if results["kl"] > kl else (weak, strength)
        strength, runs = sqrt(weak * strong) or 2 * weak or strong / 2, runs + 1


def _loss_at(kl: float, rows: list[Row]) -> float:
    """The loss at `kl`, interpolated in the log of the KL between the two nearest runs."""
    above = min((row for row in rows if row["kl"] > kl), key=lambda row: row["kl"])
    below = max((row for row in rows if row["kl"] <= kl), key=lambda row: row["kl"])
    share = log(kl / below["kl"]) / log(above["kl"] / below["kl"])
    return below["loss"] + share * (above["loss"] - below["loss"])
