"""From a batch to the model's output and targets."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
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
    return Result(output, _as_targets(targets, output))


def _as_targets(given: Any, output: Tensor) -> Tensor | None:
    try:
        targets = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        return None  # none, or names or the like, which only labels="true" would miss
    targets = targets.to(output.device, None if targets.is_floating_point() else torch.int64)
    column = targets.shape == (*output.shape[:-1], 1) and output.shape[-1] > 1
    return targets.squeeze(-1) if column else targets


def _logits(output: Any) -> Any:
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    return getattr(output, "logits", output)


def _to_model(model: nn.Module, inputs: Any) -> Any:
    """Moves tensors to the model's device, and floating ones to its dtype if it has just one."""
    params = list(model.parameters())
    dtypes = {param.dtype for param in params}
    dtype = params[0].dtype if len(dtypes) == 1 and params[0].is_floating_point() else None

    def move(item: Any) -> Any:
        return item.to(params[0].device, dtype if item.data.is_floating_point() else None)

    return tree_map_only(
        (Tensor, PackedSequence),  # whose own `to` keeps the lengths on the CPU
        move,
        dict(inputs) if isinstance(inputs, Mapping) else inputs,
        is_leaf=lambda item: isinstance(item, PackedSequence),
    )


def default(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    """Takes `(x, y, ...)`, a bare `x`, or a mapping of keyword arguments and labels."""
    _refuse_encoder_decoder(model)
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
    _refuse_encoder_decoder(model)
    if isinstance(batch, tuple | list) and len(batch) == 1:
        (batch,) = batch
    if not isinstance(batch, Tensor | Mapping):
        raise TypeError("lk.causal_lm takes a tensor of token ids, or a mapping with input_ids")
    inputs = _to_model(model, {"input_ids": batch} if isinstance(batch, Tensor) else batch)
    inputs.setdefault("labels", inputs["input_ids"])
    mask = inputs.get("attention_mask")
    if mask is not None:
        # With all padding on the right, every model numbers the positions as for a lone sample.
        order = (mask == 0).byte().argsort(dim=1, stable=True)
        for key, value in inputs.items():
            if isinstance(value, Tensor) and value.shape == mask.shape:
                inputs[key] = value.gather(1, order)
        inputs["labels"] = (
            inputs["labels"].long().masked_fill(inputs["attention_mask"] == 0, IGNORED)
        )
    ids, labels = inputs.pop("input_ids").long(), inputs.pop("labels").long()
    if hasattr(getattr(model, "config", None), "use_cache"):
        inputs.setdefault("use_cache", False)
    logits = _logits(model(ids, **inputs))
    if logits.shape[1] > ids.shape[1]:  # prompt tuning puts tokens of its own in front
        logits = logits[:, -ids.shape[1] :]
    return logits, nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def _refuse_encoder_decoder(model: nn.Module) -> None:
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise ValueError(
            "an encoder-decoder model needs its labels as input; "
            "pass forward=lambda model, batch: (model(**batch).logits, batch['labels'])"
        )
