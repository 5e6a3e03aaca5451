"""A language model learns a second language through Trainer, with and without EWC.

The program prints the held-out loss on the old and the new language, for each learning rate and
strength. A strength of 0 is unprotected. With Debian's packages fortunes and fortunes-de:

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

LENGTH, BATCH, TEST_BLOCKS, IMPORTANCE_SAMPLES = 64, 8, 32, 64


def read_blocks(path: Path, tokenizer: Any) -> tuple[Tensor, Tensor]:
    """Cuts a text into shuffled blocks of tokens, and returns the training and the test blocks."""
    text = " ".join(path.read_text(encoding="utf-8-sig").split())
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    count = len(ids) // LENGTH
    if count < 2 * TEST_BLOCKS:
        raise SystemExit(f"{path} has {len(ids)} tokens, and {2 * TEST_BLOCKS * LENGTH} are needed")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    blocks = ids[: count * LENGTH].view(count, LENGTH)[order]
    return blocks[TEST_BLOCKS:], blocks[:TEST_BLOCKS]


@torch.no_grad()
def mean_loss(model: nn.Module, blocks: Tensor) -> float:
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
    parser.add_argument("old", type=Path, help="UTF-8 text in the language to keep")
    parser.add_argument("new", type=Path, help="UTF-8 text in the language to learn")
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
        help="use bfloat16 weights with 16-bit state, or with 8-bit state for `--compact 8bit`",
    )
    args = parser.parse_args()

    disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    (old, old_test), (new, new_test) = (read_blocks(p, tokenizer) for p in (args.old, args.new))

    def pretrained() -> nn.Module:
        dtype = torch.bfloat16 if args.compact else torch.float32
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        return model.to("cuda" if torch.cuda.is_available() else "cpu")

    def print_losses(label: str, model: nn.Module) -> None:
        old_loss, new_loss = mean_loss(model, old_test), mean_loss(model, new_test)
        print(f"{label:26}{old_loss:9.2f}{new_loss:10.2f}", flush=True)

    model = pretrained()
    print(f"{'':26} old loss  new loss")
    print_losses("before", model)
    importance = lk.ewc(
        model, old.split(BATCH), forward=lk.causal_lm, max_samples=IMPORTANCE_SAMPLES
    )
    for lr, strength, seed in product(args.lr, args.strength, args.seed):
        model = pretrained()
        penalty = lk.Penalty(model, strength, compact=args.compact)
        penalty.consolidate(importance)
        optimizer = lk.AdamW(model.parameters(), lr, penalty=penalty, compact=args.compact)
        fine_tune(model, optimizer, new, args.steps, seed)
        print_losses(f"lr {lr:g}, strength {strength:g}", model)


if __name__ == "__main__":
    main()
