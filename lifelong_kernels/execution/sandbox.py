"""The one way in which this library runs a user's model: `sandboxed`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..distributed import sharding
from ..distributed.ranks import Ranks
from . import trees
from .fsdp import ShardedWeights
from .predictions import Prediction
from .randomness import RandomState
from .readers import Forward, model_devices, reader_for
from .snapshots import Attributes, Contents, evaluating
from .weights import Weights


class Sandbox:
    """Starts every forward pass from the same model, whatever earlier passes wrote to it."""

    def __init__(self, model: nn.Module, weights: Weights) -> None:
        self.weights, self.contents = weights, Contents(model)
        self._attributes = Attributes(model)
        self._has_run = False

    @contextmanager
    def forward_pass(self, *, keep_state: bool = False) -> Iterator[None]:
        """With `keep_state`, the pass continues from the state that the last one left."""
        if self._has_run and not keep_state:
            self._attributes.restore()
            self.contents.restore()
        self._has_run = True
        with self.contents.watching(), self.weights.forward():
            yield


@contextmanager
def sandboxed(model: nn.Module, ranks: Ranks) -> Iterator[Sandbox]:
    """The model may be run in here, any number of times on each rank, and is then as it was."""
    with ranks.together(), evaluating(model), ExitStack() as undo:
        kind = ShardedWeights if sharding.fsdp_modules(model) else Weights
        sandbox = Sandbox(sharding.unwrap(model), kind(model, ranks, undo))
        undo.callback(sandbox.contents.verify)
        undo.callback(sandbox.contents.restore)
        yield sandbox


@contextmanager
def predicting(
    model: nn.Module, forward: Forward | None, ranks: Ranks
) -> Iterator[Callable[[Any], Iterator[tuple[Prediction, int]]]]:
    """Gives `predict(batch)`, which runs the model with no gradient and no side effect.

    A batch of packed texts runs in several parts. `predict` yields each part's prediction, with
    the number of parts. A model that draws random numbers gets the same ones in every pass.
    """
    random_state = RandomState(model_devices(model))
    with sandboxed(model, ranks) as sandbox, torch.no_grad(), random_state.replayed():
        reader = reader_for(sharding.unwrap(model), forward)

        def predict(batch: Any) -> Iterator[tuple[Prediction, int]]:
            parts = reader.parts(trees.mapped(torch.clone, batch))  # the model may write to it
            for part in parts:
                with random_state.replayed(seed=0), sandbox.forward_pass():
                    prediction = reader.predict(part)
                sandbox.contents.stop_watching_if_unwritten()
                yield prediction, len(parts)

        yield predict
