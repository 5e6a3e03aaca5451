"""SmolLM2-135M-Instruct learns Spanish proverbs through SFTTrainer and LoRA, under `protect`.

The score is the KL on the replies in real chats: the English ones of the ChatterBot corpus, which
people wrote. No run sees them.
"""

import argparse
import random
import tempfile
from importlib.resources import files
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import yaml
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import SFTConfig, SFTTrainer

import lifelong_kernels as lk
from lifelong_kernels.huggingface import protect

from ..common import texts
from ..common.report import Report

MODEL, LENGTH, BATCH, STEPS, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 4, 200, 2e-3
SAMPLES, TOKENS, CHATS, TESTED = 96, 48, 96, 48
TOPICS = ("ai", "computers", "conversations", "food", "history", "literature", "money", "science")
ARMS = ("unprotected", "its own chats", "its own plain text")


def real_chats(tokenizer: Any) -> list[Any]:
    """A question and its reply, of which only the reply is labelled."""
    folder = files("chatterbot_corpus") / "data/english"
    topics = (yaml.safe_load((folder / f"{name}.yml").read_text("utf-8")) for name in TOPICS)
    chats = [own[:2] for topic in topics for own in topic["conversations"] if isinstance(own, list)]
    batches = []
    for question, reply in random.Random(0).sample([c for c in chats if len(c) == 2], CHATS):
        asked = [{"role": "user", "content": str(question)}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True).input_ids
        own = tokenizer(f"{reply}{tokenizer.eos_token}").input_ids
        rows = {"input_ids": prompt + own, "labels": [-100] * len(prompt) + own}
        batches.append({key: torch.tensor([row]) for key, row in rows.items()})
    return batches


def run(arm: str, spanish: torch.Tensor, tokenizer: Any, folder: str) -> dict[str, Any]:
    torch.manual_seed(0)
    settings = SFTConfig(
        folder,
        max_steps=STEPS,
        learning_rate=LR,
        per_device_train_batch_size=BATCH,
        save_strategy="no",
        bf16=False,
        activation_checkpointing=False,
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        settings,
        train_dataset=Dataset.from_dict({"input_ids": spanish[TESTED:].tolist()}),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
    )
    trainer.remove_callback(PrinterCallback)
    model: Any = trainer.model
    meter = lk.Budget(lk.Penalty(model, 0), real_chats(tokenizer), kl=None, forward=lk.causal_lm)
    start = perf_counter()
    if arm == ARMS[1]:
        protect(trainer, samples=SAMPLES, tokens=TOKENS)
    elif arm == ARMS[2]:  # what `protect` would use if it knew of no template
        (own,) = lk.generated_batches(
            model, samples=SAMPLES, tokens=TOKENS, batch_size=SAMPLES, prompts=[[0]]
        )
        rows = zip(own["input_ids"], own["attention_mask"], strict=True)
        protect(trainer, [{"input_ids": ids[mask == 1].tolist()} for ids, mask in rows])
    trainer.train()
    seconds = perf_counter() - start
    with torch.no_grad():
        tested = spanish[:TESTED].to(model.device).split(8)
        loss = torch.stack([model.eval()(ids, labels=ids).loss for ids in tested]).mean().item()
    logged = trainer.state.log_history[-1].get("protect/kl", "")
    return {"logged_kl": logged, "chat_kl": meter.measure(), "spanish_loss": loss, "s": seconds}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fortunes", type=Path, default=texts.FORTUNES)
    parser.add_argument("--csv", type=Path, default="results/budget_chat.csv")
    args = parser.parse_args(argv)
    tokenizer, report = AutoTokenizer.from_pretrained(MODEL), Report(args.csv, torch.device("cpu"))
    spanish = texts.blocks(args.fortunes / "es/refranes.fortunes", tokenizer, LENGTH)
    for arm in ARMS:
        with tempfile.TemporaryDirectory() as folder:
            report.add(old_data=arm, **run(arm, spanish, tokenizer, folder))
