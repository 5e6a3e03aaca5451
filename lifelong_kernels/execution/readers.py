"""Readers: how to run the model on a batch, and how to take one sample out of it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._compat import peft
from . import packing, trees
from .packing import IGNORED, Inputs
from .predictions import Prediction, as_targets, logits

Forward = Callable[[nn.Module, Any], Any]

# Hugging Face's names for what has a row for each sample. Size alone proves nothing: a vector of
# positions, which all samples share, can be as long as the batch.
_ROWS = {
    *("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids", "bbox"),
    *("decoder_input_ids", "decoder_attention_mask", "labels", "shift_labels"),
    *("pixel_values", "pixel_mask", "input_values", "input_features"),
}
_UNSHIFTED = ("ForTokenClassification", "ForMaskedLM")


class Reader:
    """For a forward of the user's, whose batch is opaque unless they say that it can be `split`."""

    def __init__(self, model: nn.Module, forward: Forward | None = None, split: bool = False):
        self.model, self._forward, self._split = model, forward, split
        self._to_model = _mover(model)

    def parts(self, batch: Any) -> list[Any]:
        """What the other methods take. One batch makes several if its rows pack texts."""
        return [batch]

    def size(self, part: Any) -> int | None:
        """The number of samples, if `sample` can take them apart."""
        if not self._split:
            return None
        if (size := _common_length(trees.leaves(part))) is None:
            raise ValueError("split=True needs a row for each sample in every tensor of the batch")
        return size

    def most_padded(self, part: Any) -> int | None:
        """Of the samples that lose padding when they are taken alone."""
        return None

    def sample(self, part: Any, index: int) -> Any:
        return trees.mapped(lambda tensor: tensor[index : index + 1], part)

    def predict(self, part: Any) -> Prediction:
        assert self._forward is not None
        returned = self._forward(self.model, part)
        paired = isinstance(returned, tuple | list) and len(returned) == 2
        output, targets = returned if paired else (returned, None)
        prediction = Prediction.of(output, targets, declared=True)
        inputs = dict(part) if isinstance(part, Mapping) else {}
        if packing.is_packed(inputs) and len(prediction.output) == len(inputs["input_ids"]):
            raise ValueError(
                "a row of the batch packs several texts, and forward returns it as one sample; "
                "pass forward=lk.causal_lm, or call that in your forward"
            )
        return prediction


class _Plain(Reader):
    """Takes `(x, y, ...)`, a bare `x`, or a mapping of keyword arguments and labels."""

    def parts(self, batch: Any) -> list[Any]:
        inputs, targets = _inputs_and_targets(batch)
        if isinstance(inputs, dict) and packing.is_packed(inputs):
            raise ValueError(
                "a row of the batch packs several texts; pass forward=lk.causal_lm for a language "
                "model, and else batches with one text a row"
            )
        return [(inputs, targets)]

    def size(self, part: Any) -> int | None:
        inputs, targets = part
        if self._split or isinstance(inputs, Tensor):
            return _common_length(trees.leaves(part))
        if isinstance(inputs, dict) and _has_only_rows(inputs):
            return _common_length(trees.leaves([inputs, targets]))
        return None

    def predict(self, part: Any) -> Prediction:
        inputs, targets = self._to_model(part[0]), part[1]
        named = isinstance(inputs, dict)
        output = logits(self.model(**inputs) if named else self.model(inputs))
        first = inputs.get("input_ids") if named else inputs
        from_tokens = isinstance(first, Tensor) and not first.is_floating_point()
        if from_tokens and isinstance(output, Tensor) and output.dim() > 2:
            raise ValueError(
                "the model gives an output for each token, and it is unclear which tokens count and"
                " whether labels are shifted; pass forward=lk.causal_lm, or a forward of your own"
            )
        return Prediction.of(output, targets, declared=False)


class _EncoderDecoder(_Plain):
    """The decoder reads the labels, shifted by the model's own rule."""

    def predict(self, part: Any) -> Prediction:
        inputs, labels = self._to_model(part)
        if not isinstance(inputs, dict) or (labels is None and "decoder_input_ids" not in inputs):
            raise ValueError("an encoder-decoder model takes a mapping with its inputs and labels")
        if labels is not None and labels.dim() == 1:  # it classifies the whole text
            return super().predict(part)
        if "decoder_input_ids" not in inputs:
            # Given labels, the model also takes a loss, which costs a copy of the logits.
            shift = getattr(self.model, "prepare_decoder_input_ids_from_labels", None)
            decoded = {"decoder_input_ids": shift(labels)} if shift else {"labels": labels}
            inputs = {**inputs, **decoded}
        return _unshifted(self.model(**inputs), labels, inputs.get("decoder_attention_mask"))


class _Tokens(Reader):
    """Token classification and masked language models: each label is that of its own token."""

    def parts(self, batch: Any) -> list[Any]:
        inputs, labels = _inputs_and_targets(batch)
        inputs = inputs if isinstance(inputs, dict) else {"input_ids": inputs}
        return packing.apart(inputs if labels is None else {**inputs, "labels": labels})

    def size(self, part: Inputs) -> int | None:
        return _common_length(trees.leaves(part)) if self._split or _has_only_rows(part) else None

    def most_padded(self, part: Inputs) -> int | None:
        if (mask := part.get("attention_mask")) is None or mask.all():
            return None
        lengths = mask.sum(1)
        return int(lengths.masked_fill(lengths < 2, mask.shape[1]).argmin())  # one that can count

    def sample(self, part: Inputs, index: int) -> Inputs:
        return packing.unpadded(super().sample(part, index))

    def predict(self, part: Inputs) -> Prediction:
        inputs = dict(self._to_model(part))
        labels = inputs.pop("labels", None)
        return _unshifted(self.model(**inputs), labels, inputs.get("attention_mask"))


class _NextTokens(_Tokens):
    def parts(self, batch: Any) -> list[Any]:
        return packing.apart(_causal_inputs(self.model, batch))

    def predict(self, part: Inputs) -> Prediction:
        return Prediction.of(*_next_tokens(self.model, self._to_model(part)), declared=True)


def reader_for(model: nn.Module, forward: Forward | None, split: bool = False) -> Reader:
    kind = Reader
    if forward is causal_lm:
        kind = _NextTokens
    elif forward is None:
        base = peft.base_model(model)
        unshifted = any(each.__name__.endswith(_UNSHIFTED) for each in type(base).__mro__)
        kind = _Tokens if unshifted else _EncoderDecoder if _has_an_encoder(model) else _Plain
    return kind(model, forward, split)


def causal_lm(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """A `forward` for next-token prediction. It returns a row for each text.

    `batch` is a tensor of token ids, or a mapping with `input_ids` and optionally `attention_mask`
    and `labels` (unshifted, as Hugging Face has them). Rows may be padded on either side, or pack
    several texts.
    """
    (inputs,) = packing.apart(_causal_inputs(model, batch), in_one=True)
    return _next_tokens(model, _mover(model)(inputs))


def _causal_inputs(model: nn.Module, batch: Any) -> Inputs:
    if _has_an_encoder(model):
        raise ValueError("lk.causal_lm is not for encoder-decoder models; pass no forward")
    if isinstance(batch, tuple | list) and len(batch) == 1:
        (batch,) = batch
    if not isinstance(batch, Tensor | Mapping):
        raise TypeError("lk.causal_lm takes a tensor of token ids, or a mapping with input_ids")
    inputs = {"input_ids": batch} if isinstance(batch, Tensor) else batch
    return {"labels": inputs["input_ids"], **inputs}


def _next_tokens(model: nn.Module, part: Inputs) -> tuple[Tensor, Tensor]:
    inputs = dict(part)
    ids, labels = inputs.pop("input_ids").long(), inputs.pop("labels").long()
    targets = inputs.pop("shift_labels", nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED))
    if hasattr(getattr(model, "config", None), "use_cache"):
        inputs.setdefault("use_cache", False)
    output = logits(model(ids, **inputs))
    if output.shape[1] > ids.shape[1]:  # prompt tuning puts tokens of its own in front
        output = output[:, -ids.shape[1] :]
    return output, targets


def _unshifted(output: Any, labels: Tensor | None, mask: Tensor | None) -> Prediction:
    prediction = Prediction.of(output, labels, declared=True)
    rows = prediction.output.shape[:-1]
    if labels is not None and labels.shape != rows:
        raise ValueError(
            f"labels of shape {tuple(labels.shape)} are not one for each of the {tuple(rows)} "
            "tokens that the model predicts; pass a forward that pairs them"
        )
    counted = prediction.counted
    counted = prediction.output.new_ones(rows, dtype=torch.bool) if counted is None else counted
    return prediction._replace(counted=counted if mask is None else counted & (mask != 0))


def _has_an_encoder(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def _has_only_rows(inputs: Inputs) -> bool:
    given = {k: v for k, v in inputs.items() if not isinstance(v, int | float | str | None)}
    if not all(isinstance(value, Tensor) for value in given.values()):
        return False
    shared = "position_ids" in given and given["position_ids"].dim() != 2
    return len(given) == 1 or (given.keys() <= _ROWS and not shared)


def _common_length(tensors: list[Tensor]) -> int | None:
    lengths = {len(tensor) if tensor.dim() else None for tensor in tensors}
    return lengths.pop() if len(lengths) == 1 else None


def _inputs_and_targets(batch: Any) -> tuple[Any, Tensor | None]:
    inputs, targets = batch, None
    if isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence):
        inputs, targets = batch[0], batch[1] if len(batch) > 1 else None
    if isinstance(inputs, Mapping):
        inputs = dict(inputs)
        targets, *_ = *(inputs.pop(key) for key in ("labels", "label") if key in inputs), targets
    return inputs, as_targets(targets)


def _device(param: Tensor) -> torch.device:
    """Where it is used. FSDP2 may keep the shards elsewhere."""
    mesh = getattr(param, "device_mesh", None)
    return param.device if mesh is None else torch.device(mesh.device_type)


def model_devices(model: nn.Module) -> frozenset[torch.device]:
    return frozenset(map(_device, model.parameters()))


def _mover(model: nn.Module) -> Callable[[Any], Any]:
    """Moves tensors to the model's device, and floating ones to its dtype if it has just one."""
    first, *others = model.parameters()
    uniform = first.is_floating_point() and all(other.dtype == first.dtype for other in others)
    device, dtype = _device(first), first.dtype if uniform else None
    return partial(
        trees.mapped,
        lambda item: item.to(device, dtype if item.data.is_floating_point() else None),
        # A PackedSequence's own `to` keeps the lengths on the CPU.
        is_leaf=lambda item: isinstance(item, Tensor | PackedSequence),
    )
