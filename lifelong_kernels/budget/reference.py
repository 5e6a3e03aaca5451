"""What a model predicted on some batches, and the KL from that to what it predicts now.

`KL(p || q) = E_p[log p] - E_p[log q]`. Where all of `p` would take too much memory, both means are
taken over the same stratified draws from `p`, which is unbiased however flat `p` is.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..distributed import sharding
from ..distributed.ranks import Ranks
from ..execution import (
    Forward,
    Prediction,
    model_devices,
    predicting,
    trees,
)
from ..importance import declared_likelihood, resolve_likelihood
from .digests import digest, find_batches

NUMBERS = 1 << 24  # of 4 bytes, that all batches share
LIMIT = 256_000_000  # bytes. It is passed only where positions are so many that each gets _FEWEST.
_FEWEST, _MOST = 8, 8192  # draws for a position
_CHUNK = 1 << 20  # logits that are widened at a time

# For each part of a batch: "expected", a row of probabilities or of draws for each prediction;
# "score", the sum of E_p[log p]; the counts of "positions" and "classes"; and "bernoulli".
Entry = dict[str, Any]


class Reference:
    """Every rank keeps all of it, so any one can save it. They share the work of measuring."""

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        forward: Forward | None,
        likelihood: str | None,
        group: Any,
    ) -> None:
        if isinstance(batches, Tensor | Mapping):
            raise TypeError("batches must be an iterable; for a single batch, pass [batch]")
        self._model, self._forward, self._group = model, forward, group
        kinds = {device.type for device in model_devices(model)}
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in filter(torch.amp.is_autocast_available, kinds)
        ]
        likelihood = declared_likelihood(model, likelihood)
        with self._predicting() as (ranks, predictions):
            self.batches = ranks.gather([*map(_copied, batches)])
            own: dict[int, list[Entry]] = {}
            for index in range(ranks.rank, len(self.batches), ranks.size):
                own[index], generator = [], torch.Generator().manual_seed(index)
                for prediction, parts in predictions(self.batches[index]):
                    likelihood = resolve_likelihood(likelihood, prediction)
                    room = NUMBERS // len(self.batches) // parts
                    own[index].append(_entry(prediction, likelihood, room, generator))
                    _check_size(own.values())
            found = dict(ranks.gather([*own.items()]))
        self.entries: list[list[Entry]] = [found[index] for index in range(len(found))]
        _check_size(self.entries)
        if not self._positions(range(len(found))):
            raise ValueError("batches has no sample that counts; is it empty, or used up?")

    def _find_ranks(self) -> Ranks:
        """Replicas that set different strengths would drift apart, so all ranks are the default."""
        ranks = Ranks(self._model, self._group)
        alone = ranks.size == 1 and self._group is None and dist.is_initialized()
        return Ranks(self._model, dist.group.WORLD) if alone else ranks

    def dealt(self, most: int) -> list[list[int]]:
        """The batches in shares of about equal size, each with work for every rank."""
        sizes = [self._positions([index]) for index in range(len(self.batches))]
        count = min(
            most,
            len(sizes) // self.ranks.size,
            int(1.5 * sum(sizes) / max(sizes)),
            sum(map(bool, sizes)),
        )
        shares: list[list[int]] = [[] for _ in range(max(count, 1))]
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            min(shares, key=lambda share: sum(map(sizes.__getitem__, share))).append(index)
        return shares

    def kl(self, chosen: Sequence[int] | None = None) -> float:
        """Of these batches or all, in nats for each position."""
        chosen = range(len(self.batches)) if chosen is None else chosen
        with self._predicting() as (ranks, predictions):
            sums = torch.zeros(len(self.batches), dtype=torch.float64, device="cpu")
            for index in chosen[ranks.rank :: ranks.size]:
                now = predictions(self.batches[index])
                for entry, (prediction, _) in zip(self.entries[index], now, strict=True):
                    sums[index] += _divergence(prediction, entry)
            ranks.reduce(sums)
        return sums.sum().clamp(min=0).item() / self._positions(chosen)

    def state_dict(self, batches: bool) -> dict[str, Any]:
        if not batches:
            return {"digests": [*map(digest, self.batches)], "entries": self.entries}
        return {"batches": [*map(trees.plain, self.batches)], "entries": self.entries}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        entries, digests = state["entries"], state.get("digests")
        batches = state["batches"] if digests is None else find_batches(digests, self.batches)
        if batches is None:
            raise ValueError(
                "the budget was saved without its batches, and this Budget has other ones; make "
                "it with the same batches as the one that was saved"
            )
        if len(batches) != len(entries) or not batches:
            raise ValueError("the saved budget's batches and predictions do not belong together")
        saved, own = trees.leaves(batches), trees.leaves(trees.plain(self.batches))
        if len(saved) != len(own) or not all(
            a.cpu().equal(b.cpu()) for a, b in zip(saved, own, strict=True)
        ):
            self.batches = [*map(_copied, batches)]  # otherwise they keep their own classes
        self.entries = _copied(entries)

    def _positions(self, chosen: Iterable[int]) -> int:
        return sum(entry["positions"] for index in chosen for entry in self.entries[index])

    @contextmanager
    def _predicting(self) -> Iterator[tuple[Ranks, Any]]:
        """The model runs as it did for the reference: with that autocast, and the same noise."""
        sharding.reshard(self._model)
        self.ranks = ranks = self._find_ranks()
        with ExitStack() as stack:
            predict = stack.enter_context(predicting(self._model, self._forward, ranks))
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield ranks, predict


def _copied(tree: Any) -> Any:
    return trees.mapped(lambda tensor: tensor.detach().clone(), tree)


def _check_size(entries: Iterable[list[Entry]]) -> None:
    if sum(entry["expected"].nbytes for own in entries for entry in own) > LIMIT:
        raise ValueError(
            f"the reference predictions would take more than {LIMIT // 10**6} MB; pass fewer "
            "batches. A few thousand positions measure a KL well"
        )


def _log_probabilities(prediction: Prediction, bernoulli: bool) -> Iterator[Tensor]:
    """A row for each prediction that counts, a few at a time. A Bernoulli logit makes a row."""
    output, counted = prediction.output, prediction.counted
    rows = output.flatten(0, -2) if output.dim() > 1 else output[:, None]
    height = max(_CHUNK // rows.shape[1], 1)
    chunks: Iterable[Tensor] = rows.split(height)
    if counted is not None and not counted.all():
        chunks = (rows[own] for own in counted.flatten().nonzero()[:, 0].split(height))
    for chunk in chunks:
        logits = nn.functional.pad(chunk.reshape(-1, 1), (0, 1)) if bernoulli else chunk
        yield logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def _mean(logs: Tensor, expected: Tensor) -> Tensor:
    """The sum over rows of `E_p[logs]`. It may overwrite `logs`."""
    if expected.is_floating_point():
        # A class that is ruled out has the log -inf, and must count for nothing.
        return logs.clamp_(min=-1e30).mul_(expected).sum(1).sum(dtype=torch.float64)
    return logs.gather(1, expected.long()).sum(dtype=torch.float64) / expected.shape[1]


def _entry(
    prediction: Prediction, likelihood: str | None, room: int, generator: torch.Generator
) -> Entry:
    """It keeps about `room` numbers."""
    output, counted, bernoulli = prediction.output, prediction.counted, likelihood == "bernoulli"
    positions = (
        int(counted.sum())
        if counted is not None
        else output.shape[: max(output.dim() - 1, 1)].numel()
    )
    width, kept, scores = max(room // (positions or 1), _FEWEST), [], []
    for logs in _log_probabilities(prediction, bernoulli):
        expected = logs.exp().float()
        if logs.shape[1] > width:
            expected = _draws(expected, min(width, _MOST), generator)
        kept.append(expected.cpu())
        scores.append(_mean(logs, expected))
    if not (score := torch.stack(scores).sum()).isfinite():
        raise ValueError("the model's logits are NaN or inf")
    return {
        "expected": torch.cat(kept),
        "score": score.item(),
        "positions": positions,
        "classes": logs.shape[1],
        "bernoulli": bernoulli,
    }


def _draws(p: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """For each row, one class from each of `count` equal shares of its probability."""
    cumulative = p.cumsum(1)
    offsets = torch.rand(len(p), count, generator=generator, device="cpu").to(p.device)
    shares = (torch.arange(1, count + 1, device=p.device) - offsets) / count  # in (0, 1]
    found = torch.searchsorted(cumulative, shares * cumulative[:, -1:], out_int32=True)
    return found.clamp_(max=p.shape[1] - 1)


def _divergence(prediction: Prediction, entry: Entry) -> float:
    """Summed over the positions."""
    scores, first = [], 0
    for logs in _log_probabilities(prediction, entry["bernoulli"]):
        expected, first = entry["expected"][first : first + len(logs)], first + len(logs)
        if logs.shape[1] != entry["classes"] or len(expected) != len(logs):
            break
        scores.append(_mean(logs, expected.to(logs.device)))
    else:
        if first == len(entry["expected"]):
            return entry["score"] - torch.stack(scores).sum().item()
    raise ValueError(
        f"the model's output, of shape {tuple(prediction.output.shape)}, is not the one that the "
        "budget's reference has; pass a forward that returns just the old classes"
    )
