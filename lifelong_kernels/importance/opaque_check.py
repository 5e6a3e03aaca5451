"""Checks that the samples of an opaque batch do not interact, without cutting the batch.

An opaque batch cannot be cut into samples. A wrong cut can leave an index out of range, and on CUDA
that ends the process. So this check keeps every shape and every integer tensor. It overwrites the
other samples' floating-point inputs with one sample's, and that sample's output must not change.

An *input* here is the first floating-point tensor with a row for each sample on any way from the
batch into the model: a tensor of the batch itself, or one such as the embedding of its token ids.
"""

import warnings
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..execution import trees
from .batches import Batch
from .paths import interaction_error
from .single_sample_check import Fingerprint


def check_opaque_batch(batch: Batch, sample: int, expected: Fingerprint, tolerance: float) -> bool:
    """Raises if the sample's output, which was `expected`, depends on the other samples.

    Returns False, with a warning, if the check cannot tell. Later batches need no check then.
    """
    size = len(batch.positions)

    def probe(inputs: Container[int] | None = None, dim: int = 0) -> tuple[bool, bool, int]:
        """Runs the batch with these inputs overwritten, or all.

        Returns whether the sample's output is as expected, whether its neighbour's output is now
        the same, and the number of inputs.
        """
        mode = _CopySample(sample, size, inputs, dim)
        batch.runner.close()
        data = trees.mapped(mode.visit, batch.data, lambda x: isinstance(x, Tensor | np.ndarray))
        with batch.random_state.replayed(), torch.no_grad(), mode:
            prediction = batch.runner.predict(data)
        if len(prediction.output) != size:
            return False, False, mode.found
        row, other = (Fingerprint.of(prediction._replace(counted=None), sample - n) for n in (0, 1))
        same = expected.matches(Fingerprint.of(prediction, sample), tolerance)
        return same, row.matches(other, tolerance), mode.found

    same, uniform, found = probe()
    if not found:
        return _give_up("no tensor with a row for each sample leads from the batch into the model")
    if same or probe(dim=1)[0]:
        return True
    if not probe(())[0]:
        return _give_up("the model's output changes from run to run")
    # An input may be shared by all samples, and as long as the batch by chance. Then overwriting
    # the other inputs leaves the sample's output unchanged, and gives its neighbour the same.
    harmless = [number for number in range(found) if probe([number])[0]]
    if harmless and all(probe(harmless)[:2]):
        return True
    if _may_hold_a_graph(batch.data, size):
        return _give_up("they affect each other, as is expected if the batch describes a graph")
    if not uniform and _may_be_ragged(batch.data, size):
        return _give_up("the tensors that are as long as the batch may each be a single sample")
    raise interaction_error(f"the output of sample {sample} changes with the other samples' inputs")


def _may_hold_a_graph(data: Any, size: int) -> bool:
    """Whether a tensor has the shape of an adjacency matrix, or of a list of edges."""
    tensors = trees.leaves(data)
    indices = [t for t in tensors if t.dtype in (torch.int32, torch.int64) and t.dim()]
    return any(t.shape == (size, size) for t in tensors) or any(len(t) != size for t in indices)


def _may_be_ragged(data: Any, size: int) -> bool:
    """Whether samples may be concatenated in one tensor, or listed as a tensor each."""
    lists = (c for c in trees.containers(data) if isinstance(c, list | tuple) and len(c) == size)
    listed = any(len({getattr(item, "ndim", None) for item in each}) == 1 for each in lists)
    return listed or any(t.dim() and len(t) != size for t in trees.leaves(data))


def _give_up(reason: str) -> bool:
    warnings.warn(
        f"cannot check whether the samples of a batch interact: {reason}. Each sample's gradient "
        "is taken within its batch. If samples can be run alone, pass split=True",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


class _CopySample(TorchFunctionMode):
    """Finds the inputs, numbers them, and overwrites all their rows with one sample's.

    Args:
        inputs: The numbers of the inputs to overwrite, or None for all.
        dim: The samples' dimension, where dimensions 0 and 1 are both as long as the batch.
    """

    def __init__(self, sample: int, size: int, inputs: Container[int] | None, dim: int) -> None:
        super().__init__()
        self._sample, self._size, self._inputs, self._dim = sample, size, inputs, dim
        self.found = 0
        # The tensors that come from the batch, and for each whether an input lies on the way.
        self._past_an_input = WeakIdKeyDictionary()

    def visit(self, item: Any, is_embedding: bool = False) -> Any:
        """Takes a tensor or array that comes from the batch through no input. It may be one."""
        dims = [dim for dim, length in enumerate(item.shape[:2]) if length == self._size]
        is_input = (0 in dims or (is_embedding and 1 in dims)) and _holds_values(item)
        if is_input and (self._inputs is None or self.found in self._inputs):
            dim = self._dim if len(dims) == 2 else dims[0]
            item = item[(*[slice(None)] * dim, [self._sample] * self._size)]
        self.found += is_input
        self._past_an_input[item] = is_input
        return item

    def __torch_function__(
        self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        states = [self._past_an_input.get(tensor) for tensor in trees.leaves((args, kwargs))]
        if True in states:
            for tensor in trees.leaves(args[0] if func is Tensor.__setitem__ else result):
                self._past_an_input[tensor] = True
        # A tokenizer inside the forward makes the batch's first tensors out of lists.
        elif False in states or (func in (torch.tensor, torch.as_tensor) and result.dim() > 1):
            is_embedding = func is torch.nn.functional.embedding
            return trees.mapped(lambda tensor: self.visit(tensor, is_embedding), result)
        return result


def _holds_values(item: Any) -> bool:
    """Whether it is floating-point, and no vector of whole numbers, which may become indices."""
    if isinstance(item, np.ndarray):
        floating = item.dtype.kind == "f"
    else:
        floating = item.is_floating_point() and item.layout == torch.strided
    return floating and (item.ndim > 1 or bool((item % 1 != 0).any()))
