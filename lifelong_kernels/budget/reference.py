"""A model's predictions on some batches, and the KL from those to its predictions now."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..distributed.ranks import Ranks
from ..execution import Forward, OutputVariance, placement, predicting, trees, unreached_params
from ..importance import declared_likelihood, resolve_likelihood
from .digests import digest, find_batches
from .divergence import Entry, new_entry, summed_kl

CAPACITY = 1 << 24  # the probabilities or sampled classes, of 4 bytes, that all batches share
MAX_BYTES = 256_000_000  # reached only with millions of positions, or wide Gaussian outputs


class Reference:
    """Every rank keeps all batches and predictions, so any one can save them. The ranks share the
    work of measuring.

    Attributes:
        batches: All ranks' batches.
        positions: How many positions count, in each batch.
        ranks: The ranks, as of the latest measurement.
    """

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
        likelihood, variance = declared_likelihood(model, likelihood), OutputVariance()
        with self._running(), predicting(model, forward, self.ranks) as predict:
            self.batches = placement.gather_batches([*map(_copied, batches)], model, self.ranks)
            local: dict[int, list[Entry]] = {}
            size = 0
            for index in range(self.ranks.rank, len(self.batches), self.ranks.size):
                local[index], generator = [], torch.Generator().manual_seed(index)
                for prediction, passes in predict(self.batches[index]):
                    likelihood = resolve_likelihood(likelihood, prediction)
                    capacity = CAPACITY // len(self.batches) // passes
                    entry = new_entry(prediction, likelihood or "softmax", capacity, generator)
                    local[index].append(entry)
                    _check_size(size := size + entry["expected"].nbytes)
                    if likelihood == "gaussian":
                        variance.add(prediction)
            by_index = dict(self.ranks.gather([*local.items()]))
        _check_size(sum(self.ranks.gather_numbers(size)))
        self._set_entries([by_index[index] for index in range(len(by_index))])
        if not any(self.positions):
            raise ValueError("batches has no sample that counts; is it empty, or used up?")
        self._variance = variance.over_ranks(self.ranks) if likelihood == "gaussian" else 1.0

    def summed_kls(self, indices: Sequence[int]) -> list[float]:
        """The KL of each of these batches, summed over its positions. All ranks get equal bits."""
        with self._running(), predicting(self._model, self._forward, self.ranks) as predict:
            sums = torch.zeros(len(indices), dtype=torch.float64, device="cpu")
            for at in range(self.ranks.rank, len(indices), self.ranks.size):
                entries, batch = self._entries[indices[at]], self.batches[indices[at]]
                for entry, (prediction, _) in zip(entries, predict(batch), strict=True):
                    sums[at] += summed_kl(prediction, entry)
            self.ranks.reduce(sums)
        return sums.div_(self._variance).tolist()

    def kl(self) -> float:
        """The KL on all batches, in nats for each position."""
        return mean_kl(self.summed_kls(range(len(self.batches))), self.positions)

    def unreached_params(self) -> set[Tensor]:
        """The trainable parameters that no gradient of any batch's output would reach."""
        with self._running():
            local = self.batches[self.ranks.rank :: self.ranks.size]
            return unreached_params(self._model, self._forward, local, self.ranks)

    def state_dict(self, batches: bool) -> dict[str, Any]:
        state = {"entries": self._entries, "variance": self._variance}
        if not batches:
            return {"digests": [*map(digest, self.batches)], **state}
        # On the host, or torch.load would put them on the saving rank's device in every rank.
        return {"batches": [placement.on_host(trees.plain(b)) for b in self.batches], **state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        entries, variance, has_batches = state["entries"], state["variance"], "digests" not in state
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
        self._set_entries(placement.on_host(_copied(entries)))
        self.batches, self._variance = batches, variance

    def _set_entries(self, entries: list[list[Entry]]) -> None:
        self.positions = [sum(entry["positions"] for entry in batch) for batch in entries]
        self._entries = entries

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Finds the ranks, and applies the autocast settings that the reference was taken with."""
        self.ranks = Ranks(self._model, self._group)
        if self.ranks.size == 1 and self._group is None and dist.is_initialized():
            # The model may be a replica whose DDP wrapper we lack. Replicas need equal strengths.
            self.ranks = Ranks(self._model, dist.group.WORLD)
        with ExitStack() as stack:
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield


def mean_kl(sums: Iterable[float], positions: Iterable[int]) -> float:
    """The KL for each position. Rounding can take a sum below 0, and a NaN stays a NaN."""
    return max(sum(sums) / sum(positions), 0.0)


def _copied(tree: Any) -> Any:
    return trees.mapped(lambda tensor: tensor.detach().clone(), tree)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"the reference predictions would take more than {MAX_BYTES // 10**6} MB; pass fewer "
            "batches. A few thousand positions measure a KL well"
        )
