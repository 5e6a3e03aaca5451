"""One forward pass of the model, and the backward passes over it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from .._compat import autograd
from .._compat.autograd import Node
from ..execution.predictions import Prediction
from ..execution.readers import Reader
from ..execution.sandbox import Sandbox
from ..execution.snapshots import Data
from ..execution.weights import Finish, set_aside
from .per_sample.graph import Graph, Trace


class Runner:
    """Starts every forward pass from the same model and batch, whatever earlier passes wrote."""

    def __init__(self, reader: Reader, sandbox: Sandbox) -> None:
        self.reader, self.weights, self.contents = reader, sandbox.weights, sandbox.contents
        self.reached: set[Tensor] = set()  # the parameters that any output has depended on
        self._sandbox = sandbox
        self._data: Data | None = None  # of the latest pass
        self._writes_to_batches = False

    def put_back_batch(self) -> None:
        """Once the latest pass's graph is no longer needed."""
        data, self._data = self._data, None
        if data:
            data.restore()
            self._writes_to_batches |= data.written

    def predict(self, part: Any, prepare: Callable[[nn.Module], Any] | None = None) -> Prediction:
        self.put_back_batch()
        self._data = Data(part, copied=self.contents.watched or self._writes_to_batches)
        torch.clear_autocast_cache()  # a weight that was cast under no_grad would have no graph
        with self._sandbox.forward_pass():
            if prepare:
                prepare(self.reader.model)
            return self.reader.predict(part)

    def run(self, part: Any, prepare: Callable[[nn.Module], Any] | None = None) -> "Run":
        first_hook = autograd.hooks_so_far()
        prediction = self.predict(part, prepare)
        hooks = set(range(first_hook, autograd.hooks_so_far()))
        for module in self.reader.model.modules() if hooks else ():
            hooks -= {*module._forward_pre_hooks, *module._forward_hooks}
        return Run(self, prediction, hooked=bool(hooks))


class _Seed(torch.autograd.Function):
    """Hands the cotangent over to the backward pass, which can then free it. An argument of
    `backward` would last to the end, and it is as large as the logits."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, cotangents: list[Tensor]) -> Tensor:
        ctx.cotangents = cotangents
        return output.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, None]:
        return ctx.cotangents.pop(), None


class Run:
    """It has no graph if the output depends on nothing that takes a gradient."""

    def __init__(self, runner: Runner, prediction: Prediction, hooked: bool) -> None:
        self._runner, output = runner, prediction.output
        self.graph = Graph(output, hooked) if output.requires_grad else None
        self.prediction = prediction._replace(output=output.detach())
        self.members: Sequence[int] = ()  # the samples of the batch that it stands for
        self.taken: Tensor | None = None  # False for the positions that do not count; None if none
        self._trace: Trace | None = None
        self._cotangents: list[Tensor] = []
        self._seed, self._keep = _Seed.apply(output, self._cotangents), False
        for leaf in self.graph.leaves.keys() & runner.weights.behind.keys() if self.graph else ():
            runner.reached.add(runner.weights.behind[leaf])

    @property
    def trace(self) -> Trace:
        assert self.graph is not None
        self._trace = self._trace or Trace(self.graph)
        return self._trace

    @cached_property
    def scratch(self) -> Tensor:
        """The output, contiguous and ours to overwrite. Logits can outweigh all else, so it is no
        copy if nothing else refers to them."""
        output = self.prediction.output
        if output.is_contiguous() and autograd.owns_its_memory(output):
            return output
        return output.clone(memory_format=torch.contiguous_format)

    def aim(self, cotangents: Iterator[Tensor], keep: bool) -> None:
        """Frees the output, and takes the next cotangent for the next backward pass."""
        for name in ("prediction", "scratch"):
            vars(self).pop(name, None)
        self._cotangents.append(next(cotangents))
        self._keep = keep

    def close(self) -> None:
        """Frees the graph and the output."""
        vars(self).clear()

    def listen(self, listeners: dict[Node, Callable[[Any], None]], finish: Finish) -> None:
        """Shows each node's gradient to its listener, and computes none for the weights."""
        with self._going_back(finish) as hooks:
            for node, listener in listeners.items():
                hooks.enter_context(node.register_prehook(listener))
            self._backward([GradientEdge(node, 0) for node in listeners])

    def gradients(
        self,
        params: Iterable[Tensor],
        consume: Callable[[Tensor, Tensor], None],
        linear: bool = False,
    ) -> None:
        """Gives `consume` each parameter with its gradient, or if `linear` with each term of it."""
        assert self.graph is not None
        graph, weights, wanted = self.graph, self._runner.weights, set(params)

        @torch.no_grad()
        def finish(complete: Iterable[Tensor]) -> None:
            for param in complete:
                if (grad := weights.take_gradient(param)) is not None and param in wanted:
                    self._runner.reached.add(param)
                    consume(param, grad)

        leaves = [leaf for param in wanted for leaf in weights.leaves[param]]
        with self._going_back(finish) as undo:
            for param in wanted if linear else ():
                hook = weights.leaves[param][0].register_post_accumulate_grad_hook
                undo.enter_context(hook(lambda _, param=param: finish([param])))
            if not graph.known:
                # Reentrant checkpointing allows no partial pass, so strangers get gradients too.
                for stranger in graph.leaves.keys() - weights.behind.keys():
                    set_aside(stranger, undo)
            _guard_batch_norms(graph, undo)
            self._backward(leaves if graph.known else None)

    @contextmanager
    def _going_back(self, finish: Finish) -> Iterator[ExitStack]:
        """Hooks run in this order: weights are gathered, owners traced, and the caller's last."""
        assert self.graph is not None
        with self._runner.weights.backward(self.graph.sources, finish), ExitStack() as undo:
            if self._trace:
                undo.enter_context(self._trace.finishing())
            yield undo

    def _backward(self, inputs: Sequence[Any] | None) -> None:
        with (
            torch.autocast(self._seed.device.type, enabled=False),
            self._runner.contents.watching(),
        ):
            torch.autograd.backward(
                self._seed, torch.ones_like(self._seed), self._keep, inputs=inputs
            )
        self._runner.contents.stop_watching_if_unwritten()


def _guard_batch_norms(graph: Graph, undo: ExitStack) -> None:
    """In InstanceNorm on one sample, torch's CPU kernel misreads a channels_last gradient."""

    def contiguous(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        grad, *others = grads
        return (
            grad.flatten().view(grad.shape) if grad is not None and grad.is_cpu else grad,
            *others,
        )

    for node in graph.sources:
        if type(node).__name__ == "NativeBatchNormBackward0":
            undo.enter_context(node.register_prehook(contiguous))
