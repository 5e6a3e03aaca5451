"""SCP: the mean over directions of the squared gradient of the data set's mean output."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from . import forwards, graph, loop
from .survey import Batch, Survey, masked, surveying

# The square is taken of a sum over all the data, so each direction in flight holds one gradient.
# These bytes decide how many share a pass: few if the data can be read again, and else all.
PASS_BYTES, ONE_PASS_BYTES = 8 << 20, 1 << 30


def scp(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: forwards.Forward | None = None,
    slices: int = 100,
    max_samples: int | None = None,
    generator: torch.Generator | None = None,
    group: Any = None,
) -> dict[str, Tensor]:
    """Sliced Cramér Preservation, `mean_l (d (xi_l . phi) / d theta)**2`.

    `phi` is the mean output over all samples, or over all their valid positions if the targets mark
    positions. The `xi_l` are `slices` random unit vectors from `generator`, or the basis vectors,
    which give the exact limit, if there are no more of them. The other arguments are `ewc`'s.
    """
    if slices < 1:
        raise ValueError(f"slices must be at least 1, not {slices}")
    with surveying(model, group) as survey:
        read = partial(survey.batches, batches, forward or forwards.default, max_samples, "SCP")
        shufflers = {source: source.get_state() for source in _shufflers(batches)}
        stream = read()
        peeked = [batch for batch in [next(stream, None)] if batch]
        outputs = survey.replicas.count(_rows(peeked[0]).shape[-1] if peeked else 0, "MAX")
        survey.total(outputs)
        directions = _directions(outputs, slices, generator, survey)

        importances = survey.zeros()
        size = sum(total.nbytes for total in importances.values())
        one_shot = isinstance(batches, Iterator)
        together = max((ONE_PASS_BYTES if one_shot else PASS_BYTES) // size, 1)
        if one_shot and together < len(directions):
            raise ValueError(
                "scp needs several passes over batches for a model of this size, and an iterator "
                "gives one; pass a list or a DataLoader"
            )
        first, *others = directions.split(together)
        _add_pass(importances, first, chain(_drain(peeked), stream), survey)
        for chosen in others:
            with torch.random.fork_rng(devices=[]):
                for source, state in shufflers.items():  # so a loader picks the same samples again
                    source.set_state(state)
                _add_pass(importances, chosen, read(), survey)
        return survey.named({p: total.div_(len(directions)) for p, total in importances.items()})


def _shufflers(batches: Any) -> list[torch.Generator]:
    own = (
        getattr(owner, "generator", None) for owner in (batches, getattr(batches, "sampler", None))
    )
    return [torch.default_generator, *(g for g in own if isinstance(g, torch.Generator))]


def _drain(items: list[Batch]) -> Iterator[Batch]:
    while items:
        yield items.pop()


def _rows(batch: Batch) -> Tensor:
    """The output with the numbers that make up `phi` along its last dimension."""
    output = batch.result.output
    return output.reshape(len(output), -1) if batch.result.counted is None else output


def _directions(
    outputs: int, slices: int, generator: torch.Generator | None, survey: Survey
) -> Tensor:
    if outputs <= slices:
        return torch.eye(outputs, dtype=torch.float64, device=survey.replicas.device)
    source = generator.device if generator else "cpu"
    drawn = torch.randn(slices, outputs, generator=generator, device=source, dtype=torch.float32)
    drawn = (drawn / drawn.norm(dim=1, keepdim=True)).to(survey.replicas.device)
    return survey.replicas.reduce(drawn * (survey.replicas.rank == 0))  # all take the first rank's


def _add_pass(
    importances: dict[Tensor, Tensor], directions: Tensor, stream: Iterable[Batch], survey: Survey
) -> None:
    sums = [
        {
            p: torch.zeros_like(p, dtype=torch.promote_types(p.dtype, torch.float32))
            for p in importances
        }
        for _ in directions
    ]
    count = 0
    for batch in stream:
        rows = _rows(batch)
        if rows.shape[-1] != directions.shape[1]:
            raise ValueError(
                "the size of the output changes between batches; for sequences, pass a forward "
                "that returns (output, targets) with a target for each position"
            )
        weights = masked(rows.new_ones(*rows.shape[:-1], 1), batch.taken)
        count += int(weights.count_nonzero())
        opaque = graph.is_opaque(graph.nodes(rows))
        for index, (direction, own) in enumerate(zip(directions, sums, strict=True)):
            for param, total in own.items():
                param.grad = total if total.dtype == param.dtype else None  # adds in place
            keep = index + 1 < len(sums)
            loop.backward(rows, weights * direction.to(rows), list(own), opaque, keep)
            for param, total in own.items():
                if param.grad is not None and param.grad is not total:
                    total += param.grad
                param.grad = None
        del batch, rows
    count = survey.total(count)
    for own in sums:
        for param, total in own.items():
            mean = survey.replicas.reduce(total).div_(count)
            mean = mean.abs() if mean.is_complex() else mean
            importances[param].addcmul_(mean, mean)
