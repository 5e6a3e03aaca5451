"""A pretrained language model with a LoRA adapter, the ways to protect it, and how it is scored."""

from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import lifelong_kernels as lk
from lifelong_kernels._compat import peft

from . import texts

LENGTH, BATCH, STEPS, RANK, TEXTS = 64, 4, 40, 8, 128
SPLITS = {"validation": slice(0, 12), "test": slice(12, 36)}  # blocks; the others are learnt from
Extra = Callable[[int], None]  # adds to the gradients of a step


class Lab:
    """One base model. Each run starts from a new adapter on all of its linear layers."""

    def __init__(self, name: str, old: Path) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        base.to("cuda" if torch.cuda.is_available() else "cpu")
        config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        self.model: Any = get_peft_model(base, config).eval()
        named = self.model.named_modules()
        self.layers: dict[str, Any] = {n: m for n, m in named if peft.is_adapter_layer(m)}
        self.params: list[Tensor] = [
            param for param in self.model.parameters() if param.requires_grad
        ]
        self.blocks, self.curvature = cache(self._blocks), cache(self._curvature)
        self._old = self.blocks(old)
        self._reference = {split: self._log_probs(self._old[own]) for split, own in SPLITS.items()}

    def _blocks(self, path: Path) -> Tensor:
        return texts.blocks(path, self.tokenizer, LENGTH).to(self.model.device)

    def reset(self, seed: int) -> None:
        torch.manual_seed(seed)
        for layer in self.layers.values():
            layer.reset_lora_parameters("default", True)

    @cached_property
    def texts(self) -> list[dict[str, Tensor]]:
        """What the base model writes. Every method that needs old data gets these."""
        self.reset(0)
        (batch,) = lk.generated_batches(
            self.model, samples=TEXTS, tokens=LENGTH - 1, batch_size=TEXTS
        )
        return [{key: rows[n : n + 8] for key, rows in batch.items()} for n in range(0, TEXTS, 8)]

    def _curvature(
        self, rank: int = 32, texts: int = TEXTS, damping: float = 0
    ) -> dict[str, dict[str, Tensor]]:
        batches = self.texts
        self.reset(0)
        return lk.kronecker(
            self.model,
            batches,
            forward=lk.causal_lm,
            rank=int(rank),
            max_samples=int(texts),
            damping=damping,
        )

    @cached_property
    def fisher(self) -> dict[str, Tensor]:
        """The diagonal Fisher of each base weight, as [outputs, inputs]."""
        batches, bases = (
            self.texts,
            {n: layer.base_layer.weight for n, layer in self.layers.items()},
        )
        self.reset(0)
        for weight in bases.values():
            weight.requires_grad_()
        found = lk.ewc(self.model, batches, forward=lk.causal_lm)
        for weight in bases.values():
            weight.requires_grad_(False)
        own = {name: found[f"{name}.base_layer.weight"] for name in bases}
        return {n: b.T.contiguous() if self.layers[n].fan_in_fan_out else b for n, b in own.items()}

    def train(
        self, path: Path, optimizer: torch.optim.Optimizer, seed: int, extra: Extra | None = None
    ) -> None:
        blocks = self.blocks(path)[SPLITS["test"].stop :]
        order = torch.randperm(len(blocks), generator=torch.Generator().manual_seed(seed))
        for step, ids in enumerate(blocks[order[: STEPS * BATCH]].split(BATCH)):
            self.model(ids, labels=ids, use_cache=False).loss.backward()
            if extra:
                extra(step)
            optimizer.step()
            optimizer.zero_grad()

    @torch.no_grad()
    def _log_probs(self, blocks: Tensor) -> list[Tensor]:
        return [self.model(ids, use_cache=False).logits.log_softmax(-1) for ids in blocks.split(4)]

    def kl(self, split: str) -> float:
        """From the base model, on real old text, in nats for each token."""
        pairs = zip(self._reference[split], self._log_probs(self._old[SPLITS[split]]), strict=True)
        each = [torch.sub(p, q, out=q).mul_(p.exp()).sum(-1).mean() for p, q in pairs]
        return torch.stack(each).mean().item()

    @torch.no_grad()
    def loss(self, path: Path, split: str) -> float:
        batches = self.blocks(path)[SPLITS[split]].split(4)
        losses = [self.model(ids, labels=ids, use_cache=False).loss for ids in batches]
        return torch.stack(losses).mean().item()


@torch.no_grad()
def add_dense_gradient(
    up: Tensor, down: Tensor, scale: float, fisher: Tensor, strength: float
) -> None:
    """Of `strength * sum(fisher * (scale * up @ down)**2)`. It is faster than by autograd."""
    pull = (up @ down).mul_(fisher)
    up.grad.addmm_(pull, down.T, alpha=2 * strength * scale**2)  # type: ignore[union-attr]
    down.grad.addmm_(up.T, pull, alpha=2 * strength * scale**2)  # type: ignore[union-attr]


def dense(lab: Lab, strength: float, damping: float = 0) -> Extra:
    fisher = {name: b + damping * b.mean() for name, b in lab.fisher.items()}

    def extra(step: int) -> None:
        for name, layer in lab.layers.items():
            ((_, up, down, scale),) = peft.active_adapters(layer, name)
            add_dense_gradient(up, down, scale, fisher[name], strength)

    return extra


def replay(lab: Lab, weight: float, seed: int) -> Extra:
    """A quarter more tokens: one of the model's own texts beside each batch."""
    rows = {key: torch.cat([batch[key] for batch in lab.texts]) for key in lab.texts[0]}
    order = torch.randperm(TEXTS, generator=torch.Generator().manual_seed(seed))

    def extra(step: int) -> None:
        batch = {
            key: own[order[step % TEXTS], None].to(lab.model.device) for key, own in rows.items()
        }
        share = (batch["labels"] >= 0).sum() / (LENGTH - 1)  # so that every token weighs the same
        (lab.model(**batch, use_cache=False).loss * weight * share).backward()

    return extra


def protect(
    lab: Lab, method: str, setting: float, seed: int, lr: float
) -> tuple[lk.AdamW, Extra | None]:
    """A new adapter's optimizer, and what else its steps need. A larger `setting` holds harder."""
    kind, *changes = method.split()
    options = {key: float(value) for key, value in (change.split("=") for change in changes)}
    extra: Extra | None = None
    importance: Any = None
    if kind == "kronecker":
        importance = lab.curvature(**options)
    elif kind == "l2":
        importance = 1.0
    elif kind == "dense":
        extra = dense(lab, setting, **options)
    elif kind == "replay":
        extra = replay(lab, setting, seed)
    lab.reset(seed)
    penalty = lk.Penalty(lab.model, setting)
    if importance is not None:
        penalty.consolidate(importance)
    rate = lr / setting if kind == "slower" else lr
    return lk.AdamW(lab.params, rate, weight_decay=0, penalty=penalty), extra
