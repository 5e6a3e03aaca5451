"""A model's predictions on some batches, and the KL from those to its predictions now.

`KL(p || q) = E_p[log p] - E_p[log q]`. Where storing all of `p` would take too much memory, both
means are taken over the same stratified samples from `p`. That is unbiased for any `p`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..distributed.ranks import Ranks
from ..execution import Forward, Prediction, placement, predicting, trees
from ..importance import declared_likelihood, resolve_likelihood
from .digests import digest, find_batches

CAPACITY = 1 << 24  # the probabilities or sampled classes, of 4 bytes, that all batches share
MAX_BYTES = 256_000_000  # reached only with so many positions that each gets _MIN_SAMPLES
_MIN_SAMPLES, _MAX_SAMPLES = 8, 8192  # for each position
_CHUNK = 1 << 20  # logits that are converted to float32 at a time

# The reference for one forward pass. "expected" has a row of probabilities or of sampled classes
# for each prediction, and "score" is the sum of E_p[log p]. The other keys are the counts of
# "positions" and "classes", and whether the likelihood is "bernoulli".
Entry = dict[str, Any]


class Reference:
    """Every rank keeps all batches and predictions, so any one can save them. The ranks share the
    work of measuring."""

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
        kinds = {device.type for device in placement.model_devices(model)}
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in filter(torch.amp.is_autocast_available, kinds)
        ]
        likelihood = declared_likelihood(model, likelihood)
        with self._predicting() as predict:
            self.batches = placement.gather_batches([*map(_copied, batches)], model, self.ranks)
            local: dict[int, list[Entry]] = {}
            for index in range(self.ranks.rank, len(self.batches), self.ranks.size):
                local[index], generator = [], torch.Generator().manual_seed(index)
                for prediction, passes in predict(self.batches[index]):
                    likelihood = resolve_likelihood(likelihood, prediction)
                    capacity = CAPACITY // len(self.batches) // passes
                    local[index].append(_entry(prediction, likelihood, capacity, generator))
                    _check_size(local.values())
            by_index = dict(self.ranks.gather([*local.items()]))
        self.entries: list[list[Entry]] = [by_index[index] for index in range(len(by_index))]
        _check_size(self.entries)
        if not self._positions(range(len(by_index))):
            raise ValueError("batches has no sample that counts; is it empty, or used up?")

    def split(self, max_shares: int) -> list[list[int]]:
        """The batches' indices, in shares of about equal size that have work for every rank."""
        sizes = [self._positions([index]) for index in range(len(self.batches))]
        by_size = int(1.5 * sum(sizes) / max(sizes))
        count = min(max_shares, len(sizes) // self.ranks.size, by_size, sum(map(bool, sizes)))
        shares: list[list[int]] = [[] for _ in range(max(count, 1))]
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            min(shares, key=lambda share: sum(map(sizes.__getitem__, share))).append(index)
        return shares

    def kl(self, indices: Sequence[int] | None = None) -> float:
        """The KL on these batches, or on all, in nats for each position."""
        indices = range(len(self.batches)) if indices is None else indices
        with self._predicting() as predict:
            sums = torch.zeros(len(self.batches), dtype=torch.float64, device="cpu")
            for index in indices[self.ranks.rank :: self.ranks.size]:
                predictions = predict(self.batches[index])
                for entry, (prediction, _) in zip(self.entries[index], predictions, strict=True):
                    sums[index] += _summed_kl(prediction, entry)
            self.ranks.reduce(sums)
        return sums.sum().clamp(min=0).item() / self._positions(indices)

    def state_dict(self, batches: bool) -> dict[str, Any]:
        if not batches:
            return {"digests": [*map(digest, self.batches)], "entries": self.entries}
        # On the host, or torch.load would put them on the saving rank's device in every rank.
        saved = [placement.on_host(trees.plain(batch)) for batch in self.batches]
        return {"batches": saved, "entries": self.entries}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        entries, has_batches = state["entries"], "digests" not in state
        digests = [*map(digest, state["batches"])] if has_batches else state["digests"]
        if len(digests) != len(entries) or not entries:
            raise ValueError("the saved budget's batches and predictions do not belong together")
        # Saved batches are plain lists and dicts, so equal live ones are preferred.
        batches = find_batches(digests, self.batches)
        if batches is None and not has_batches:
            raise ValueError(
                "the budget was saved without its batches, and this Budget has other ones; make "
                "it with the same batches as the one that was saved"
            )
        if not batches:
            batches = placement.placed_like([*map(_copied, state["batches"])], self.batches)
        self.batches, self.entries = batches, placement.on_host(_copied(entries))

    def _positions(self, indices: Iterable[int]) -> int:
        return sum(entry["positions"] for index in indices for entry in self.entries[index])

    @contextmanager
    def _predicting(self) -> Iterator[Any]:
        """Gives `predict(batch)`, under the autocast settings that the reference was taken with."""
        self.ranks = Ranks(self._model, self._group)
        if self.ranks.size == 1 and self._group is None and dist.is_initialized():
            # The model may be a replica whose DDP wrapper we lack. Replicas need equal strengths.
            self.ranks = Ranks(self._model, dist.group.WORLD)
        with predicting(self._model, self._forward, self.ranks) as predict, ExitStack() as stack:
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield predict


def _copied(tree: Any) -> Any:
    return trees.mapped(lambda tensor: tensor.detach().clone(), tree)


def _check_size(entries: Iterable[list[Entry]]) -> None:
    if sum(entry["expected"].nbytes for batch in entries for entry in batch) > MAX_BYTES:
        raise ValueError(
            f"the reference predictions would take more than {MAX_BYTES // 10**6} MB; pass fewer "
            "batches. A few thousand positions measure a KL well"
        )


def _log_probabilities(prediction: Prediction, bernoulli: bool) -> Iterator[Tensor]:
    """A row for each valid position, in chunks. Each Bernoulli logit makes a row of two classes."""
    output, counted = prediction.output, prediction.counted
    rows = output.flatten(0, -2) if output.dim() > 1 else output[:, None]
    height = max(_CHUNK // rows.shape[1], 1)
    chunks: Iterable[Tensor] = rows.split(height)
    if counted is not None and not counted.all():
        chunks = (rows[valid] for valid in counted.flatten().nonzero()[:, 0].split(height))
    for chunk in chunks:
        logits = nn.functional.pad(chunk.reshape(-1, 1), (0, 1)) if bernoulli else chunk
        yield logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def _summed_expectation(logs: Tensor, expected: Tensor) -> Tensor:
    """The sum over rows of `E_p[logs]`. It may overwrite `logs`."""
    if expected.is_floating_point():
        # A masked class has the log -inf and the probability 0, and must add nothing.
        return logs.clamp_(min=-1e30).mul_(expected).sum(1).sum(dtype=torch.float64)
    return logs.gather(1, expected.long()).sum(dtype=torch.float64) / expected.shape[1]


def _entry(
    prediction: Prediction, likelihood: str | None, capacity: int, generator: torch.Generator
) -> Entry:
    """The reference for one forward pass, in about `capacity` numbers."""
    output, counted, bernoulli = prediction.output, prediction.counted, likelihood == "bernoulli"
    rows = output.shape[: max(output.dim() - 1, 1)].numel()
    positions = rows if counted is None else int(counted.sum())
    width, kept, scores = max(capacity // (positions or 1), _MIN_SAMPLES), [], []
    for logs in _log_probabilities(prediction, bernoulli):
        expected = logs.exp().float()
        if logs.shape[1] > width:
            expected = _stratified_samples(expected, min(width, _MAX_SAMPLES), generator)
        kept.append(expected.cpu())
        scores.append(_summed_expectation(logs, expected))
    if not (score := torch.stack(scores).sum()).isfinite():
        raise ValueError("the model's logits are NaN or inf")
    counts = {"positions": positions, "classes": logs.shape[1]}
    return {"expected": torch.cat(kept), "score": score.item(), **counts, "bernoulli": bernoulli}


def _stratified_samples(p: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """For each row of `p`, one class from each of `count` equal intervals of its probability."""
    cumulative = p.cumsum(1)
    offsets = torch.rand(len(p), count, generator=generator, device="cpu").to(p.device)
    quantiles = (torch.arange(1, count + 1, device=p.device) - offsets) / count  # in (0, 1]
    classes = torch.searchsorted(cumulative, quantiles * cumulative[:, -1:], out_int32=True)
    return classes.clamp_(max=p.shape[1] - 1)


def _summed_kl(prediction: Prediction, entry: Entry) -> float:
    scores, start = [], 0
    for logs in _log_probabilities(prediction, entry["bernoulli"]):
        expected, start = entry["expected"][start : start + len(logs)], start + len(logs)
        if logs.shape[1] != entry["classes"] or len(expected) != len(logs):
            break
        scores.append(_summed_expectation(logs, expected.to(logs.device)))
    else:
        if start == len(entry["expected"]):
            return entry["score"] - torch.stack(scores).sum().item()
    raise ValueError(
        f"the model's output, of shape {tuple(prediction.output.shape)}, is not the one that the "
        "budget's reference has; pass a forward that returns just the old classes"
    )
