"""The reference for one forward pass, and the KL from that reference to a later prediction.

`KL(p || q) = E_p[log p] - E_p[log q]`. Where storing all of `p` would take too much memory, both
means are taken over the same stratified samples from `p`. That is unbiased for any `p`.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..execution import Prediction

_MIN_SAMPLES, _MAX_SAMPLES = 8, 8192  # for each position
_CHUNK = 1 << 20  # outputs that are converted to float32 at a time

# "expected" has a row for each prediction: its probabilities, its sampled classes, or a Gaussian's
# mean. "score" is the sum of E_p[log p], without any constant. The other keys are the counts of
# "positions" and "classes", and whether the likelihood is "bernoulli" or "gaussian".
Entry = dict[str, Any]
_FLAGS = ("bernoulli", "gaussian")


def new_entry(
    prediction: Prediction, likelihood: str, capacity: int, generator: torch.Generator
) -> Entry:
    """The reference for one forward pass. Probabilities take about `capacity` numbers at most."""
    counted = prediction.counted
    positions = len(prediction.rows()) if counted is None else int(counted.sum())
    width, kept, scores = max(capacity // (positions or 1), _MIN_SAMPLES), [], []
    for current in _distributions(prediction, likelihood):
        expected = current.clone() if likelihood == "gaussian" else current.exp().float()
        if current.shape[1] > width and likelihood != "gaussian":
            expected = _stratified_samples(expected, min(width, _MAX_SAMPLES), generator)
        kept.append(expected.cpu())
        scores.append(_score(current, expected, likelihood))
    if not (score := torch.stack(scores).sum()).isfinite():
        raise ValueError("the model's outputs are NaN or inf")
    counts = {"positions": positions, "classes": current.shape[1]}
    flags = {name: name == likelihood for name in _FLAGS}
    return {"expected": torch.cat(kept), "score": score.item(), **counts, **flags}


def summed_kl(prediction: Prediction, entry: Entry) -> float:
    """The KL, summed over the positions. A Gaussian's is for a variance of 1."""
    likelihood, scores, start = next(filter(entry.__getitem__, _FLAGS), "softmax"), [], 0
    for current in _distributions(prediction, likelihood):
        expected, start = entry["expected"][start : start + len(current)], start + len(current)
        if current.shape[1] != entry["classes"] or len(expected) != len(current):
            break
        scores.append(_score(current, expected.to(current.device), likelihood))
    else:
        if start == len(entry["expected"]):
            return entry["score"] - torch.stack(scores).sum().item()
    raise ValueError(
        f"the model's output, of shape {tuple(prediction.output.shape)}, is not the one that the "
        "budget's reference has; pass a forward that returns just the old classes"
    )


def _distributions(prediction: Prediction, likelihood: str) -> Iterator[Tensor]:
    """A row for each valid position, in chunks: its log-probabilities, or a Gaussian's mean.

    Each Bernoulli logit makes a row of two classes.
    """
    rows, counted = prediction.rows(), prediction.counted
    height, dtype = max(_CHUNK // rows.shape[1], 1), torch.promote_types(rows.dtype, torch.float32)
    chunks: Iterable[Tensor] = rows.split(height)
    if counted is not None and not counted.all():
        chunks = (rows[valid] for valid in counted.flatten().nonzero()[:, 0].split(height))
    for chunk in chunks:
        if likelihood == "bernoulli":
            chunk = nn.functional.pad(chunk.reshape(-1, 1), (0, 1))
        yield chunk.to(dtype) if likelihood == "gaussian" else chunk.log_softmax(-1, dtype=dtype)


def _score(current: Tensor, expected: Tensor, likelihood: str) -> Tensor:
    """The sum over rows of `E_p[log q]`. It may overwrite log-probabilities in `current`."""
    if likelihood == "gaussian":
        return (current - expected).square_().sum(1).sum(dtype=torch.float64) / -2
    if expected.is_floating_point():
        # A masked class has the log -inf and the probability 0, and must add nothing.
        return current.clamp_(min=-1e30).mul_(expected).sum(1).sum(dtype=torch.float64)
    return current.gather(1, expected.long()).sum(dtype=torch.float64) / expected.shape[1]


def _stratified_samples(p: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """For each row of `p`, one class from each of `count` equal intervals of its probability."""
    cumulative = p.cumsum(1)
    offsets = torch.rand(len(p), count, generator=generator, device="cpu").to(p.device)
    quantiles = (torch.arange(1, count + 1, device=p.device) - offsets) / count  # in (0, 1]
    classes = torch.searchsorted(cumulative, quantiles * cumulative[:, -1:], out_int32=True)
    return classes.clamp_(max=p.shape[1] - 1)
