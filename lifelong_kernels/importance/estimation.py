"""What every estimator does around its own work: the model's state, the batches and the ranks."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..distributed import sharding
from ..distributed.ranks import OtherRankError, Ranks, deal
from ..execution import readers
from ..execution.randomness import RandomState
from ..execution.sandbox import sandboxed
from .batches import Batch, History
from .passes import Runner


class Measurement:
    """A model that is ready to be measured."""

    def __init__(self, runner: Runner, ranks: Ranks) -> None:
        self.weights, self.ranks = runner.weights, ranks
        self.samples = 0  # that have counted, over all ranks
        self._runner = runner
        self._devices = readers.model_devices(runner.reader.model)
        self._last_part: list[Any] = []

    def rounds(
        self, batches: Iterable[Any], max_samples: int | None, label: str
    ) -> Iterator[Batch | None]:
        """One pass over the data. All ranks make the same number of rounds: a rank with no sample
        in one gets None."""
        if isinstance(batches, Tensor | Mapping):
            raise TypeError("batches must be an iterable; for a single batch, pass [batch]")
        if max_samples is not None and max_samples < 1:
            raise ValueError(f"max_samples must be at least 1, not {max_samples}")
        limit = sys.maxsize if max_samples is None else max_samples
        quiet = True if self.ranks.rank else None  # None: unless there is a terminal
        own = self._own(tqdm(batches, label, leave=False, disable=quiet))
        while self.samples < limit:
            batch = next(own, None)
            shares = deal(self.ranks.each(len(batch.members) if batch else 0), limit - self.samples)
            if not any(shares):
                break
            self.samples += sum(shares)
            if batch:
                del batch.members[shares[self.ranks.rank] :]
            yield batch if batch and batch.members else None
            if batch:
                batch.close()
        if not self.samples:
            raise ValueError("batches has no sample that counts; is it empty, or used up?")

    def _own(self, batches: Iterable[Any]) -> Iterator[Batch]:
        history = History(self._runner.reader.model)
        for data in batches:
            for part in self._runner.reader.parts(data):
                batch = Batch(self._runner, part, history, self._devices)
                if batch.members:
                    self._last_part = [part]
                    yield batch
                else:
                    batch.close()

    def named(self, parts: Mapping[Tensor, Tensor]) -> dict[str, Tensor]:
        """The result, from this rank's part of each importance."""
        self.check_the_absent()
        for name, param in self.weights.named.items():
            if parts[param].numel() and not parts[param].max().isfinite():
                raise ValueError(
                    f"the importance of {name!r} is not finite: a gradient was NaN or inf"
                )
        # A DTensor is made on its mesh's device, and FSDP2 may keep the weights elsewhere.
        named = self.weights.named.items()
        return {name: sharding.sharded_like(parts[p], p).to(p.device) for name, p in named}

    def _absent(self) -> list[str]:
        """The parameters that no output has depended on, on any rank."""
        reached = torch.tensor([p in self._runner.reached for p in self.weights.params]).int()
        self.ranks.reduce(reached, how="MAX")
        return list(compress(self.weights.named, (reached == 0).tolist()))

    def check_the_absent(self) -> None:
        """Zero is right for a weight that these outputs never depend on, such as another task's
        head, and wrong for one that only training mode brings in."""
        if not (absent := self._absent()):
            return
        try:
            for part in self._last_part:
                self._run_as_in_training(part)
        except OtherRankError:
            raise
        except Exception as error:
            raise ValueError(
                f"the output does not depend on {absent[0]!r}, and the model failed in training "
                "mode, where it might; freeze the weights that have no part in this task"
            ) from error
        if hidden := sorted(set(absent).difference(self._absent())):
            raise ValueError(
                f"{hidden[0]!r} affects the output in training mode only (weights that do: "
                f"{len(hidden)}), so its importance cannot be measured; if an adapter has merged "
                "itself, call model.train() first, and else freeze such weights for this call"
            )
        if len(absent) == len(self.weights.params):
            raise ValueError("the output does not depend on any trainable parameter")

    def _run_as_in_training(self, part: Any) -> None:
        self._runner.contents.watched = True
        with RandomState(self._devices).replayed():
            run = self._runner.run(part, prepare=_train)
            if run.graph and not run.graph.known:
                run.aim(iter([run.scratch.zero_()]), keep=False)
                run.gradients(self.weights.params, lambda *_: None)


def _train(model: nn.Module) -> None:
    model.train()
    for module in model.modules():
        # Noise could route rows to an idle expert, and BatchNorm refuses a batch of one.
        if isinstance(module, nn.Dropout) or hasattr(module, "running_mean"):
            module.training = False


@contextmanager
def measuring(
    model: nn.Module, forward: readers.Forward | None, split: bool, group: Any
) -> Iterator[Measurement]:
    sharding.reshard(model)
    if not any(param.requires_grad for param in model.parameters()):
        raise ValueError("the model has no trainable parameter")
    ranks = Ranks(model, group)
    with sandboxed(model, ranks) as sandbox, ExitStack() as undo:
        reader = readers.reader_for(sharding.unwrap(model), forward, split)
        runner = Runner(reader, sandbox)
        undo.callback(runner.put_back_batch)
        yield Measurement(runner, ranks)
