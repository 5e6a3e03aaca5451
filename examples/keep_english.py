"""A language model learns a second language through Trainer, with and without EWC.

With Debian's fortunes and fortunes-de:

    python examples/keep_english.py /usr/share/games/fortunes/{cookie,de/zitate}
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_callback import PrinterCallback
from transformers.utils.logging import disable_progress_bar

import lifelong_kernels as lk

LENGTH, BATCH, HELD_OUT, IMPORTANCE_SAMPLES = 64, 8, 32, 64


def read_blocks(path: Path, tokenizer: Any) -> tuple[Tensor, Tensor]:
    """Blocks of tokens in random order: those to learn from, and those to measure on."""
    text = " ".join(path.read_text(encoding="utf-8-sig").split())
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    count = len(ids) // LENGTH
    if count < 2 * HELD_OUT:
        raise SystemExit(f"{path} has {len(ids)} tokens, and {2 * HELD_OUT * LENGTH} are needed")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    blocks = ids[: count * LENGTH].view(count, LENGTH)[order]
    return blocks[HELD_OUT:], blocks[:HELD_OUT]


@torch.no_grad()
def loss_on(model: nn.Module, blocks: Tensor) -> float:
    model.eval()
    batches = blocks.to(next(model.parameters()).device).split(BATCH)
    return torch.stack([model(ids, labels=ids).loss for ids in batches]).mean().item()


def fine_tune(
    model: nn.Module, optimizer: torch.optim.Optimizer, blocks: Tensor, steps: int, seed: int
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            seed=seed,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        data = [{"input_ids": ids, "labels": ids} for ids in blocks]
        trainer = Trainer(model, settings, train_dataset=data, optimizers=(optimizer, None))
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("old", type=Path, help="UTF-8 text like what the model should keep")
    parser.add_argument("new", type=Path, help="UTF-8 text to learn")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--lr", type=float, nargs="+", default=[1e-3, 2e-4])
    parser.add_argument("--strength", type=float, nargs="+", default=[0.0, 10.0])
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    parser.add_argument(
        "--compact",
        nargs="?",
        const=True,
        default=False,
        choices=["8bit"],
        help="bfloat16 weights, and state of 16 or 8 bits",
    )
    args = parser.parse_args()

    disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    (old, old_test), (new, new_test) = (read_blocks(p, tokenizer) for p in (args.old, args.new))

    def pretrained() -> nn.Module:
        dtype = torch.bfloat16 if args.compact else torch.float32
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        return model.to("cuda" if torch.cuda.is_available() else "cpu")

    def show(label: str, model: nn.Module) -> None:
        print(
            f"{label:26}{loss_on(model, old_test):9.2f}{loss_on(model, new_test):10.2f}", flush=True
        )

    model = pretrained()
    print(f"{'':26} old loss  new loss")
    show("before", model)
    importance = lk.ewc(
        model, old.split(BATCH), forward=lk.causal_lm, max_samples=IMPORTANCE_SAMPLES
    )
    for lr, strength, seed in product(args.lr, args.strength, args.seed):
        model = pretrained()
        penalty = lk.Penalty(model, strength, compact=args.compact)
        penalty.consolidate(importance)
        optimizer = lk.AdamW(model.parameters(), lr, penalty=penalty, compact=args.compact)
        fine_tune(model, optimizer, new, args.steps, seed)
        show(f"lr {lr:g}, strength {strength:g}", model)


if __name__ == "__main__":
    main()
