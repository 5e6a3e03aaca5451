"""What a Budget adds to a run of 1,000 steps, and the penalty's other calls beside plain PyTorch.

The budget has the data of 2, 4 or 8 training steps, in 8 batches. The reference counts too.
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

from ..common import report
from ..common.models import Logits, mlp
from ..common.problem import Problem
from ..common.shapes import shapes_of

STEPS = 1000
Case = tuple[str, Action, Action]  # a name, ours, and the peer


def llama(words: int, width: int) -> nn.Module:
    sizes: Any = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    return Logits(LlamaForCausalLM(LlamaConfig(vocab_size=words, num_hidden_layers=4, **sizes)))


# A model, and a batch for it.
MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[], Tensor]]] = {
    "MLP, 0.1 M weights": (partial(mlp, 784, 128, 10), partial(torch.randn, 128, 784)),
    "MLP, 1.5 M": (partial(mlp, 784, 1024, 512, 256, 10), partial(torch.randn, 128, 784)),
    "Llama, 7.5 M": (partial(llama, 8000, 256), partial(torch.randint, 8000, (4, 64))),
}
WIDE = partial(llama, 150_000, 64), partial(torch.randint, 150_000, (4, 128))


def called(model: nn.Module, batch: Tensor) -> Tensor:
    return model(batch)


def added_share(model: nn.Module, draw: Callable[[], Tensor], size: int) -> float:
    """Of the time that the steps take. Nothing waits for a GPU, so it is for the CPU."""
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1.0)
    optimizer = lk.AdamW(model.parameters(), 1e-3, penalty=penalty)
    learnt = [draw() for _ in range(8)]
    held_out = torch.cat([draw() for _ in range(size)]).chunk(8)
    model(learnt[0])
    start = perf_counter()
    budget = lk.Budget(penalty, held_out, kl=0.1, forward=called)
    added, steps = perf_counter() - start, 0.0
    for step in range(STEPS):
        start = perf_counter()
        logits = model(learnt[step % 8]).flatten(0, -2)
        F.cross_entropy(logits, torch.arange(len(logits)) % 3).backward()
        optimizer.step()
        optimizer.zero_grad()
        middle = perf_counter()
        budget.step()
        steps, added = steps + middle - start, added + perf_counter() - middle
    return added / steps


def budget_cases(model: nn.Module, draw: Callable[[], Tensor]) -> Iterator[Case]:
    """The peer keeps every log-probability."""
    batches = [draw() for _ in range(8)]
    make = partial(lk.Budget, lk.Penalty(model, 1.0), batches, kl=None, forward=called)

    @torch.no_grad()
    def predictions() -> list[Tensor]:
        return [model(batch).log_softmax(-1) for batch in batches]

    def measure() -> None:
        for now, then in zip(predictions(), reference, strict=True):
            F.kl_div(now, then, log_target=True, reduction="sum").item()

    budget, reference = make(), predictions()
    kept = sum(own["expected"].nbytes for (own,) in budget.state_dict()["reference"]["entries"])
    whole = sum(tensor.nbytes for tensor in reference)
    print(f"The reference takes {kept / 1e6:.1f} MB, and the peer's {whole / 1e6:.1f}")
    yield "Budget()", make, predictions
    yield "measure", budget.measure, measure


def penalty_cases(problem: Problem, folder: Path) -> Iterator[Case]:
    """The peers check nothing."""
    penalty, named = problem.penalty(), {str(i): b for i, b in enumerate(problem.importances)}
    tensors = named | {f"anchor {i}": anchor for i, anchor in enumerate(problem.anchors)}

    def load() -> None:
        for name, tensor in load_file(folder / "peer").items():
            tensors[name].copy_(tensor)

    def floored() -> None:
        total = torch.stack([b.sum() for b in named.values()]).sum()
        floor = 0.05 * total.item() / sum(b.numel() for b in named.values())
        penalty.consolidate(
            dict(zip(named, torch._foreach_add([*named.values()], floor), strict=True))
        )

    yield (
        "save",
        partial(penalty.save, folder / "own"),
        partial(save_file, tensors, folder / "peer"),
    )
    yield "load", partial(penalty.load, folder / "own"), load
    yield "floor", partial(penalty.consolidate, named, floor=0.05), floored


def main(argv: list[str]) -> None:
    args = report.parser(__doc__, "budget_cost", rounds=7).parse_args(argv)
    cpu = torch.device("cpu")
    out = report.Report(args.csv, cpu)

    def compare(case: str, calls: Iterator[Case]) -> None:
        for name, ours, peer in calls:
            own, other = interleaved({"ours": ours, "peer": peer}, cpu, args.rounds).values()
            out.add(
                case=case,
                call=name,
                ms=own.total,
                peer_ms=other.total,
                **report.columns(ratio(other, own)),
                added_share="",
            )

    def add_share(case: str, model: nn.Module, draw: Callable[[], Tensor], size: int) -> None:
        blank = dict.fromkeys(("ms", "peer_ms", "ratio", "low", "high"), "")
        share = added_share(model, draw, size)
        out.add(case=case, call=f"step, data of {size}", **blank, added_share=share)

    for name, (make, draw) in (MODELS | {"Llama, 150,000 words": WIDE}).items():
        compare(name, budget_cases(make(), draw))
        for size in (2, 4, 8) if name in MODELS else ():
            add_share(name, make(), draw, size)
    add_share(
        "Llama, 7.5 M, 1,024 tokens", llama(8000, 256), partial(torch.randint, 8000, (16, 64)), 2
    )
    for shapes in ("1x1000", "500x1000", "30x1000003"):
        with tempfile.TemporaryDirectory() as folder:
            compare(shapes, penalty_cases(Problem(shapes_of(shapes), cpu), Path(folder)))
