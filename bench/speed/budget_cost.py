"""Time that a Budget adds to training, and the time of its calls and of a penalty's file.

    python -m bench budget_cost

`added_share` is the time of the budget's steps under `protect`, over that of the training steps.
It includes each shrinking during the run, but neither the set-up nor the last `enforce`. `every`
is the interval that `protect` chose, and `kl` the final KL, for a budget of 0.1.

The other rows compare one call with plain PyTorch or safetensors. `ratio` is the peer's time over
ours, and `low` and `high` are its 95% interval. Everything runs on the CPU, whatever `--device` is.
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import lifelong_kernels as lk
from lifelong_kernels.huggingface import protect
from lifelong_kernels.timing import Action, interleaved, ratio

from ..common import options
from ..common.models import Logits, mlp
from ..common.problem import Problem
from ..common.report import Report, ratio_columns
from ..common.shapes import shapes_of

LENGTH, STEPS = 128, {512: 200, 8192: 60}  # a text's tokens, and the steps for each step size
COLUMNS = ["case", "call", "ms", "peer_ms", "ratio", "low", "high"]
COLUMNS += ["added_share", "every", "shrinks", "kl"]
Case = tuple[str, Action, Action]  # a name, ours, and the peer


def llama(vocabulary: int, width: int) -> nn.Module:
    sizes: Any = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_hidden_layers=4, **sizes))


# For each name, functions that return a new model and a random batch.
MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[], Tensor]]] = {
    "MLP, 0.1 M weights": (partial(mlp, 784, 128, 10), partial(torch.randn, 128, 784)),
    "MLP, 1.5 M": (partial(mlp, 784, 1024, 512, 256, 10), partial(torch.randn, 128, 784)),
    "Llama, 7.5 M": (lambda: Logits(llama(8000, 256)), partial(torch.randint, 8000, (4, 64))),
    "Llama, 150,000 words": (
        lambda: Logits(llama(150_000, 64)),
        partial(torch.randint, 150_000, (4, 128)),
    ),
}


def forward(model: nn.Module, batch: Tensor) -> Tensor:
    return model(batch)


class Stopwatch(TrainerCallback):
    """Stands in for `protect`'s callback, and adds up its time and that of the training steps."""

    def __init__(self, protection: Any) -> None:
        self.training = self.budget = self._started = 0.0
        self._protection = protection

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._protection.on_train_begin(*args, **kwargs)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._started = perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.training += (middle := perf_counter()) - self._started
        self._protection.on_step_end(*args, **kwargs)
        self.budget += perf_counter() - middle


def protected_run(tokens: int, lora: bool, steps: int, folder: str) -> dict[str, Any]:
    """Trains under `protect`. The clock is read without a wait, so this holds only on the CPU."""
    torch.manual_seed(0)
    model: Any = llama(8000, 256)
    if lora:
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    texts = torch.randint(1000, (steps * tokens // LENGTH, LENGTH))  # an eighth of the words
    settings: Any = {"max_steps": steps, "per_device_train_batch_size": tokens // LENGTH}
    settings |= {"learning_rate": 1e-3 if lora else 1e-4, "save_strategy": "no", "use_cpu": True}
    arguments = TrainingArguments(folder, disable_tqdm=True, **settings)
    trainer: Any = Trainer(model, arguments, None, [{"input_ids": t, "labels": t} for t in texts])
    protect(trainer, samples=64)  # as many held-out texts as by default, and fewer for the estimate
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(clock := Stopwatch(trainer.pop_callback(trainer.protection)))
    kl = trainer.train().metrics["protect/kl"]
    budget = trainer.protection.budget
    share = clock.budget / clock.training
    return {"added_share": share, "every": budget.every, "shrinks": budget.shrinks, "kl": kl}


def budget_cases(
    model: nn.Module, make_batch: Callable[[], Tensor], folder: Path
) -> Iterator[Case]:
    """Creating a budget, measuring and saving. The peer stores every log-probability."""
    batches = [make_batch() for _ in range(8)]
    make_budget = partial(lk.Budget, lk.Penalty(model, 1.0), batches, kl=0.1, forward=forward)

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
    yield (
        "budget.save",
        partial(budget.save, folder / "ours"),
        partial(torch.save, budget.state_dict(), folder / "peer"),
    )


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

    def add(**cells: Any) -> None:
        report.add(**dict.fromkeys(COLUMNS) | cells)

    def compare(case: str, calls: Iterator[Case]) -> None:
        for call, ours, peer in calls:
            times = interleaved({"ours": ours, "peer": peer}, cpu, args.rounds)
            columns = ratio_columns(ratio(times["peer"], times["ours"]))
            add(
                case=case, call=call, ms=times["ours"].total, peer_ms=times["peer"].total, **columns
            )

    with tempfile.TemporaryDirectory() as folder:
        for (tokens, steps), lora in product(STEPS.items(), (False, True)):
            case = f"Llama, 7.5 M{', LoRA' * lora}"
            add(
                case=case,
                call=f"{steps} steps of {tokens} tokens",
                **protected_run(tokens, lora, steps, folder),
            )
        for name, (make_model, make_batch) in MODELS.items():
            compare(name, budget_cases(make_model(), make_batch, Path(folder)))
        for shapes in ("1x1000", "500x1000", "30x1000003"):
            compare(shapes, penalty_cases(Problem(shapes_of(shapes), cpu), Path(folder)))
