"""Old data for a causal language model that has none: text that it writes itself."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from .._compat import peft
from ..distributed import sharding
from ..distributed.ranks import Ranks
from .packing import IGNORED
from .predictions import logits
from .sandbox import Sandbox, sandboxed

_CACHES = ("cache", "past_key_values")  # Hugging Face has had both names


def generated_batches(
    model: nn.Module,
    *,
    samples: int = 256,
    tokens: int = 128,
    batch_size: int = 8,
    prompts: Iterable[Any] | None = None,
    generator: torch.Generator | None = None,
    group: Any = None,
) -> list[dict[str, Tensor]]:
    """Batches for `lk.causal_lm`, drawn from the model's own distribution and nothing else.

    Args:
        samples: The number of texts, over all ranks.
        tokens: The most that are written for each, after its prompt.
        prompts: Sequences of token ids, or what a tokenizer returns, taken in turn. Without them
            a text starts at the model's BOS token, or else its EOS. Prompts and what follows an EOS
            get no label.
        generator: Equal ones give equal texts, whatever the batch size and the number of ranks.
        group: The process group whose ranks share the work. DDP and FSDP2 models imply it.
    """
    for name, number in ("samples", samples), ("tokens", tokens), ("batch_size", batch_size):
        if not isinstance(number, int) or number < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {number!r}")
    sharding.reshard(model)
    ranks, bare = Ranks(model, group), sharding.unwrap(model)
    with sandboxed(model, ranks) as sandbox:
        starts = _starts(bare, prompts, tokens)
        uniform = _draws(samples, tokens, generator)
        own = sorted(
            range(ranks.rank, samples, ranks.size), key=lambda n: len(starts[n % len(starts)])
        )
        writer = _Writer(bare, sandbox)
        chunks = [own[first : first + batch_size] for first in range(0, len(own), batch_size)]
        quiet = True if ranks.rank else None  # None: unless there is a terminal
        return [
            writer.write([starts[n % len(starts)] for n in chunk], uniform[chunk])
            for chunk in tqdm(chunks, "Generating", leave=False, disable=quiet)
        ]


def _special(model: nn.Module, name: str) -> list[int]:
    configs = [getattr(model, key, None) for key in ("generation_config", "config")]
    found = [getattr(config, f"{name}_token_id", None) for config in configs]
    return [int(i) for ids in found if ids is not None for i in torch.as_tensor(ids).flatten()]


def _ids(prompt: Any) -> Any:
    """Those of what a tokenizer returns, without its padding."""
    if not isinstance(prompt, Mapping):
        return prompt
    ids = torch.atleast_1d(torch.as_tensor(prompt["input_ids"]).squeeze(0))
    mask = torch.as_tensor(prompt.get("attention_mask", torch.ones_like(ids))).view_as(ids)
    return ids[mask != 0]


def list_prompts(prompts: Any) -> list[Any]:
    if isinstance(prompts, Mapping) and not torch.as_tensor(prompts["input_ids"][0]).dim():
        prompts = [prompts]
    elif isinstance(prompts, Mapping):  # a tokenizer's batch
        prompts = [
            dict(zip(prompts, row, strict=True)) for row in zip(*prompts.values(), strict=True)
        ]
    return [prompts] if isinstance(prompts, str) else [*map(_ids, prompts)]


def _starts(model: nn.Module, prompts: Any, tokens: int) -> list[Tensor]:
    config = getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError("an encoder-decoder model cannot write its own inputs; pass real data")
    if prompts is None:
        prompts = [(_special(model, "bos") or _special(model, "eos"))[:1]]
        if not prompts[0]:
            raise ValueError("the model names no BOS or EOS token to start from; pass prompts=")
    prompts = list_prompts(prompts)
    if any(isinstance(prompt, str) for prompt in prompts):
        raise TypeError("prompts are sequences of token ids; pass tokenizer(text).input_ids")
    starts = [torch.as_tensor(prompt, device="cpu") for prompt in prompts]
    if not starts or any(s.dim() != 1 or not len(s) or s.is_floating_point() for s in starts):
        raise ValueError("prompts must be a list of sequences of token ids, none of them empty")
    longest, limit = max(map(len, starts)), getattr(config, "max_position_embeddings", None)
    if limit and longest + tokens > limit:
        raise ValueError(
            f"{tokens} tokens after a prompt of {longest} pass the model's {limit} positions"
        )
    return starts


def _draws(samples: int, tokens: int, generator: torch.Generator | None) -> Tensor:
    """A number for each token of each text, so that no text depends on its batch."""
    if generator is None:  # trainers seed all ranks alike
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        generator = torch.Generator().manual_seed(
            int(torch.randint(1 << 31, (), device="cpu")) + rank
        )
    drawn = torch.rand(
        samples, tokens, generator=generator, device=generator.device, dtype=torch.float64
    )
    return drawn.cpu()


class _Writer:
    """`generate` is not used: a model's generation_config would bend the distribution."""

    def __init__(self, model: Any, sandbox: Sandbox) -> None:
        self._model, self._sandbox = model, sandbox
        self._passes = 0
        first = next(model.parameters())
        self._device = first.device_mesh.device_type if sharding.is_sharded(first) else first.device
        self._ends = torch.tensor(_special(model, "eos"), dtype=torch.int64, device=self._device)
        takes = inspect.signature(peft.base_model(model).forward).parameters
        prompted = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        self._cache = None if prompted else next(filter(takes.__contains__, _CACHES), None)
        # With a cache that we cannot pass back, RWKV mixes the rows of a batch of single tokens.
        options = {"logits_to_keep": 1, "use_cache": False}
        self._options = {key: value for key, value in options.items() if key in takes}

    @torch.no_grad()
    def write(self, starts: list[Tensor], uniform: Tensor) -> dict[str, Tensor]:
        """Rows with longer prompts read them on while the others write, so none is padded."""
        (count, tokens), uniform = uniform.shape, uniform.to(self._device)
        lengths = torch.tensor([*map(len, starts)], device=self._device)
        ids = nn.utils.rnn.pad_sequence(starts, batch_first=True).long().to(self._device)
        ids, ends = nn.functional.pad(ids, (0, tokens)), lengths + tokens
        rows, cache, read = torch.arange(count, device=self._device), None, 0
        for at in range(min(map(len, starts)), ids.shape[1]):
            scores, cache = self._next(ids[:, read:at], cache)
            read = at if cache is not None else 0
            cumulative = scores.double().softmax(-1).cumsum(-1)
            if not cumulative[:, -1].isfinite().all():
                raise ValueError("the model's logits are NaN or inf")
            draws = uniform[rows, (at - lengths).clamp(0, tokens - 1)] * cumulative[:, -1]
            drawn = torch.searchsorted(cumulative, draws[:, None], right=True)[:, 0]
            writing = (lengths <= at) & (at < ends)
            ids[:, at] = drawn.where(writing, ids[:, at])
            ends = ends.masked_fill(writing & torch.isin(drawn, self._ends), at + 1)
            if (ends <= at + 1).all():
                break
        ids = ids[:, : int(ends.max())]
        places = torch.arange(ids.shape[1], device=self._device)
        real = places < ends[:, None]
        labels = ids.masked_fill(~real | (places < lengths[:, None]), IGNORED)
        batch = {"input_ids": ids.contiguous(), "attention_mask": real.long(), "labels": labels}
        return {key: tensor.cpu() for key, tensor in batch.items()}

    def _next(self, ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
        options = {self._cache: cache, "use_cache": True} if self._cache else {}
        # Some recurrent models keep part of their cache in their modules.
        with self._sandbox.forward_pass(keep_state=cache is not None):
            output = self._model(ids, **self._options | options)
        self._passes += 1
        if self._passes > 1:  # decoding with a cache may take another path than the prompt did
            self._sandbox.contents.stop_watching_if_unwritten()
        return logits(output)[:, -1], getattr(output, self._cache or "", None)
