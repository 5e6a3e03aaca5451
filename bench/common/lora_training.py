"""A pretrained language model with a LoRA adapter: how it trains, and how it is scored."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import lifelong_kernels as lk

from . import texts

LENGTH, BATCH, STEPS, RANK, LR = 64, 4, 40, 8, 2e-3
OLD_TEXTS = 128  # how many texts the base model generates
# Which blocks of a fortune file belong to each split.
SPLITS = {"validation": slice(0, 12), "test": slice(12, 36), "train": slice(36, None)}


class LoraModel:
    """A base model with an adapter on every linear layer. `reset` starts a new run."""

    def __init__(self, name: str, fortunes: Path) -> None:
        self._fortunes = fortunes
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        base.to("cuda" if torch.cuda.is_available() else "cpu")
        config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        self.model: Any = get_peft_model(base, config).eval()
        self.layers: dict[str, Any] = {
            name: layer
            for name, layer in self.model.named_modules()
            if isinstance(layer, LoraLayer)
        }
        self.params: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
        self._all_blocks = cache(self._read_blocks)
        self._base_log_probs = {s: self._english_log_probs(s) for s in ("validation", "test")}

    def _read_blocks(self, language: str) -> Tensor:
        blocks = texts.token_blocks(self._fortunes / language, self._tokenizer, LENGTH)
        return blocks.to(self.model.device)

    def blocks(self, language: str, split: str) -> Tensor:
        """Returns rows of token ids. `language` is a fortune file, such as `texts.GERMAN`."""
        return self._all_blocks(language)[SPLITS[split]]

    def reset(self, seed: int) -> None:
        """Initializes the adapter anew, so that the model equals the base model."""
        torch.manual_seed(seed)
        for layer in self.layers.values():
            layer.reset_lora_parameters("default", True)

    def curvature(self, damping: float) -> dict[str, dict[str, Tensor]]:
        """Returns the base model's Kronecker factors, on texts that the model generates."""
        self.reset(0)
        batches = texts.generate(self.model, OLD_TEXTS, LENGTH, batch_size=8)
        self.reset(0)
        return lk.kronecker(self.model, batches, forward=lk.causal_lm, damping=damping)

    def train(self, language: str, optimizer: torch.optim.Optimizer, seed: int) -> None:
        blocks = self.blocks(language, "train")
        order = torch.randperm(len(blocks), generator=torch.Generator().manual_seed(seed))
        for ids in blocks[order[: STEPS * BATCH]].split(BATCH):
            self.model(ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    @torch.no_grad()
    def _english_log_probs(self, split: str) -> list[Tensor]:
        batches = self.blocks(texts.ENGLISH, split).split(4)
        return [self.model(ids, use_cache=False).logits.log_softmax(-1) for ids in batches]

    def kl(self, split: str) -> float:
        """Returns the KL from the base model on real English, in nats for each token."""
        pairs = zip(self._base_log_probs[split], self._english_log_probs(split), strict=True)
        kls = [torch.sub(p, q, out=q).mul_(p.exp()).sum(-1).mean() for p, q in pairs]
        return torch.stack(kls).mean().item()

    def loss(self, language: str, split: str) -> float:
        return texts.mean_loss(self.model, self.blocks(language, split).split(4))
