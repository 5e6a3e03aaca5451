"""Memory of protected AdamW with low-rank terms and 8-bit state, at Llama-7B's width.

    python -m bench low_rank_memory --blocks 4

The model has random bfloat16 weights, Llama-7B's vocabulary and a few of its 32 blocks. It takes
steps on 32 tokens. Peaks are of the tensors that torch allocates, which leaves out the 4 MB that
the CPU's kernel takes for each thread. "In pieces" is the step that a GPU takes, with a GPU's size
of pieces, on whatever device is chosen. `--rounds` has no effect.
"""

from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import lifelong_kernels as lk
from lifelong_kernels.optim import low_rank_step, projections

from ..common import machine, options
from ..common.report import Report

BLOCKS = 32


def main(argv: list[str]) -> None:
    parser = options.timing_parser(__name__, __doc__, rounds=1)
    parser.add_argument("--blocks", type=int, default=4, help="(default: %(default)s)")
    args = parser.parse_args(argv)
    report, config = Report(args.csv, args.device), LlamaConfig(num_hidden_layers=args.blocks)
    with args.device:
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.randint(config.vocab_size, (2, 16))
    weights, penalty = model.num_parameters(), lk.Penalty(model, 1.0, compact="8bit")
    optimizer = lk.AdamW(model.parameters(), 1e-5, penalty=penalty, compact="8bit")

    def add(measure: str, mb: float) -> None:
        report.add(measure=measure, mb=mb, bytes_a_weight=mb * 1e6 / weights)

    def peak(action: Any) -> float:
        return machine.peak_megabytes(action, args.device)

    def backward() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()

    def train() -> None:
        for _ in range(2):
            backward()
            optimizer.step()
            optimizer.zero_grad()

    add("the weights", weights_mb := 2 * weights / 1e6)
    estimating = peak(lambda: penalty.consolidate(lk.kronecker(model, [ids], forward=lk.causal_lm)))
    add("estimating and consolidating, peak", weights_mb + estimating)
    sizes = {
        name: sum(tensor.nbytes for tensor in term["tensors"].values()) / 1e6
        for name, term in penalty.state_dict()["low_rank"].items()
    }
    add("the terms", terms_mb := sum(sizes.values()))
    block_mb = sum(size for name, size in sizes.items() if ".layers.0." in name)
    whole_mb = terms_mb + (BLOCKS - args.blocks) * block_mb
    report.add(measure=f"the terms of {BLOCKS} blocks", mb=whole_mb, bytes_a_weight=None)

    add("training, peak", weights_mb + terms_mb + peak(train))
    backward()
    add("a step's scratch", peak(optimizer.step))
    with (
        mock.patch.object(low_rank_step, "has_kernel", lambda _: False),
        mock.patch.multiple(
            projections, has_kernel=lambda _: False, CPU_PIECE=projections.GPU_PIECE
        ),
    ):
        add("a step's scratch, in pieces", peak(optimizer.step))
    optimizer.zero_grad()
    optimizer.state.clear()
    with optimizer.step_in_backward():
        add("training in backward, peak", weights_mb + terms_mb + peak(train))
