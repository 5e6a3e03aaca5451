"""From a batch to the model's output and targets."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

Forward = Callable[[nn.Module, Any], Any]
IGNORED = -100
_TARGET_KEYS = ("labels", "label")


class Result(NamedTuple):
    output: Tensor  # samples along dimension 0
    targets: Tensor | None

    @property
    def counted(self) -> Tensor | None:
        """Which positions count, if the targets are classes, one for each row of the output."""
        targets = self.targets
        if targets is None or targets.is_floating_point() or self.output.dim() < 2:
            return None
        return targets != IGNORED if targets.shape == self.output.shape[:-1] else None


def run(forward: Forward, model: nn.Module, batch: Any) -> Result:
    torch.clear_autocast_cache()  # a weight that was cast under no_grad would have no graph
    returned = forward(model, batch)
    paired = isinstance(returned, tuple | list) and len(returned) == 2
    output, targets = returned if paired else (returned, None)
    output = _logits(output)
    if not (isinstance(output, Tensor) and output.is_floating_point() and output.dim()):
        kind = (
            f"{output.dtype} {tuple(output.shape)}" if isinstance(output, Tensor) else type(output)
        )
        raise ValueError(
            f"the output must be a floating tensor with samples along dimension 0, not {kind};"
            " pass forward=, which returns output or (output, targets)"
        )
    if targets is not None:
        targets = torch.as_tensor(targets, device=output.device)
        if not targets.is_floating_point():
            targets = targets.long()
        if targets.shape == (*output.shape[:-1], 1) and output.shape[-1] > 1:
            targets = targets.squeeze(-1)
    return Result(output, targets)


def _logits(output: Any) -> Any:
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    return getattr(output, "logits", output)


def _to_model(model: nn.Module, inputs: Any) -> Any:
    """Moves tensors to the model's device, and floating ones to its dtype if it has just one."""
    params = list(model.parameters())
    dtypes = {param.dtype for param in params}
    dtype = params[0].dtype if len(dtypes) == 1 and params[0].is_floating_point() else None

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(params[0].device, dtype if tensor.is_floating_point() else None)

    return tree_map_only(Tensor, move, dict(inputs) if isinstance(inputs, Mapping) else inputs)


def default(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    """Takes `(x, y, ...)`, a bare `x`, or a mapping of keyword arguments and labels."""
    inputs, targets = batch, None
    if isinstance(batch, tuple | list):
        inputs, targets = batch[0], batch[1] if len(batch) > 1 else None
    inputs = _to_model(model, inputs)
    if not isinstance(inputs, dict):
        output, first = _logits(model(inputs)), inputs
    else:
        labels = [inputs.pop(key) for key in _TARGET_KEYS if key in inputs]
        targets = labels[0] if labels else targets
        output, first = _logits(model(**inputs)), inputs.get("input_ids")
    from_tokens = isinstance(first, Tensor) and not first.is_floating_point()
    if from_tokens and isinstance(output, Tensor) and output.dim() > 2:
        raise ValueError(
            "the model gives an output for each token, and it is unclear which tokens count and "
            "whether labels are shifted; pass forward=lk.causal_lm, or a forward of your own"
        )
    return output, targets


def causal_lm(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """A `forward` for next-token prediction, with padding on either side.

    `batch` is a tensor of token ids, or a mapping with `input_ids` and optionally `attention_mask`
    and `labels` (unshifted, as Hugging Face has them).
    """
    if isinstance(batch, tuple | list) and len(batch) == 1:
        (batch,) = batch
    if not isinstance(batch, Tensor | Mapping):
        raise TypeError("lk.causal_lm takes a tensor of token ids, or a mapping with input_ids")
    inputs = _to_model(model, {"input_ids": batch} if isinstance(batch, Tensor) else batch)
    ids = inputs.pop("input_ids").long()
    labels, mask = inputs.pop("labels", ids).long(), inputs.get("attention_mask")
    accepted = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
    open_ended = any(argument.kind is argument.VAR_KEYWORD for argument in accepted.values())
    if open_ended or "use_cache" in accepted:
        inputs.setdefault("use_cache", False)

    targets = torch.full_like(labels, IGNORED)
    targets[:, :-1] = labels[:, 1:]
    if mask is not None:
        real = mask.bool()
        targets[:, :-1].masked_fill_(~(real[:, :-1] & real[:, 1:]), IGNORED)
        if open_ended or "position_ids" in accepted:
            inputs.setdefault("position_ids", (real.cumsum(1) - 1).clamp_(min=0))
    return _logits(model(ids, **inputs)), targets
