"""distilgpt2 learns German in full, under a budget and under fixed strengths.

Fixed strengths are tried until two of them bracket the KL that the budget's run ended at.
"""

import argparse
import copy
from functools import cache
from math import log
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lifelong_kernels as lk

from ..common import texts
from ..common.report import Report

MODEL, LENGTH, BATCH, STEPS, LR = "distilbert/distilgpt2", 64, 2, 200, 2e-4
ESTIMATED, HELD_OUT, TESTED = 128, 32, 48  # texts
BUDGET, OTHER_BUDGETS = 0.1, (0.03, 0.3)
STARTS = (1.0, 1e-6, 1e6)  # the strength that each seed's penalty comes with


class Lab:
    def __init__(self, fortunes: Path, report: Report) -> None:
        self.report, self.run = report, cache(self._run)
        self.base: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.english = texts.blocks(fortunes / "cookie", tokenizer, LENGTH)[:TESTED].split(8)
        self.german = texts.blocks(fortunes / "de/zitate", tokenizer, LENGTH)
        torch.manual_seed(0)
        estimated, self.held_out, self.tested = (
            self._written(count) for count in (ESTIMATED, HELD_OUT, TESTED)
        )
        self.importance = lk.ewc(self.base, estimated, forward=lk.causal_lm)

    def _written(self, count: int) -> list[Any]:
        (batch,) = lk.generated_batches(
            self.base, samples=count, tokens=LENGTH - 1, batch_size=count
        )
        return [{key: rows[n : n + 4] for key, rows in batch.items()} for n in range(0, count, 4)]

    def _run(self, budget: float | None, strength: float, seed: int) -> dict[str, float]:
        """AdamW with Trainer's default schedule: a linear decay to zero."""
        model = copy.deepcopy(self.base).train()
        penalty = lk.Penalty(model, strength)
        penalty.consolidate(self.importance, floor=0.05)
        optimizer = lk.AdamW(model.parameters(), LR, weight_decay=0, penalty=penalty)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
        own, english = (
            lk.Budget(penalty, batches, kl=None, forward=lk.causal_lm)
            for batches in (self.tested, self.english)
        )
        control = budget and lk.Budget(penalty, self.held_out, kl=budget, forward=lk.causal_lm)
        torch.manual_seed(seed)
        learnt = self.german[TESTED:]
        for ids in learnt[torch.randperm(len(learnt))[: STEPS * BATCH]].split(BATCH):
            model(ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if control:
                control.step()
        with torch.no_grad():
            losses = [model.eval()(ids, labels=ids).loss for ids in self.german[:TESTED].split(8)]
        scores = {"kl": own.measure(), "english_kl": english.measure()}
        scores["german_loss"] = torch.stack(losses).mean().item()
        peak = max(row.kl for row in control.history) if control else ""
        settings = {"budget": budget or "", "strength": strength, "seed": seed}
        self.report.add(**settings, **scores, last_strength=penalty.strength, peak_kl=peak)
        return scores

    def fixed_loss(self, kl: float, seed: int) -> float:
        """At that KL, between two strengths that are a factor of 3 apart."""
        exponent = 0
        while True:
            weak, strong = (self.run(None, 15.0 * 3**n, seed) for n in (exponent, exponent + 1))
            if strong["kl"] <= kl <= weak["kl"]:
                share = log(kl / weak["kl"]) / log(strong["kl"] / weak["kl"])
                return weak["german_loss"] + share * (strong["german_loss"] - weak["german_loss"])
            exponent += 1 if kl < strong["kl"] else -1


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fortunes", type=Path, default=texts.FORTUNES)
    parser.add_argument("--csv", type=Path, default="results/budget_lm.csv")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(len(STARTS)))
    args = parser.parse_args(argv)
    lab = Lab(args.fortunes, Report(args.csv, torch.device("cpu")))
    for seed in args.seeds:
        scores = lab.run(BUDGET, STARTS[seed], seed)
        fixed = lab.fixed_loss(scores["kl"], seed)
        print(f"Seed {seed}: German loss {scores['german_loss']:.3f}, and {fixed:.3f} when fixed")
        if not seed:
            for budget in (*OTHER_BUDGETS, None):
                lab.run(budget, float(bool(budget)), seed)
