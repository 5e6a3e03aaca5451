"""How to run a model on each kind of batch, and how to take one sample out of a batch.

A batch is *opaque* if we cannot tell which of its tensors have a row for each sample. Length proves
nothing: a vector of positions, which all samples share, can be as long as the batch.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._compat import peft
from . import packing, trees
from .packing import IGNORED, Inputs
from .placement import mover
from .predictions import Prediction, as_targets, logits

Forward = Callable[[nn.Module, Any], Any]

# Hugging Face's names for the inputs that have a row for each sample.
_PER_SAMPLE_KEYS = {
    *("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids", "bbox"),
    *("decoder_input_ids", "decoder_attention_mask", "labels", "shift_labels"),
    *("pixel_values", "pixel_mask", "input_values", "input_features"),
}
_LABELS_EACH_TOKEN = ("ForTokenClassification", "ForMaskedLM")  # the ends of such class names


class Reader:
    """Reads batches for a user's `forward`. They are opaque, unless the user passes `split`.

    All methods but `unpack` take a batch that `unpack` has returned.
    """

    def __init__(self, model: nn.Module, forward: Any = None, split: bool = False) -> None:
        self.model, self._forward, self._split = model, forward, split
        self._to_model = mover(model)

    def unpack(self, batch: Any) -> list[Any]:
        """The batch in a standard form. A batch whose rows pack several texts becomes several."""
        return [batch]

    def sample_count(self, batch: Any) -> int | None:
        """The number of samples, or None if the batch is opaque."""
        if not self._split:
            return None
        if (size := _common_length(batch)) is None:
            raise ValueError(
                "split=True needs a row for each sample in every tensor of the batch, but their "
                f"shapes are {[tuple(t.shape) for t in trees.leaves(batch)]}; leave split out"
            )
        return size

    def most_padded(self, batch: Any) -> int | None:
        """The sample from which `take_sample` removes most padding, if it removes any."""
        return None

    def take_sample(self, batch: Any, index: int) -> Any:
        """A batch of that one sample. The batch must not be opaque."""
        return trees.mapped(lambda tensor: tensor[index : index + 1], batch)

    def predict(self, batch: Any) -> Prediction:
        returned = self._forward(self.model, batch)
        paired = isinstance(returned, tuple | list) and len(returned) == 2
        output, targets = returned if paired else (returned, None)
        prediction = Prediction.of(output, targets, classes_last=True)
        inputs = dict(batch) if isinstance(batch, Mapping) else {}
        if packing.is_packed(inputs) and len(prediction.output) == len(inputs["input_ids"]):
            raise ValueError(
                "a row of the batch packs several texts, and forward returns it as one sample; "
                "pass forward=lk.causal_lm, or call that in your forward"
            )
        return prediction


class _DefaultReader(Reader):
    """Reads `(x, y, ...)`, a bare `x`, or a mapping of keyword arguments and labels."""

    def unpack(self, batch: Any) -> list[Any]:
        inputs, targets = _inputs_and_targets(batch)
        if isinstance(inputs, dict) and packing.is_packed(inputs):
            raise ValueError(
                "a row of the batch packs several texts; pass forward=lk.causal_lm for a language "
                "model, and else batches with one text a row"
            )
        return [(inputs, targets)]

    def sample_count(self, batch: Any) -> int | None:
        known = self._split or isinstance(batch[0], Tensor) or _is_per_sample(batch[0])
        return _common_length(batch) if known else None

    def predict(self, batch: Any) -> Prediction:
        inputs, targets = self._to_model(batch[0]), batch[1]
        named = isinstance(inputs, dict)
        output = logits(self.model(**inputs) if named else self.model(inputs))
        first = inputs.get("input_ids") if named else inputs
        from_tokens = isinstance(first, Tensor) and not first.is_floating_point()
        if from_tokens and isinstance(output, Tensor) and output.dim() > 2:
            raise ValueError(
                "the model gives an output for each token, and it is unclear which tokens count and"
                " whether labels are shifted; pass forward=lk.causal_lm, or a forward of your own"
            )
        return Prediction.of(output, targets, classes_last=False)


class _EncoderDecoderReader(_DefaultReader):
    """Gives the decoder the labels, shifted by the model's own rule."""

    def predict(self, batch: Any) -> Prediction:
        inputs, labels = self._to_model(batch)
        if not isinstance(inputs, dict) or (labels is None and "decoder_input_ids" not in inputs):
            raise ValueError("an encoder-decoder model takes a mapping with its inputs and labels")
        if labels is not None and labels.dim() == 1:  # the model classifies the whole text
            return super().predict(batch)
        if "decoder_input_ids" not in inputs:
            # Given labels, the model also computes a loss, which costs a copy of the logits.
            shift = getattr(self.model, "prepare_decoder_input_ids_from_labels", None)
            decoded = {"decoder_input_ids": shift(labels)} if shift else {"labels": labels}
            inputs = inputs | decoded
        return _per_token(self.model(**inputs), labels, inputs.get("decoder_attention_mask"))


class _TokenReader(Reader):
    """Token classification and masked language models, whose labels are not shifted."""

    def unpack(self, batch: Any) -> list[Any]:
        inputs, labels = _inputs_and_targets(batch)
        inputs = inputs if isinstance(inputs, dict) else {"input_ids": inputs}
        return packing.unpack(inputs if labels is None else {**inputs, "labels": labels})

    def sample_count(self, batch: Inputs) -> int | None:
        return _common_length(batch) if self._split or _is_per_sample(batch) else None

    def most_padded(self, batch: Inputs) -> int | None:
        if (mask := batch.get("attention_mask")) is None or mask.all():
            return None
        lengths = mask.sum(1)  # a text of fewer than two tokens predicts nothing, so is passed over
        return int(lengths.masked_fill(lengths < 2, mask.shape[1]).argmin())

    def take_sample(self, batch: Inputs, index: int) -> Inputs:
        return packing.strip_padding(super().take_sample(batch, index))

    def predict(self, batch: Inputs) -> Prediction:
        inputs = dict(self._to_model(batch))
        labels = inputs.pop("labels", None)
        return _per_token(self.model(**inputs), labels, inputs.get("attention_mask"))


class _NextTokenReader(_TokenReader):
    """Takes the place of `causal_lm`, and unlike a user's forward it can take samples apart."""

    def unpack(self, batch: Any) -> list[Any]:
        return packing.unpack(_causal_inputs(self.model, batch))

    def predict(self, batch: Inputs) -> Prediction:
        return Prediction.of(*_next_tokens(self.model, self._to_model(batch)), classes_last=True)


def reader_for(model: nn.Module, forward: Forward | None, split: bool = False) -> Reader:
    if forward is not None:
        return (_NextTokenReader if forward is causal_lm else Reader)(model, forward, split)
    if any(c.__name__.endswith(_LABELS_EACH_TOKEN) for c in type(peft.base_model(model)).__mro__):
        return _TokenReader(model, split=split)
    return (_EncoderDecoderReader if has_encoder(model) else _DefaultReader)(model, split=split)


def causal_lm(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """The `forward` for next-token prediction. Pass it as `forward=lk.causal_lm`.

    Each text is one sample. Rows may be padded on either side, or pack several texts.

    Args:
        model: A causal language model. It returns logits, or an object with `.logits`.
        batch: A tensor of token ids, or a mapping with `input_ids` and optionally
            `attention_mask` and `labels`. Labels are unshifted, as Hugging Face has them, and a
            label of -100 is ignored.

    Returns:
        The logits, `[texts, tokens, vocabulary]`, and the next token at each position,
        `[texts, tokens]`, with -100 where there is none to predict.

    Raises:
        TypeError: If the batch is neither a tensor nor a mapping.
        ValueError: If the model is an encoder-decoder, or the ids are not `[rows, tokens]`.

    Example:
        >>> bigram = torch.nn.Embedding(10, 10)
        >>> logits, targets = lk.causal_lm(bigram, torch.tensor([[4, 7, 2]]))
        >>> logits.shape, targets.tolist()
        (torch.Size([1, 3, 10]), [[7, 2, -100]])
    """
    (inputs,) = packing.unpack(_causal_inputs(model, batch), single_batch=True)
    return _next_tokens(model, mover(model)(inputs))


def _causal_inputs(model: nn.Module, batch: Any) -> Inputs:
    if has_encoder(model):
        raise ValueError("lk.causal_lm is not for encoder-decoder models; pass no forward")
    if isinstance(batch, tuple | list) and len(batch) == 1:
        (batch,) = batch
    if not isinstance(batch, Tensor | Mapping):
        raise TypeError("lk.causal_lm takes a tensor of token ids, or a mapping with input_ids")
    inputs = {"input_ids": batch} if isinstance(batch, Tensor) else batch
    return {"labels": inputs["input_ids"], **inputs}


def _next_tokens(model: nn.Module, batch: Inputs) -> tuple[Tensor, Tensor]:
    inputs = dict(batch)
    ids, labels = inputs.pop("input_ids").long(), inputs.pop("labels").long()
    targets = inputs.pop("shift_labels", nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED))
    if config_value(model, "use_cache") is not None:
        inputs.setdefault("use_cache", False)
    output = logits(model(ids, **inputs))
    if output.shape[1] > ids.shape[1]:  # prompt tuning puts virtual tokens in front
        output = output[:, -ids.shape[1] :]
    return output, targets.to(output.device)


def _per_token(output: Any, labels: Tensor | None, mask: Tensor | None) -> Prediction:
    """A prediction whose labels are aligned with its tokens. Padding does not count."""
    prediction = Prediction.of(output, labels, classes_last=True)
    rows = prediction.output.shape[:-1]
    if labels is not None and labels.shape != rows:
        raise ValueError(
            f"labels of shape {tuple(labels.shape)} are not one for each of the {tuple(rows)} "
            "tokens that the model predicts; pass a forward that pairs them"
        )
    counted = prediction.counted
    counted = prediction.output.new_ones(rows, dtype=torch.bool) if counted is None else counted
    if mask is not None:
        counted = counted & (mask.to(counted.device) != 0)
    return prediction._replace(counted=counted)


def config_value(model: nn.Module, name: str) -> Any:
    """A field of a Hugging Face model's configuration, or None."""
    return getattr(getattr(model, "config", None), name, None)


def has_encoder(model: nn.Module) -> bool:
    return bool(config_value(model, "is_encoder_decoder"))


def _is_per_sample(inputs: Any) -> bool:
    """Whether these are keyword arguments whose tensors surely have a row for each sample."""
    if not isinstance(inputs, dict):
        return False
    given = {k: v for k, v in inputs.items() if not isinstance(v, int | float | str | None)}
    if not all(isinstance(value, Tensor) for value in given.values()):
        return False
    shared = "position_ids" in given and given["position_ids"].dim() != 2
    return len(given) == 1 or (given.keys() <= _PER_SAMPLE_KEYS and not shared)


def _common_length(batch: Any) -> int | None:
    lengths = {len(tensor) if tensor.dim() else None for tensor in trees.leaves(batch)}
    return lengths.pop() if len(lengths) == 1 else None


def _inputs_and_targets(batch: Any) -> tuple[Any, Tensor | None]:
    inputs, targets = batch, None
    if isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence):
        inputs, targets = batch[0], batch[1] if len(batch) > 1 else None
    if isinstance(inputs, Mapping):
        inputs = dict(inputs)
        targets = inputs.pop("labels", inputs.pop("label", targets))
    return inputs, as_targets(targets)
