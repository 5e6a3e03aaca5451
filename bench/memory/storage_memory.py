"""The peak of tensor memory while a bfloat16 distilgpt2 trains under AdamW with a penalty.

The weights are random, which changes no size. `activations` is the peak of a forward pass.
"""

from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import lifelong_kernels as lk

from ..common import machine, report


def measure(compact: Any, in_backward: bool, tied: bool, device: torch.device) -> dict[str, float]:
    ids, models = torch.randint(1000, (1, 32), device=device), list[Any]()

    def train() -> None:
        with device:
            config = GPT2Config(n_layer=6, tie_word_embeddings=tied)
            model = GPT2LMHeadModel._from_config(config, dtype=torch.bfloat16)
        models.append(model)
        penalty = lk.Penalty(model, 1.0, compact=compact)
        penalty.consolidate(0.1)
        optimizer = lk.AdamW(model.parameters(), penalty=penalty, compact=compact)
        if in_backward:
            models.append(optimizer.step_in_backward())
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    peak, model = machine.peak_megabytes(train, device), models[0]
    if in_backward:
        models[1].remove()
    return {
        "million_weights": model.num_parameters() / 1e6,
        "peak_mb": peak,
        "activations_mb": machine.peak_megabytes(lambda: model(ids, labels=ids), device),
        "largest_gradient_mb": max(param.nbytes for param in model.parameters()) / 1e6,
    }


def main(argv: list[str]) -> None:
    args = report.parser(__doc__, "storage_memory", rounds=1).parse_args(argv)
    out = report.Report(args.csv, args.device)
    cases = [(compact, False, True) for compact in (False, True, "8bit")]
    for compact, in_backward, tied in (*cases, ("8bit", True, True), ("8bit", True, False)):
        found = measure(compact, in_backward, tied, args.device)
        out.add(compact=str(compact), in_backward=str(in_backward), tied=str(tied), **found)
