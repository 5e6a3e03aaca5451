"""One forward pass of the model, and the backward passes over its graph.

An estimator is defined by its *objective*: a function that takes a forward pass, and gives the
gradients to send back from the output. torch calls those `grad_outputs`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._compat.autograd import Node, owns_its_memory
from .._compat.hooks import forward_hooks, next_hook_id
from ..execution.predictions import Prediction
from ..execution.readers import Reader
from ..execution.sandbox import Sandbox
from ..execution.weights import OnComplete, suspend_gradient
from .per_sample.graph import Graph, Trace
from .timeline import Timeline


class GradOutputs(NamedTuple):
    passes: int
    tensors: Iterator[Tensor]  # one for each backward pass
    scale: float = 1.0  # the factor on each pass's result in the sum

    @classmethod
    def single(cls, tensor: Tensor, scale: float = 1.0) -> "GradOutputs":
        return cls(1, map(list.pop, [[tensor]]), scale)  # keeps no reference once it is used


Around = Callable[[], AbstractContextManager[Any]]


class Runner:
    """Makes forward passes in a sandbox. Only one pass's graph is alive at a time."""

    def __init__(self, sandbox: Sandbox, reader: Reader) -> None:
        self.sandbox, self.reader = sandbox, reader
        self.used_params: set[Tensor] = set()  # those that any output has depended on
        self.partly_hidden: set[Tensor] = set()  # those with a use that a graph did not show
        self._latest: ForwardPass | None = None

    def close(self) -> None:
        """Frees the latest pass's graph and output, and undoes what it wrote to its batch."""
        if self._latest:
            vars(self._latest).clear()
        self._latest = None
        self.sandbox.restore_batch()

    def predict(self, batch: Any, around: Around = nullcontext) -> Prediction:
        """`around()` is a context for the call of the model. Its changes last for one pass."""
        self.close()
        torch.clear_autocast_cache()  # a weight that was cast under no_grad would have no graph
        with self.sandbox.forward_pass(batch), around():
            return self.reader.predict(batch)

    def run(self, batch: Any, around: Around = nullcontext) -> "ForwardPass":
        with ExitStack() as undo:
            timeline, first_hook = Timeline(self.sandbox.model, undo), next_hook_id()
            prediction = self.predict(batch, around)
        new_hooks = set(range(first_hook, next_hook_id()))
        # Without the modules' forward hooks, the remaining ids are gradient hooks on tensors.
        for module in self.sandbox.model.modules() if new_hooks else ():
            new_hooks.difference_update(*forward_hooks(module))
        graph = Graph(prediction.output, new_hooks, timeline)
        param_of = self.sandbox.weights.param_of_leaf
        self.used_params.update(param_of[leaf] for leaf in graph.leaves if leaf in param_of)
        self._latest = ForwardPass(self, prediction, graph)
        return self._latest


class _HandOver(torch.autograd.Function):
    """Gives the output's gradient to the backward pass, which can then free it early.

    An argument of `backward` would live until that call ends, and it is as large as the logits.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, grad_outputs: list[Tensor]) -> Tensor:
        ctx.grad_outputs = grad_outputs
        return output.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, None]:
        return ctx.grad_outputs.pop(), None


class ForwardPass:
    """A prediction with its graph. `Batch.backward_passes` fills in the attributes below."""

    samples: Sequence[int] = ()  # the samples of the batch that this pass stands for
    mask: Tensor | None = None  # False at the positions that do not count; None if all count
    index = 0  # of the next backward pass, among those that the objective asked for
    scale = 1.0  # of that backward pass, from `GradOutputs`
    node_hooks: Sequence[tuple[Node, Any]] = ()  # join any backward pass; see `backward_to_nodes`

    def __init__(self, runner: Runner, prediction: Prediction, graph: Graph) -> None:
        self.graph, self._runner, self._weights = graph, runner, runner.sandbox.weights
        self.prediction = prediction._replace(output=prediction.output.detach())
        self._grad_outputs: list[Tensor] = []
        self._root = _HandOver.apply(prediction.output, self._grad_outputs)

    @cached_property
    def trace(self) -> Trace:
        return Trace(self.graph)

    @cached_property
    def scratch(self) -> Tensor:
        """The output, contiguous and free to be overwritten.

        Logits can outweigh all other memory, so they are copied only if something else uses them.
        """
        output = self.prediction.output
        if output.is_contiguous() and owns_its_memory(output):
            return output
        return output.clone(memory_format=torch.contiguous_format)

    def leaf_nodes(self, param: Tensor) -> list[Node]:
        """The nodes through which the parameter enters the graph."""
        leaves = self.graph.leaves
        return [leaves[leaf] for leaf in self._weights.leaves[param] if leaf in leaves]

    def is_unused(self) -> bool:
        """Whether the pass is still open, and no backward pass has been set up on it."""
        return "prediction" in vars(self)

    def set_grad_output(self, tensors: Iterator[Tensor], retain_graph: bool = False) -> None:
        """Frees the output, and takes the next of `tensors` for the next backward pass."""
        for name in ("prediction", "scratch"):
            vars(self).pop(name, None)
        self._grad_outputs.append(next(tensors))
        self._retain_graph = retain_graph

    def backward_to_nodes(self, hooks: Mapping[Node, Any], on_complete: OnComplete) -> None:
        """Calls each node's hook with the gradients of its results. No weight gets a gradient."""
        if not (hooks or self.node_hooks):
            return
        with self._backward([GradientEdge(node, 0) for node in hooks], on_complete) as undo:
            for node, hook in hooks.items():
                undo.enter_context(node.register_prehook(hook))

    def backward_to_params(
        self, params: Iterable[Tensor], consume: Callable[..., None], additive: bool = False
    ) -> None:
        """Calls `consume(param, grad)` for each parameter that gets a gradient.

        If `consume` is `additive`, a gradient may come in several terms, each as soon as it exists.
        """
        graph, weights, wanted = self.graph, self._weights, set(params)

        if not (wanted or graph.unsafe):
            return self.backward_to_nodes({}, lambda _: None)
        arrived: set[Tensor] = set()

        @torch.no_grad()
        def on_complete(complete: Iterable[Tensor]) -> None:
            for param in complete:
                if (grad := weights.pop_gradient(param)) is None:
                    continue
                if param in wanted:
                    self._runner.used_params.add(param)
                    consume(param, grad)
                elif param in arrived:  # from a backward pass inside this one
                    self._runner.partly_hidden.add(param)
                arrived.add(param)

        # Reentrant checkpointing allows no partial backward pass, so then all leaves get gradients.
        leaves = None if graph.unsafe else [leaf for p in wanted for leaf in weights.leaves[p]]
        with self._backward(leaves, on_complete) as undo:
            unwanted = set(weights.params) - wanted if graph.unsafe else set()  # freed at once
            for param in unwanted | (wanted if additive else set()):
                hook = weights.leaves[param][0].register_post_accumulate_grad_hook
                undo.enter_context(hook(lambda _, param=param: on_complete([param])))
            for other in graph.leaves.keys() - weights.param_of_leaf if graph.unsafe else ():
                suspend_gradient(other, undo)
            for node in graph.sources:
                if type(node).__name__ == "NativeBatchNormBackward0":
                    undo.enter_context(node.register_prehook(_make_contiguous))

    @contextmanager
    def _backward(self, inputs: Any, on_complete: OnComplete) -> Iterator[ExitStack]:
        """Lets the block register hooks, and then runs the backward pass.

        A node's hooks run in this order: FSDP2's all-gather, the trace, and then the block's.
        """
        tensors, root = self._runner.sandbox.tensors, self._root
        with self._weights.backward_pass(self.graph.sources, on_complete), ExitStack() as undo:
            if "trace" in vars(self):
                self.trace.finish_in_backward(undo)
            yield undo
            for node, hook in self.node_hooks:
                undo.enter_context(node.register_prehook(hook))
            if inputs is not None:
                inputs = [*inputs, *(GradientEdge(node, 0) for node, _ in self.node_hooks)]
            for kind in {device.type for device in (root.device, *self._runner.sandbox.devices)}:
                undo.enter_context(torch.autocast(kind, enabled=False))
            with tensors.watching():
                root.backward(torch.ones_like(root), self._retain_graph, inputs=inputs)
        tensors.stop_watching_if_unwritten()


Objective = Callable[[ForwardPass], GradOutputs]


def _make_contiguous(grads: Any) -> Any:
    """In InstanceNorm on one sample, torch's CPU kernel misreads a channels_last gradient."""
    grad, *others = grads
    return (grad.flatten().view(grad.shape), *others) if grad is not None and grad.is_cpu else grads
