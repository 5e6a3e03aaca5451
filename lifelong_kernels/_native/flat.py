"""`flatten`: moves a model's parameters into one buffer, for use with `lk.ops`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..distributed import sharding
from . import buffers


class FlatParameters:
    """Parameters that are views of one 1-D tensor, and gradients that are views of another.

    Create one with `lk.flatten`, which checks the parameters. Each parameter starts at a multiple
    of 64 bytes, and the padding between parameters is zero.

    Attributes:
        params: The parameters, in the order in which they lie in the buffer.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> flat = lk.flatten(model.parameters())
        >>> _ = flat.data.zero_()
        >>> model.bias.tolist()
        [0.0, 0.0]
    """

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        first = params[0]
        *starts, end = buffers.aligned_offsets([p.numel() * p.itemsize for p in params])
        self._starts = [start // first.itemsize for start in starts]
        self._data = buffers.allocate_bytes(end, first.device).zero_().view(first.dtype)
        self._grad = buffers.allocate_bytes(end, first.device).zero_().view(first.dtype)
        self._data_views, self._grad_views = self.views(self._data), self.views(self._grad)
        for param, view in zip(params, self._data_views, strict=True):
            param.data = view.copy_(param.detach())
        self._copy_grads_in()

    @property
    def data(self) -> Tensor:
        """All weights as one 1-D tensor, which shares memory with the parameters.

        Raises:
            RuntimeError: A parameter has left the buffer, as after `model.to(dtype)`.

        Example:
            >>> lk.flatten(torch.nn.Linear(8, 16).parameters()).data.shape
            torch.Size([144])
        """
        for index, (param, view) in enumerate(zip(self.params, self._data_views, strict=True)):
            if param.data_ptr() != view.data_ptr():
                raise RuntimeError(f"parameter {index} left the buffer; call flatten again")
        return self._data

    @property
    def grad(self) -> Tensor:
        """All gradients as one 1-D tensor, laid out like `data`.

        Read this property after each backward pass. It copies back into the buffer any `.grad` that
        was replaced, as happens after `zero_grad()`. A missing gradient becomes zero.

        Example:
            >>> model = torch.nn.Linear(4, 2)
            >>> flat = lk.flatten(model.parameters())
            >>> model(torch.ones(4)).sum().backward()
            >>> flat.grad.sum().item()
            10.0
        """
        self._copy_grads_in()
        return self._grad

    def views(self, flat: Tensor) -> list[Tensor]:
        """Splits a tensor that is laid out like `data`, such as a flat momentum buffer.

        Args:
            flat: A contiguous 1-D tensor of the same length as `data`.

        Returns:
            A view of `flat` for each parameter, in that parameter's shape.

        Raises:
            ValueError: `flat` has another shape, or is not contiguous.

        Example:
            >>> flat = lk.flatten(torch.nn.Linear(4, 2).parameters())
            >>> [view.shape for view in flat.views(torch.zeros_like(flat.data))]
            [torch.Size([2, 4]), torch.Size([2])]
        """
        if flat.shape != self._data.shape or not flat.is_contiguous():
            raise ValueError(f"flat must be contiguous and of shape {tuple(self._data.shape)}")
        return [
            flat.as_strided(p.shape, buffers.dense_strides(p), flat.storage_offset() + start)
            for p, start in zip(self.params, self._starts, strict=True)
        ]

    @torch.no_grad()
    def _copy_grads_in(self) -> None:
        for param, view in zip(self.params, self._grad_views, strict=True):
            if param.grad is None:
                param.grad = view.zero_()
            elif param.grad is not view:
                param.grad = view.copy_(param.grad.to_dense())


def flatten(parameters: Iterable[Tensor]) -> FlatParameters:
    """Moves the trainable parameters into one buffer, and their gradients into another.

    A function of `lk.ops` can then update the whole model as one tensor. The optimizers do not need
    this. FSDP2, cuDNN's recurrent layers and safetensors do not work with flattened parameters.

    Args:
        parameters: Usually `model.parameters()`. Frozen and repeated ones are skipped.

    Returns:
        A `FlatParameters`, whose `data` and `grad` are the two buffers.

    Raises:
        ValueError: No parameter is trainable, one is sharded, or their dtypes or devices differ.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> flat = lk.flatten(model.parameters())
        >>> accum = torch.zeros_like(flat.data)
        >>> model(torch.ones(4)).sum().backward()
        >>> lk.ops.apply_momentum_(flat.data, flat.grad, accum, lr=0.1, momentum=0.9)
    """
    params = [p for p in dict.fromkeys(parameters) if p.requires_grad]
    if not params:
        raise ValueError("parameters has no trainable tensor")
    for index, param in enumerate(params):
        if sharding.is_sharded(param):
            raise ValueError(f"parameter {index} is sharded, so it cannot be flattened")
        if (param.dtype, param.device) != (params[0].dtype, params[0].device):
            raise ValueError(
                f"parameter {index} is {param.dtype} on {param.device} but parameter 0 is "
                f"{params[0].dtype} on {params[0].device}; flatten each dtype and device separately"
            )
    return FlatParameters(params)
