"""Turns padded and packed batches of tokens into batches with one text a row."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Any]
IGNORED = -100  # the label of a position that does not count
# Inputs that describe the packing or the training loss, and are wrong once the texts are unpacked.
_PACKING_KEYS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_PACKING_KEYS |= {"num_items_in_batch"}
_LABELS = ("labels", "shift_labels")


def _per_token_inputs(inputs: Inputs) -> dict[str, Tensor]:
    shape = inputs["input_ids"].shape
    return {k: v for k, v in inputs.items() if isinstance(v, Tensor) and v.shape[:2] == shape}


def _text_starts(inputs: Inputs) -> Tensor:
    """True where a text begins that is not the first of its row."""
    ids, per_token = inputs["input_ids"], _per_token_inputs(inputs)
    starts = torch.zeros(ids.shape, dtype=torch.bool, device=ids.device)
    real = torch.ones_like(starts)
    if (mask := per_token.get("attention_mask")) is not None and mask.dim() == 2:
        real = mask != 0
        # Some packers number the texts here. A hole in the mask starts none.
        latest = (torch.arange(ids.shape[1], device=ids.device) * real).cummax(1).values
        starts[:, 1:] |= mask[:, 1:] != mask.gather(1, latest[:, :-1])
    if (numbers := per_token.get("seq_idx")) is not None:
        starts[:, 1:] |= numbers[:, 1:] != numbers[:, :-1]
    if (positions := per_token.get("position_ids")) is not None and positions.dim() == 2:
        starts |= positions == positions.masked_fill(~real, positions.max()).amin(1, keepdim=True)
    if (offsets := inputs.get("cu_seq_lens_q")) is not None:
        offsets = torch.as_tensor(offsets, device=ids.device).flatten().long()
        starts.view(-1)[offsets[offsets < ids.numel()]] = True
    return starts & real & (real.cumsum(1) > 1)


def is_packed(inputs: Inputs) -> bool:
    ids = inputs.get("input_ids")
    return isinstance(ids, Tensor) and ids.dim() == 2 and bool(_text_starts(inputs).any())


def unpack(inputs: Inputs, *, single_batch: bool = False) -> list[Inputs]:
    """Batches with one text a row, padded on the right, and no label on the padding.

    With right padding a text has the same position ids as it has alone, in every model. Unless
    `single_batch`, packed texts are spread over batches that have no more tokens than `inputs`.
    """
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if ids is None or ids.dim() != 2 or (mask is not None and mask.shape != ids.shape):
        raise ValueError(
            "input_ids and attention_mask must both be [rows, tokens]; mark packed texts by "
            "position_ids that restart"
        )
    if (positions := inputs.get("position_ids")) is not None and positions.dim() <= 2:
        inputs = {**inputs, "position_ids": positions.expand(ids.shape)}
    starts = _text_starts(inputs)
    inputs = {key: value for key, value in inputs.items() if key not in _PACKING_KEYS}
    real = torch.ones_like(starts) if mask is None else mask != 0
    if starts.any():
        return list(_separate(inputs, real, starts, None if single_batch else ids.numel()))
    if mask is None:
        return [inputs]
    order = (~real).byte().argsort(dim=1, stable=True)
    rows = torch.arange(len(ids), device=ids.device)[:, None]
    return [_select_tokens(inputs, (rows, order), real.gather(1, order))]


def _separate(inputs: Inputs, real: Tensor, starts: Tensor, limit: int | None) -> Iterator[Inputs]:
    per_token = _per_token_inputs(inputs)
    for key, value in inputs.items():
        if isinstance(value, Tensor) and key not in per_token:
            raise ValueError(
                f"a row packs several texts, and it is unclear which of them {key!r} belongs to; "
                "pass batches with one text a row"
            )
    rows, columns = real.nonzero(as_tuple=True)
    firsts = (starts | (real.cumsum(1) == 1))[real].nonzero()[:, 0]
    lengths = firsts.diff(append=firsts.new_tensor([len(rows)]))
    for texts in _text_ranges(lengths.tolist(), limit):
        first, length = firsts[texts, None], lengths[texts, None]
        steps = torch.arange(int(length.max()), device=real.device)
        tokens = first + steps.minimum(length - 1)
        yield _select_tokens(inputs, (rows[tokens], columns[tokens]), steps < length)


def _text_ranges(lengths: list[int], max_tokens: int | None) -> Iterator[slice]:
    """Ranges of texts that fit in `max_tokens` when each is padded to the range's longest."""
    first = longest = 0
    for index, length in enumerate(lengths):
        if max_tokens is not None and max(longest, length) * (index - first + 1) > max_tokens:
            yield slice(first, index)
            first, longest = index, 0
        longest = max(longest, length)
    yield slice(first, None)


def _select_tokens(inputs: Inputs, tokens: tuple[Tensor, Tensor], real: Tensor) -> Inputs:
    """The inputs at these (rows, columns), as a batch whose padding is where `real` is False."""
    selected = {key: value[tokens] for key, value in _per_token_inputs(inputs).items()}
    for key in selected.keys() & _LABELS:
        selected[key] = selected[key].long().masked_fill(~real, IGNORED)
    return {**inputs, **selected, "attention_mask": real.long()}


def strip_padding(sample: Inputs) -> Inputs:
    """One row of a batch from `unpack`, without its padding."""
    if (mask := sample.get("attention_mask")) is None:
        return sample
    length = max(int(mask.sum()), 1)
    return sample | {key: value[:, :length] for key, value in _per_token_inputs(sample).items()}
