"""`generated_batches`: old data for a causal language model that has none, sampled from it."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from .._checks import check_count
from .._compat import peft
from ..distributed.ranks import Ranks
from .packing import IGNORED
from .placement import input_device
from .predictions import logits
from .readers import config_value, has_encoder
from .sandbox import Sandbox, sandboxed

_CACHES = ("cache", "past_key_values")  # Hugging Face's names for the KV cache argument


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
    """Samples texts from a causal language model, to stand in for its lost training data.

    Sampling is at temperature 1 with no truncation, whatever the model's `generation_config` says.
    The model is left as it was.

    Args:
        model: A causal language model. It may be wrapped by DDP, FSDP2 or PEFT.
        samples: The number of texts, over all ranks.
        tokens: The most tokens that are generated after each prompt. A text ends at its first EOS.
        batch_size: The number of texts in each batch.
        prompts: Sequences of token ids, or what a tokenizer returns, taken in turn. Without them
            a text starts at the model's BOS token, or else its EOS.
        generator: Equal generators give equal texts, for any batch size and number of ranks.
        group: The process group whose ranks share the work. DDP and FSDP2 models imply it.

    Returns:
        This rank's batches for `forward=lk.causal_lm`, on the CPU. Each has `input_ids`,
        `attention_mask` and `labels`. Prompts and padding have the label -100.

    Raises:
        TypeError: If a prompt is a string.
        ValueError: If the model is an encoder-decoder, has no token to start from, has too few
            positions, or gives logits that are not finite.

    Example:
        >>> bigram = torch.nn.Embedding(10, 10)
        >>> batches = lk.generated_batches(bigram, samples=4, tokens=5, prompts=[[1]])
        >>> batches[0]["input_ids"].shape
        torch.Size([4, 6])
    """
    for name, number in ("samples", samples), ("tokens", tokens), ("batch_size", batch_size):
        check_count(name, number)
    ranks = Ranks(model, group)
    with sandboxed(model, ranks) as sandbox:
        given = _prompt_tensors(sandbox.model, prompts, tokens)
        starts = [given[n % len(given)] for n in range(samples)]
        uniform, sampler = _uniform_draws(samples, tokens, generator), _Sampler(sandbox)
        texts = sorted(range(ranks.rank, samples, ranks.size), key=lambda n: len(starts[n]))
        chunks = [texts[first : first + batch_size] for first in range(0, len(texts), batch_size)]
        quiet = True if ranks.rank else None  # None shows progress on a terminal only
        return [
            sampler.generate([starts[n] for n in chunk], uniform[chunk])
            for chunk in tqdm(chunks, "Generating", leave=False, disable=quiet)
        ]


def _on_host(ids: Any) -> Tensor:
    return torch.as_tensor(ids, device="cpu")


def _special_tokens(model: nn.Module, name: str) -> list[int]:
    configs = [getattr(model, key, None) for key in ("generation_config", "config")]
    found = [getattr(config, f"{name}_token_id", None) for config in configs]
    return [int(i) for ids in found if ids is not None for i in _on_host(ids).flatten()]


def _prompt_ids(prompt: Any) -> Any:
    """The token ids of one prompt, without any padding that a tokenizer gave it."""
    if not isinstance(prompt, Mapping):
        return prompt
    ids = torch.atleast_1d(_on_host(prompt["input_ids"]).squeeze(0))
    mask = _on_host(prompt.get("attention_mask", torch.ones_like(ids))).view_as(ids)
    return ids[mask != 0]


def list_prompts(prompts: Any) -> list[Any]:
    """One item for each prompt, from a list of them, a single one, or a tokenizer's batch."""
    if isinstance(prompts, Mapping) and not _on_host(prompts["input_ids"][0]).dim():
        prompts = [prompts]
    elif isinstance(prompts, Mapping):  # a tokenizer's batch
        rows = zip(*prompts.values(), strict=True)
        prompts = [dict(zip(prompts, row, strict=True)) for row in rows]
    return [prompts] if isinstance(prompts, str) else [*map(_prompt_ids, prompts)]


def _prompt_tensors(model: nn.Module, prompts: Any, tokens: int) -> list[Tensor]:
    if has_encoder(model):
        raise ValueError("an encoder-decoder model cannot write its own inputs; pass real data")
    if prompts is None:
        prompts = [(_special_tokens(model, "bos") or _special_tokens(model, "eos"))[:1]]
        if not prompts[0]:
            raise ValueError("the model names no BOS or EOS token to start from; pass prompts=")
    prompts = list_prompts(prompts)
    if any(isinstance(prompt, str) for prompt in prompts):
        raise TypeError("prompts are sequences of token ids; pass tokenizer(text).input_ids")
    starts = [*map(_on_host, prompts)]
    if not starts or any(s.dim() != 1 or not len(s) or s.is_floating_point() for s in starts):
        raise ValueError("prompts must be a list of sequences of token ids, none of them empty")
    longest, limit = max(map(len, starts)), config_value(model, "max_position_embeddings")
    if limit and longest + tokens > limit:
        raise ValueError(
            f"{tokens} tokens after a prompt of {longest} exceed the model's {limit} positions; "
            "pass fewer tokens"
        )
    return starts


def _uniform_draws(samples: int, tokens: int, generator: torch.Generator | None) -> Tensor:
    """A random number for each token of each text, so that no text depends on its batch."""
    if generator is None:  # trainers seed all ranks alike
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        seed = int(torch.randint(1 << 31, (), device="cpu"))
        generator = torch.Generator().manual_seed(seed + rank)
    uniform = torch.empty(samples, tokens, device=generator.device, dtype=torch.float64)
    return uniform.uniform_(generator=generator).cpu()


class _Sampler:
    """Hugging Face's `generate` is not used, as `generation_config` changes the distribution."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._passes, model = sandbox, 0, sandbox.model
        self._device = input_device(model)
        self._eos = torch.tensor(_special_tokens(model, "eos"), device=self._device).long()
        accepted = inspect.signature(peft.base_model(model).forward).parameters
        prompted = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        self._cache = None if prompted else next(filter(accepted.__contains__, _CACHES), None)
        # With a cache that we cannot pass back, RWKV mixes the rows of a batch of single tokens.
        options = {"logits_to_keep": 1, "use_cache": False}
        self._options = {key: value for key, value in options.items() if key in accepted}

    @torch.no_grad()
    def generate(self, starts: list[Tensor], uniform: Tensor) -> dict[str, Tensor]:
        """One batch. No prompt is padded: a row with a longer one reads it while others sample."""
        (count, tokens), uniform = uniform.shape, uniform.to(self._device)
        lengths = torch.tensor([*map(len, starts)], device=self._device)
        ids = nn.utils.rnn.pad_sequence(starts, batch_first=True).long().to(self._device)
        ids, ends = nn.functional.pad(ids, (0, tokens)), lengths + tokens
        rows, cache, cached = torch.arange(count, device=self._device), None, 0
        for step in range(min(map(len, starts)), ids.shape[1]):
            scores, cache = self._next_logits(ids[:, cached:step], cache)
            cached = step if cache is not None else 0
            cumulative = scores.double().softmax(-1).cumsum(-1)
            if not cumulative[:, -1].isfinite().all():
                raise ValueError("the model's logits are NaN or inf; check its weights and dtype")
            draws = uniform[rows, (step - lengths).clamp(0, tokens - 1)] * cumulative[:, -1]
            drawn = torch.searchsorted(cumulative, draws[:, None], right=True)[:, 0]
            sampling = (lengths <= step) & (step < ends)
            ids[:, step] = drawn.where(sampling, ids[:, step])
            ends = ends.masked_fill(sampling & torch.isin(drawn, self._eos), step + 1)
            if (ends <= step + 1).all():
                break
        ids = ids[:, : int(ends.max())]
        columns = torch.arange(ids.shape[1], device=self._device)
        real = columns < ends[:, None]
        labels = ids.masked_fill(~real | (columns < lengths[:, None]), IGNORED)
        batch = {"input_ids": ids.contiguous(), "attention_mask": real.long(), "labels": labels}
        return {key: tensor.cpu() for key, tensor in batch.items()}

    def _next_logits(self, ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
        options = {self._cache: cache, "use_cache": True} if self._cache else {}
        # Some recurrent models keep part of their cache in their modules.
        with self._sandbox.forward_pass(keep_state=cache is not None):
            output = self._sandbox.model(ids, **self._options | options)
        self._passes += 1
        if self._passes > 1:  # decoding with a cache may take another path than the prompt did
            self._sandbox.tensors.stop_watching_if_unwritten()
        return logits(output)[:, -1].to(self._device), getattr(output, self._cache or "", None)
