"""What all estimators share: the loop over batches on all ranks, and the checks of the result."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..distributed import sharding
from ..distributed.ranks import OtherRankError, Ranks, share_evenly
from ..execution.randomness import RandomState
from ..execution.readers import Forward, reader_for
from ..execution.sandbox import sandboxed
from .batches import Batch
from .opaque_check import check_opaque_batch
from .passes import Runner
from .paths import Requirement, choose_path
from .single_sample_check import Fingerprint, SingleSampleCheck, tolerance_of
from .timeline import log

# A batch, the outputs that `check_opaque_batch` must reproduce in it, and to what tolerance.
_Started = tuple[Batch, dict[int, Fingerprint], float]


class Estimation:
    """One call of an estimator. `estimating` makes it."""

    def __init__(self, name: str, runner: Runner, ranks: Ranks) -> None:
        self.name, self.ranks, self.weights = name, ranks, runner.sandbox.weights
        self.samples = 0  # that have counted so far, over all ranks
        self._runner, self._check = runner, SingleSampleCheck(runner)
        self._checks_opaque_batches = True
        self._last_batch: list[Any] = []
        self._logged: set[tuple[str, str]] = set()

    @property
    def partly_hidden(self) -> set[Tensor]:
        """The parameters that a custom function, such as a reentrant checkpoint, has also used."""
        return self._runner.partly_hidden

    def log_general_path(self, subject: str, reason: str) -> None:
        """Logs why a batch or some parameters are slow. Each message comes once in a call."""
        if (subject, reason) not in self._logged:
            self._logged.add((subject, reason))
            message = "%s: %s the general path, with a backward pass for each sample: %s"
            log.info(message, self.name, subject, reason)

    def rounds(
        self, batches: Iterable[Any], max_samples: int | None, needs: Requirement = lambda _: ""
    ) -> Iterator[Batch | None]:
        """Reads the data once, and yields each batch after its first forward pass.

        All ranks make the same number of rounds. A rank that has no sample in a round gets None.
        """
        if isinstance(batches, Tensor | Mapping):
            raise TypeError("batches must be an iterable; for a single batch, pass [batch]")
        if max_samples is not None and max_samples < 1:
            raise ValueError(f"max_samples must be at least 1, not {max_samples}")
        limit = sys.maxsize if max_samples is None else max_samples
        quiet = True if self.ranks.rank else None  # None shows progress on a terminal only
        given = tqdm(batches, self.name, leave=False, disable=quiet)
        started = self._started(given, needs)
        while self.samples < limit:
            batch, unchecked, tolerance = next(started, (None, {}, 0.0))
            wanted = self.ranks.gather_numbers(len(batch.samples) if batch else 0)
            if not any(shares := share_evenly(wanted, limit - self.samples)):
                break
            self.samples += sum(shares)
            if not batch or not shares[self.ranks.rank]:
                yield None
                continue
            del batch.samples[shares[self.ranks.rank] :]
            yield batch
            # The size of an opaque batch was unknown before its first forward pass, and no other
            # may come between that pass and its backward pass. So the check comes last.
            self._checks_opaque_batches = self._checks_opaque_batches and all(
                check_opaque_batch(batch, n, output, tolerance) for n, output in unchecked.items()
            )
        if not self.samples:
            raise ValueError("batches has no sample that counts; is it empty, or used up?")

    def _started(self, batches: Iterable[Any], needs: Requirement) -> Iterator[_Started]:
        """This rank's batches that have a sample that counts."""
        for given in batches:
            for data in self._runner.reader.unpack(given):
                if (started := self._start(data, needs))[0].samples:
                    self._last_batch = [data]
                    yield started
                self._runner.close()  # before the loader runs, as it may reuse a batch's memory

    def _start(self, data: Any, needs: Requirement) -> _Started:
        """Makes a batch's first forward pass, and chooses its path."""
        runner, check = self._runner, self._check
        random_state = RandomState(runner.sandbox.devices)
        claimed = runner.reader.sample_count(data)  # the output may prove this size wrong
        picked = check.pick(claimed or 0, runner.reader.most_padded(data))
        alone = {n: check.run_alone(data, n) for n in picked}
        random_state.restore()
        run = runner.run(data)
        size, counted = len(run.prediction.output), run.prediction.counted
        splits = claimed == size and check.compare(alone, run)
        path = choose_path(run, splits, check.interaction, needs)
        if not path.fast and size > 1:
            self.log_general_path(f"a batch of {size} takes", path.reason)

        positions = [1] * size
        if counted is not None and size:
            positions = counted.reshape(size, -1).sum(1).tolist()
        samples = [n for n in range(size) if positions[n]]
        batch = Batch(data, path, runner, random_state, run, counted, positions, samples)
        if splits:
            return batch, {}, 0.0
        picked = picked if claimed == size else check.pick(size)
        return batch, {n: Fingerprint.of(run.prediction, n) for n in picked}, tolerance_of(run)

    def by_name(self, importances: Mapping[Tensor, Tensor]) -> dict[str, Tensor]:
        """An estimator's result, from this rank's shard of each parameter's importance."""
        self.check_unused_params()
        result = {}
        for param, name in self.weights.names.items():
            if param not in importances:
                continue
            if importances[param].numel() and not importances[param].max().isfinite():
                raise ValueError(
                    f"the importance of {name!r} is not finite: a gradient was NaN or inf; check "
                    "the batches, or use a wider dtype"
                )
            # A DTensor is made on its mesh's device, and FSDP2 may offload the weights.
            result[name] = sharding.sharded_like(importances[param], param).to(param.device)
        return result

    def check_unused_params(self) -> None:
        """Raises if a parameter has zero importance only because the model was in evaluation mode.

        Zero is right for a parameter that no mode uses, such as another task's head.
        """
        if not (unused := self._unused_params()):
            return
        try:
            for data in self._last_batch:
                self._run_in_training_mode(data)
        except OtherRankError:
            raise
        except Exception as error:
            raise ValueError(
                f"the output does not depend on {unused[0]!r}, and the model failed in training "
                "mode, where it might; freeze the weights that have no part in this task"
            ) from error
        if hidden := sorted(set(unused).difference(self._unused_params())):
            raise ValueError(
                f"{hidden[0]!r} affects the output in training mode only (weights that do: "
                f"{len(hidden)}), so its importance cannot be measured; if an adapter has merged "
                "itself, call model.train() first, and else freeze such weights for this call"
            )
        if len(unused) == len(self.weights.params):
            raise ValueError("the output does not depend on any trainable parameter; check forward")

    def _unused_params(self) -> list[str]:
        """The parameters that no output has depended on, on any rank."""
        flags = [param in self._runner.used_params for param in self.weights.params]
        used = torch.tensor(flags, dtype=torch.int32, device="cpu")
        self.ranks.reduce(used, how="MAX")
        return list(compress(self.weights.names.values(), (used == 0).tolist()))

    def _run_in_training_mode(self, data: Any) -> None:
        sandbox = self._runner.sandbox

        @contextmanager
        def training_mode() -> Iterator[None]:
            sandbox.model.train()
            for module in sandbox.model.modules():
                # Noise could route rows to an idle expert, and BatchNorm refuses a batch of one.
                if isinstance(module, nn.Dropout) or hasattr(module, "running_mean"):
                    module.training = False
            yield

        sandbox.tensors.watched = True  # an adapter may unmerge itself in train()
        with RandomState(sandbox.devices).replayed():
            run = self._runner.run(data, training_mode)
            if run.graph.root and run.graph.unsafe:  # only a backward pass shows what is used
                run.set_grad_output(iter([run.scratch.zero_()]))
                run.backward_to_params(self.weights.params, lambda *_: None)


@contextmanager
def estimating(
    name: str, model: nn.Module, forward: Forward | None, split: bool, group: Any
) -> Iterator[Estimation]:
    """An `Estimation`, with the model in a sandbox. `name` is for the log and the progress bar."""
    if not any(param.requires_grad for param in model.parameters()):
        raise ValueError("the model has no trainable parameter; unfreeze those to be protected")
    ranks = Ranks(model, group)
    with sandboxed(model, ranks) as sandbox:
        runner = Runner(sandbox, reader_for(sandbox.model, forward, split))
        with closing(runner):
            yield Estimation(name, runner, ranks)
