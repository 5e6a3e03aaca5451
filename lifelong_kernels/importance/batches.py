"""A batch with its path, and the forward and backward passes that the path calls for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..execution.predictions import masked
from ..execution.randomness import RandomState
from .passes import ForwardPass, Objective, Runner
from .paths import Path


@dataclass
class Batch:
    data: Any  # as `Reader.unpack` gave it
    path: Path
    runner: Runner
    random_state: RandomState  # from before the first pass, so that all passes draw alike
    first_pass: ForwardPass  # emptied by the runner's next pass
    counted: Tensor | None  # of the first pass's prediction
    positions: list[int]  # how many count, in each sample
    samples: list[int]  # those that count
    node_hooks: Callable[[ForwardPass], Any] = lambda _: ()  # gives `ForwardPass.node_hooks`

    def backward_passes(self, objective: Objective, *, whole: bool) -> Iterator[ForwardPass]:
        """For each backward pass that the caller must make, a forward pass that is ready for it.

        The objective is applied once to the `whole` batch, or else to each sample in turn.
        """
        for samples in [self.samples] if whole else ([n] for n in self.samples):
            alone = self.path.splits and not whole
            run, retained = self._forward(samples, alone), True
            grad_outputs = objective(run)
            for index in range(grad_outputs.passes):
                run = run if retained else self._forward(samples, alone)
                if not run.graph.root:
                    break
                retained = index + 1 < grad_outputs.passes and run.graph.reusable
                run.index, run.scale = index, grad_outputs.scale
                run.node_hooks = self.node_hooks(run)
                run.set_grad_output(grad_outputs.tensors, retained)
                yield run

    def _forward(self, samples: list[int], alone: bool) -> ForwardPass:
        run, size = self.first_pass, len(self.positions)
        if alone or not run.is_unused():
            self.runner.close()
            data = self.runner.reader.take_sample(self.data, *samples) if alone else self.data
            with self.random_state.replayed():
                run = self.runner.run(data)
        mask = run.prediction.counted if alone else self.counted
        if not alone and len(samples) < size:
            chosen = torch.zeros(size, dtype=torch.bool, device=run.prediction.output.device)
            chosen[samples] = True
            mask = chosen if mask is None else masked(mask.clone(), chosen)
        run.samples, run.mask = samples, mask if alone or mask is None or not mask.all() else None
        return run
