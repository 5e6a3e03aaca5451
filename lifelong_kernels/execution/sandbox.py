"""`sandboxed`, the one way in which this library runs a user's model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .._compat.modules import unwrap
from ..distributed import sharding
from ..distributed.ranks import Ranks
from . import trees
from .eval_context import eval_context
from .fsdp import ShardedWeights
from .placement import model_devices
from .predictions import Prediction
from .randomness import RandomState
from .readers import Forward, reader_for
from .snapshots import AttributeSnapshot, BatchSnapshot, TensorSnapshot
from .weights import Weights


class Sandbox:
    """Starts every forward pass from the same model and batch, whatever earlier passes wrote."""

    def __init__(self, model: nn.Module, weights: Weights) -> None:
        self.model, self.weights, self.devices = model, weights, model_devices(model)
        self.tensors, self._attributes = TensorSnapshot(model), AttributeSnapshot(model)
        self._batch: BatchSnapshot | None = None  # of the latest pass
        self._has_run = self._writes_to_batches = False

    @contextmanager
    def forward_pass(self, batch: Any = None, *, keep_state: bool = False) -> Iterator[None]:
        """A context for one call of the model.

        Args:
            batch: What the model is given, if that must be protected too.
            keep_state: Continue from the state that the previous pass left in the model.
        """
        self.restore_batch()
        self._batch = BatchSnapshot(batch, self.tensors.watched or self._writes_to_batches)
        if self._has_run and not keep_state:
            self._attributes.restore()
            self.tensors.restore()
        self._has_run = True
        with self.tensors.watching(), self.weights.forward_pass():
            yield

    def restore_batch(self) -> None:
        """Undoes writes to the latest batch. The pass's graph is unusable afterwards."""
        batch, self._batch = self._batch, None
        if batch:
            batch.restore()
            self._writes_to_batches |= batch.was_written


@contextmanager
def sandboxed(model: nn.Module, ranks: Ranks) -> Iterator[Sandbox]:
    """A block in which each rank may run the model, in evaluation mode, any number of times.

    Afterwards the model is as it was, even after an exception. If one rank raises, all do.
    """
    with ranks.failing_together(), eval_context(model), ExitStack() as undo:
        kind = ShardedWeights if sharding.fsdp_modules(model) else Weights
        sandbox = Sandbox(unwrap(model), kind(model, ranks, undo))
        undo.callback(sandbox.tensors.verify)
        undo.callback(sandbox.tensors.restore)
        undo.callback(sandbox.restore_batch)
        yield sandbox


@contextmanager
def predicting(
    model: nn.Module, forward: Forward | None, ranks: Ranks
) -> Iterator[Callable[[Any], Iterator[tuple[Prediction, int]]]]:
    """Gives `predict(batch)`, which runs the model with no gradient and no side effect.

    A batch of packed texts is run as several smaller ones. `predict` yields the prediction for
    each, with their number. A model that draws random numbers gets the same ones in every pass.
    """
    random_state = RandomState(model_devices(model))
    with sandboxed(model, ranks) as sandbox, torch.no_grad(), random_state.replayed():
        reader = reader_for(sandbox.model, forward)

        def predict(batch: Any) -> Iterator[tuple[Prediction, int]]:
            unpacked = reader.unpack(trees.mapped(torch.clone, batch))  # the model may write to it
            for each in unpacked:
                with random_state.replayed(seed=0), sandbox.forward_pass():
                    prediction = reader.predict(each)
                sandbox.tensors.stop_watching_if_unwritten()
                yield prediction, len(unpacked)

        yield predict
