"""How closely a budget is held on distilgpt2, and what it learns beside two peers.

    python -m bench budget_lm --seed 0

All weights learn German, protected by EWC on texts that the model has written. A step measures one
probe of 256 tokens, and `sparse` does so at every third step.
The German is from Debian's package fortunes-de, and the model is downloaded.
"""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lifelong_kernels as lk

from ..common import budget_runs, options, texts
from ..common.budget_runs import Problem
from ..common.report import Report

MODEL, LENGTH, BATCH, STEPS, CALM_STEPS, LR = "distilbert/distilgpt2", 64, 2, 200, 100, 2e-4
IMPORTANCE_TEXTS, BUDGET_TEXTS, TEST_TEXTS, PROBES = 128, 32, 48, 8


def problem(fortunes: Path, seed: int) -> Problem:
    def written(count: int, batch_size: int = 4) -> list[dict[str, torch.Tensor]]:
        return texts.generate(model, count, LENGTH, batch_size)

    def labelled(rows: torch.Tensor, batch_size: int) -> list[dict[str, torch.Tensor]]:
        return [{"input_ids": ids, "labels": ids} for ids in rows.split(batch_size)]

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    test, training = texts.token_blocks(fortunes / texts.GERMAN, tokenizer, LENGTH).tensor_split(
        [TEST_TEXTS]
    )
    torch.manual_seed(seed)
    return Problem(
        model,
        lk.ewc(model, written(IMPORTANCE_TEXTS), forward=lk.causal_lm),
        held_out=written(BUDGET_TEXTS),
        unseen=written(TEST_TEXTS),
        old_like=written(CALM_STEPS * BATCH, BATCH),
        new=labelled(training[torch.randperm(len(training))[: STEPS * BATCH]], BATCH),
        test=labelled(test, 8),
        loss=lambda model, batch: model(**batch, use_cache=False).loss,
        lr=LR,
        budget=0.1,
        strength=15.0,
        reading={"forward": lk.causal_lm},
        dense={"every": 1, "probes": PROBES},
        sparse={"every": 3, "probes": PROBES},
        watch_every=5,
        fixed_runs=2,
    )


def main(argv: list[str]) -> None:
    parser = options.Parser(__name__, f"{__doc__}{budget_runs.DESCRIPTION}")
    parser.add_csv()
    parser.add_fortunes()
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    args = parser.parse_args(argv)
    report = Report(args.csv)
    for row in budget_runs.all_runs(problem(args.fortunes, args.seed), args.seed):
        report.add(seed=args.seed, **row)
