"""Time that a Budget adds to training, and of a penalty's save, load and floor.

    python -m bench budget_cost

`added_share` is the budget's time over that of 1,000 training steps, creating the budget included.
The budget's held-out data is as large as the data of 2, 4 or 8 steps, and comes in 8 batches.

The other rows compare one call with plain PyTorch or safetensors. `ratio` is the peer's time over
ours, and `low` and `high` are its 95% interval. Everything runs on the CPU, whatever `--device` is.
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import lifelong_kernels as lk
from lifelong_kernels.timing import Action, interleaved, ratio

from ..common import options
from ..common.models import Logits, mlp
from ..common.problem import Problem
from ..common.report import Report, ratio_columns
from ..common.shapes import shapes_of

STEPS = 1000
Case = tuple[str, Action, Action]  # a name, ours, and the peer


def llama(vocabulary: int, width: int) -> nn.Module:
    sizes: Any = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    return Logits(
        LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_hidden_layers=4, **sizes))
    )


# For each name, functions that return a new model and a random batch.
MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[], Tensor]]] = {
    "MLP, 0.1 M weights": (partial(mlp, 784, 128, 10), partial(torch.randn, 128, 784)),
    "MLP, 1.5 M": (partial(mlp, 784, 1024, 512, 256, 10), partial(torch.randn, 128, 784)),
    "Llama, 7.5 M": (partial(llama, 8000, 256), partial(torch.randint, 8000, (4, 64))),
}
LARGE_VOCABULARY = partial(llama, 150_000, 64), partial(torch.randint, 150_000, (4, 128))


def forward(model: nn.Module, batch: Tensor) -> Tensor:
    return model(batch)


def added_share(model: nn.Module, make_batch: Callable[[], Tensor], held_out_steps: int) -> float:
    """Returns the budget's time over the training steps' time.

    The clock is read without host synchronization, so the result holds only on the CPU.
    """
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1.0)
    optimizer = lk.AdamW(model.parameters(), 1e-3, penalty=penalty)
    training_batches = [make_batch() for _ in range(8)]
    held_out = torch.cat([make_batch() for _ in range(held_out_steps)]).chunk(8)
    model(training_batches[0])
    start = perf_counter()
    budget = lk.Budget(penalty, held_out, kl=0.1, forward=forward)
    budget_seconds, training_seconds = perf_counter() - start, 0.0
    for step in range(STEPS):
        start = perf_counter()
        logits = model(training_batches[step % 8]).flatten(0, -2)
        F.cross_entropy(logits, torch.arange(len(logits)) % 3).backward()
        optimizer.step()
        optimizer.zero_grad()
        middle = perf_counter()
        budget.step()
        budget_seconds += perf_counter() - middle
        training_seconds += middle - start
    return budget_seconds / training_seconds


def budget_cases(model: nn.Module, make_batch: Callable[[], Tensor]) -> Iterator[Case]:
    """Creating a budget and measuring the KL. The peer stores every log-probability."""
    batches = [make_batch() for _ in range(8)]
    make_budget = partial(lk.Budget, lk.Penalty(model, 1.0), batches, kl=None, forward=forward)

    @torch.no_grad()
    def predictions() -> list[Tensor]:
        return [model(batch).log_softmax(-1) for batch in batches]

    def measure() -> None:
        for current, original in zip(predictions(), reference, strict=True):
            F.kl_div(current, original, log_target=True, reduction="sum").item()

    budget, reference = make_budget(), predictions()
    entries = budget.state_dict()["reference"]["entries"]
    our_mb = sum(entry["expected"].nbytes for (entry,) in entries) / 1e6
    peer_mb = sum(tensor.nbytes for tensor in reference) / 1e6
    print(f"The reference predictions take {our_mb:.1f} MB, and the peer's {peer_mb:.1f} MB")
    yield "Budget()", make_budget, predictions
    yield "measure", budget.measure, measure


def penalty_cases(problem: Problem, folder: Path) -> Iterator[Case]:
    """Saving, loading and `consolidate` with a floor. The peers validate nothing."""
    penalty, importances = problem.penalty(), problem.named_importances
    tensors = importances | {f"anchor {i}": anchor for i, anchor in enumerate(problem.anchors)}

    def load() -> None:
        for name, tensor in load_file(folder / "peer").items():
            tensors[name].copy_(tensor)

    def consolidate_with_floor() -> None:
        total = torch.stack([b.sum() for b in importances.values()]).sum()
        floor = 0.05 * total.item() / sum(b.numel() for b in importances.values())
        penalty.consolidate(
            dict(zip(importances, torch._foreach_add([*importances.values()], floor), strict=True))
        )

    yield (
        "save",
        partial(penalty.save, folder / "ours"),
        partial(save_file, tensors, folder / "peer"),
    )
    yield "load", partial(penalty.load, folder / "ours"), load
    yield "floor", partial(penalty.consolidate, importances, floor=0.05), consolidate_with_floor


def main(argv: list[str]) -> None:
    parser = options.timing_parser(__name__, __doc__, rounds=7)
    args = parser.parse_args(argv)
    cpu = torch.device("cpu")
    report = Report(args.csv, cpu)

    def compare(case: str, calls: Iterator[Case]) -> None:
        for call, ours, peer in calls:
            times = interleaved({"ours": ours, "peer": peer}, cpu, args.rounds)
            report.add(
                case=case,
                call=call,
                ms=times["ours"].total,
                peer_ms=times["peer"].total,
                **ratio_columns(ratio(times["peer"], times["ours"])),
                added_share=None,
            )

    def train(
        case: str, model: nn.Module, make_batch: Callable[[], Tensor], held_out_steps: int
    ) -> None:
        report.add(
            case=case,
            call=f"step, data of {held_out_steps}",
            **dict.fromkeys(("ms", "peer_ms", "ratio", "low", "high")),
            added_share=added_share(model, make_batch, held_out_steps),
        )

    for name, (make_model, make_batch) in MODELS.items():
        compare(name, budget_cases(make_model(), make_batch))
        for held_out_steps in (2, 4, 8):
            train(name, make_model(), make_batch, held_out_steps)
    make_model, make_batch = LARGE_VOCABULARY
    compare("Llama, 150,000 words", budget_cases(make_model(), make_batch))
    make_batch = partial(torch.randint, 8000, (16, 64))
    train("Llama, 7.5 M, 1,024 tokens", llama(8000, 256), make_batch, 2)
    for shapes in ("1x1000", "500x1000", "30x1000003"):
        with tempfile.TemporaryDirectory() as folder:
            compare(shapes, penalty_cases(Problem(shapes_of(shapes), cpu), Path(folder)))
