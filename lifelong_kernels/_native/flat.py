"""`flatten`: a model's own parameters in one buffer, for use with the ops."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..distributed import sharding
from . import buffers


class FlatParameters:
    """Parameters that are views of one 1-D tensor. The padding between them is zero."""

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        first = params[0]
        *starts, end = buffers.aligned_offsets([p.numel() * p.itemsize for p in params])
        self._starts = [start // first.itemsize for start in starts]
        self._data = buffers.allocate_bytes(end, first.device).zero_().view(first.dtype)
        self._grad = buffers.allocate_bytes(end, first.device).zero_().view(first.dtype)
        self._data_views, self._grad_views = self.views(self._data), self.views(self._grad)
        with torch.no_grad():
            for param, view in zip(params, self._data_views, strict=True):
                param.data = view.copy_(param)
        self._gather_grads()

    @property
    def data(self) -> Tensor:
        """The weights."""
        for index, (param, view) in enumerate(zip(self.params, self._data_views, strict=True)):
            if param.data_ptr() != view.data_ptr():
                raise RuntimeError(f"parameter {index} has moved since; call flatten again")
        return self._data

    @property
    def grad(self) -> Tensor:
        """The gradients. Any that were replaced, as after `zero_grad()`, are gathered back in."""
        self._gather_grads()
        return self._grad

    def views(self, flat: Tensor) -> list[Tensor]:
        """The part of a 1-D tensor of `data`'s length that belongs to each parameter."""
        if flat.shape != self._data.shape or not flat.is_contiguous():
            raise ValueError(f"flat must be contiguous and of shape {tuple(self._data.shape)}")
        return [
            flat.as_strided(p.shape, buffers.dense_strides(p), flat.storage_offset() + start)
            for p, start in zip(self.params, self._starts, strict=True)
        ]

    @torch.no_grad()
    def _gather_grads(self) -> None:
        for param, view in zip(self.params, self._grad_views, strict=True):
            if param.grad is None:
                param.grad = view.zero_()
            elif param.grad is not view:
                param.grad = view.copy_(param.grad.to_dense())


def flatten(parameters: Iterable[Tensor]) -> FlatParameters:
    """Moves the trainable parameters, and their gradients, into one buffer each.

    The optimizers do not need this. FSDP2, cuDNN's recurrent layers and safetensors object to it.
    """
    params = [p for p in dict.fromkeys(parameters) if p.requires_grad]
    if not params:
        raise ValueError("parameters has no trainable tensor")
    for index, param in enumerate(params):
        if sharding.is_sharded(param):
            raise ValueError(f"parameter {index} is sharded and must stay where it is")
        if (param.dtype, param.device) != (params[0].dtype, params[0].device):
            raise ValueError(
                f"parameter {index} is {param.dtype} on {param.device} but parameter 0 is "
                f"{params[0].dtype} on {params[0].device}; flatten each kind separately"
            )
    return FlatParameters(params)
