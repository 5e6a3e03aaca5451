"""Forgetting of a language model under a budget, against fixed strengths.

    python -m bench budget_lm --seeds 0

All weights of distilgpt2 learn German, protected by EWC. After each run with a budget, fixed
strengths are tried until two of them bracket that run's KL. Seed 0 also runs with other budgets,
and unprotected.

Columns:
  strength, last_strength  the penalty's strength at the start and at the end
  kl                       the KL on generated texts that neither EWC nor the budget has seen
  english_kl               the KL on real English
  peak_kl                  the highest KL in the budget's history

The texts are from Debian's packages fortunes and fortunes-de, and the model is downloaded.
"""

import copy
from functools import cache
from math import log
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lifelong_kernels as lk

from ..common import options, texts
from ..common.report import Report

MODEL, LENGTH, BATCH, STEPS, LR = "distilbert/distilgpt2", 64, 2, 200, 2e-4
IMPORTANCE_TEXTS, BUDGET_TEXTS, TEST_TEXTS = 128, 32, 48
BUDGET, OTHER_BUDGETS = 0.1, (0.03, 0.3)
INITIAL_STRENGTHS = (1.0, 1e-6, 1e6)  # one for each seed; the budget must recover from any


class Score(NamedTuple):
    kl: float
    english_kl: float
    german_loss: float


class Experiment:
    """The model, data and importance that all runs share. `run` remembers its results."""

    def __init__(self, fortunes: Path, report: Report) -> None:
        self.report, self.run = report, cache(self._run)
        self.base: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        english = texts.token_blocks(fortunes / texts.ENGLISH, tokenizer, LENGTH)
        german = texts.token_blocks(fortunes / texts.GERMAN, tokenizer, LENGTH)
        self.english_test = english[:TEST_TEXTS].split(8)
        self.german_test, self.german_train = german[:TEST_TEXTS].split(8), german[TEST_TEXTS:]
        torch.manual_seed(0)
        importance_batches, self.budget_batches, self.generated_test = (
            texts.generate(self.base, count, LENGTH, batch_size=4)
            for count in (IMPORTANCE_TEXTS, BUDGET_TEXTS, TEST_TEXTS)
        )
        self.importance = lk.ewc(self.base, importance_batches, forward=lk.causal_lm)

    def _run(self, kl: float | None, strength: float, seed: int) -> Score:
        """Trains a copy of the model with a budget of `kl`, or with a fixed strength for None."""
        model = copy.deepcopy(self.base).train()
        penalty = lk.Penalty(model, strength)
        penalty.consolidate(self.importance, floor=0.05)
        optimizer = lk.AdamW(model.parameters(), LR, weight_decay=0, penalty=penalty)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)  # Trainer's default
        generated_meter, english_meter = (  # with kl=None, a Budget only measures
            lk.Budget(penalty, batches, kl=None, forward=lk.causal_lm)
            for batches in (self.generated_test, self.english_test)
        )
        budget = None
        if kl:
            budget = lk.Budget(penalty, self.budget_batches, kl=kl, forward=lk.causal_lm)
        torch.manual_seed(seed)
        order = torch.randperm(len(self.german_train))[: STEPS * BATCH]
        for ids in self.german_train[order].split(BATCH):
            model(ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if budget:
                budget.step()
        german_loss = texts.mean_loss(model.eval(), self.german_test)
        score = Score(generated_meter.measure(), english_meter.measure(), german_loss)
        self.report.add(
            budget=kl,
            strength=strength,
            seed=seed,
            **score._asdict(),
            last_strength=penalty.strength,
            peak_kl=max(row.kl for row in budget.history) if budget else None,
        )
        return score

    def fixed_strength_loss(self, kl: float, seed: int) -> float:
        """Returns the German loss at `kl`, interpolated between strengths a factor of 3 apart."""
        exponent = 0
        while True:
            weak, strong = (self.run(None, 15.0 * 3**n, seed) for n in (exponent, exponent + 1))
            if strong.kl <= kl <= weak.kl:
                fraction = log(kl / weak.kl) / log(strong.kl / weak.kl)
                return weak.german_loss + fraction * (strong.german_loss - weak.german_loss)
            exponent += 1 if kl < strong.kl else -1


def main(argv: list[str]) -> None:
    parser = options.Parser(__name__, __doc__)
    parser.add_csv()
    parser.add_fortunes()
    seeds = range(len(INITIAL_STRENGTHS))
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=seeds, choices=seeds, help="(default: all)"
    )
    args = parser.parse_args(argv)
    experiment = Experiment(args.fortunes, Report(args.csv))
    for seed in args.seeds:
        score = experiment.run(BUDGET, INITIAL_STRENGTHS[seed], seed)
        fixed = experiment.fixed_strength_loss(score.kl, seed)
        print(f"Seed {seed}: German loss {score.german_loss:.3f}; {fixed:.3f} at a fixed strength")
        if seed == 0:
            for kl in OTHER_BUDGETS:
                experiment.run(kl, 1.0, seed)
            experiment.run(None, 0.0, seed)
