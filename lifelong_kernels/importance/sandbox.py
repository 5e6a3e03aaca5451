"""The one way in which this library runs a user's model: `sandboxed`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from ..distributed import sharding
from ..distributed.ranks import Ranks
from .sharded import ShardedWeights
from .state import Attributes, Contents, evaluating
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
