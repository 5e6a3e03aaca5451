"""Peak memory of training with a penalty, with 32-, 16- and 8-bit state.

    python -m bench storage_memory

A bfloat16 model of distilgpt2's shape takes two steps of AdamW on 32 tokens. Its weights are
random, which affects no size. The last two rows step in backward, with and without tied embeddings.
`activations_mb` is the peak of a forward pass alone. `--rounds` has no effect.
"""

from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import lifelong_kernels as lk

from ..common import machine, options
from ..common.problem import Compact
from ..common.report import Report

# compact, whether to step in backward, and whether the embeddings are tied
CASES: list[tuple[Compact, bool, bool]] = [
    (False, False, True),
    (True, False, True),
    ("8bit", False, True),
    ("8bit", True, True),
    ("8bit", True, False),
]


def measure(
    compact: Compact, in_backward: bool, tied: bool, device: torch.device
) -> dict[str, float]:
    ids = torch.randint(1000, (1, 32), device=device)
    model: Any = None
    backward_hooks: Any = None

    def train() -> None:
        """Creates the model too, so that the weights count toward the peak."""
        nonlocal model, backward_hooks
        with device:
            config = GPT2Config(n_layer=6, tie_word_embeddings=tied)
            model = GPT2LMHeadModel._from_config(config, dtype=torch.bfloat16)
        penalty = lk.Penalty(model, 1.0, compact=compact)
        penalty.consolidate(0.1)
        optimizer = lk.AdamW(model.parameters(), penalty=penalty, compact=compact)
        if in_backward:
            backward_hooks = optimizer.step_in_backward()
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    peak = machine.peak_megabytes(train, device)
    if in_backward:
        backward_hooks.remove()
    return {
        "million_weights": model.num_parameters() / 1e6,
        "peak_mb": peak,
        "activations_mb": machine.peak_megabytes(lambda: model(ids, labels=ids), device),
        "largest_gradient_mb": max(param.nbytes for param in model.parameters()) / 1e6,
    }


def main(argv: list[str]) -> None:
    args = options.timing_parser(__name__, __doc__, rounds=1).parse_args(argv)
    report = Report(args.csv, args.device)
    for compact, in_backward, tied in CASES:
        sizes = measure(compact, in_backward, tied, args.device)
        report.add(compact=compact, in_backward=in_backward, tied=tied, **sizes)
