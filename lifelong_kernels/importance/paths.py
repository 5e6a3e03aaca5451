"""Decides whether one backward pass over a batch can serve all its samples, and says why not."""

from collections.abc import Callable
from typing import NamedTuple

from .passes import ForwardPass

# What an estimator needs beyond independent samples. It returns what is missing, or "".
Requirement = Callable[[ForwardPass], str]


class Path(NamedTuple):
    """How a batch is run."""

    fast: bool  # one backward pass for the batch. The general path makes one for each sample.
    reason: str  # why the path is not the fast one
    splits: bool  # whether the general path runs a sample alone, rather than inside its batch


def choose_path(run: ForwardPass, splits: bool, interaction: str, needs: Requirement) -> Path:
    """The path of a batch, from the evidence about it.

    Args:
        run: The batch's first forward pass.
        splits: Whether samples can be taken out of the batch and run alone.
        interaction: What the single-sample check has found so far, or "".
        needs: The estimator's requirement.

    Raises:
        ValueError: If the samples surely interact and cannot be run alone.
    """
    if run.graph.shape[0] < 2:
        return Path(False, "the batch has one sample", splits=False)
    if run.trace.surely_mixed and not splits:
        raise interaction_error(f"at {run.trace.mixed_at}")
    if not run.graph.root:
        reason = "the output depends on no trainable parameter"
    elif run.trace.mixed_at:
        reason = f"samples may interact at {run.trace.mixed_at}"
    else:
        reason = (interaction if splits else "") or run.graph.unsafe or needs(run)
    return Path(not reason, reason, splits)


def interaction_error(evidence: str) -> ValueError:
    return ValueError(
        f"the samples of a batch interact in the model ({evidence}), as they do under BatchNorm "
        "with no running statistics, so their importance would depend on the batch; pass batches "
        "of one sample, or split=True if each tensor of a batch has a row for each sample and the "
        "model can run one"
    )
