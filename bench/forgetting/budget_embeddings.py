"""Forgetting of a sentence-embedding model under `protect` with the Gaussian likelihood.

    python -m bench budget_embeddings

all-MiniLM-L6-v2, which knows English, learns to match the first half of a German quotation with
its second half. The old data are English quotations. "Shrunk" is the unprotected model, moved
toward the original until it is within the budget.

Columns:
  kl          the KL on English quotations that no run has seen
  neighbours  the share of those quotations' 10 nearest neighbours that are still the same
  english     the share of their first halves whose nearest second half is the right one
  german      that share for German quotations that no run has seen

The quotations are from Debian's packages fortunes and fortunes-de, and the model is downloaded.
"""

import random
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

import lifelong_kernels as lk
from lifelong_kernels.huggingface import protect

from ..common import options, texts
from ..common.report import Report

MODEL, LENGTH, BATCH, STEPS, LR = "sentence-transformers/all-MiniLM-L6-v2", 24, 32, 200, 2e-4
ENGLISH_FILES = ("cookie", "people", "science", "wisdom", "work", "politics")
TEST_QUOTATIONS, OLD_QUOTATIONS, BUDGETS, SHARPNESS = 500, 768, (0.01, 0.03), 20
Pair = tuple[str, str]


def halves(*paths: Path) -> list[Pair]:
    """Each quotation of 12 to 40 words as two halves, without its source, in a fixed order."""
    quotations = (q for path in paths for q in path.read_text("utf-8-sig").split("\n%\n"))
    lists = sorted({tuple(quotation.partition("--")[0].split()) for quotation in quotations})
    cuts = ((words, len(words) // 2) for words in lists if 12 <= len(words) <= 40)
    pairs = [(" ".join(words[:cut]), " ".join(words[cut:])) for words, cut in cuts]
    return random.Random(0).sample(pairs, len(pairs))


def embed(model: Any, batch: Any) -> Tensor:
    """The mean of each text's token states, normalized, as the model was trained to give it."""
    mask = batch["attention_mask"]
    states = model(input_ids=batch["input_ids"], attention_mask=mask).last_hidden_state
    return F.normalize((states * mask[..., None]).sum(1), dim=1)


class ContrastiveTrainer(Trainer):
    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        first, second = embed(model, inputs).chunk(2)
        return F.cross_entropy(
            SHARPNESS * first @ second.T, torch.arange(len(first)).to(first.device)
        )


def main(argv: list[str]) -> None:
    parser = options.Parser(__name__, __doc__)
    parser.add_csv()
    parser.add_fortunes()
    args = parser.parse_args(argv)
    tokenizer, report = AutoTokenizer.from_pretrained(MODEL), Report(args.csv)
    english = halves(*(args.fortunes / name for name in ENGLISH_FILES))
    german = halves(args.fortunes / texts.GERMAN)

    def collate(pairs: list[Pair]) -> Any:
        """All first halves, and then all second halves."""
        rows = [pair[half] for half in (0, 1) for pair in pairs]
        return tokenizer(
            rows, padding=True, truncation=True, max_length=LENGTH, return_tensors="pt"
        )

    english_test, german_test = (collate(pairs[:TEST_QUOTATIONS]) for pairs in (english, german))
    old_data = english[TEST_QUOTATIONS:][:OLD_QUOTATIONS]

    def load() -> Any:
        return AutoModel.from_pretrained(MODEL, add_pooling_layer=False)

    def train(model: Any, budget: float | None) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            settings: Any = {"max_steps": STEPS, "learning_rate": LR, "save_strategy": "no"}
            settings |= {"per_device_train_batch_size": BATCH, "remove_unused_columns": False}
            arguments = TrainingArguments(folder, disable_tqdm=True, use_cpu=True, **settings)
            trainer = ContrastiveTrainer(model, arguments, collate, german[TEST_QUOTATIONS:])
            trainer.remove_callback(PrinterCallback)
            if budget:
                protect(trainer, old_data, budget=budget, forward=embed, likelihood="gaussian")
            trainer.train()
        return model

    def neighbours(vectors: Tensor) -> Tensor:
        return (vectors @ vectors.T).fill_diagonal_(-1).topk(10).indices

    def matched(vectors: Tensor) -> float:
        first, second = vectors.chunk(2)
        return ((first @ second.T).argmax(1) == torch.arange(len(first))).float().mean().item()

    @torch.no_grad()
    def score(run: str, budget: float | None, model: Any) -> None:
        vectors = embed(model.eval(), english_test)
        kl = (vectors - original).square().sum(1).mean() / 2 / original.var(0).sum()
        kept = (neighbours(vectors)[..., None] == neighbours(original)[:, None]).any(-1)
        scores = {"english": matched(vectors), "german": matched(embed(model, german_test))}
        report.add(
            run=run, budget=budget, kl=kl.item(), neighbours=kept.float().mean().item(), **scores
        )

    model = load()
    original = embed(model, english_test).detach()
    score("original", None, model)
    reading: Any = {"forward": embed, "likelihood": "gaussian"}
    bound = lk.Budget(lk.Penalty(model, 0), [collate(old_data[:384])], kl=max(BUDGETS), **reading)
    score("unprotected", None, train(model, None))
    for budget in sorted(BUDGETS, reverse=True):
        bound.kl = budget
        bound.enforce()
        score("shrunk", budget, model)
        score("protected", budget, train(load(), budget))
