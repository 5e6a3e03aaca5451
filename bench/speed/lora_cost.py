"""What a Kronecker term costs: at Llama-7B's shapes, and in a real model's training step."""

from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

import lifelong_kernels as lk
from lifelong_kernels._compat import peft
from lifelong_kernels.timing import interleaved, ratio

from ..common import machine, report
from ..common.lora_training import add_dense_gradient

WIDTH, HIDDEN, BLOCKS, RANK, KEPT = 4096, 11008, 32, 16, 32
BLOCK = [(WIDTH, WIDTH)] * 4 + [(WIDTH, HIDDEN)] * 2 + [(HIDDEN, WIDTH)]


def llama_adapters(blocks: int, device: torch.device) -> tuple[Any, dict[str, Any]]:
    """The penalty never reads a base weight, so each is one number."""
    base = nn.ModuleList(nn.Linear(*shape, bias=False, device="meta") for shape in BLOCK * blocks)
    for layer, shape in zip(base, BLOCK * blocks, strict=True):
        layer.weight = nn.Parameter(torch.zeros((), device=device).expand(shape[::-1]))
    model = get_peft_model(base, LoraConfig(r=RANK, target_modules=r"\d+"))
    return model, dict(base.named_children())


def drawn(layer: Any, device: torch.device) -> dict[str, Tensor]:
    """Factors of the right size. Their values do not matter to the time."""
    widths = {"input": layer.in_features, "output": layer.out_features}
    tops = {f"{side}s": torch.randn(KEPT, n, device=device) / n for side, n in widths.items()}
    return tops | {f"{side}_diagonal": torch.rand(n, device=device) for side, n in widths.items()}


def protected(blocks: int, device: torch.device) -> tuple[lk.Penalty, dict[str, Any]]:
    model, layers = llama_adapters(blocks, device)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate({name: drawn(layer, device) for name, layer in layers.items()})
    for param in filter(lambda param: param.requires_grad, model.parameters()):
        param.grad = torch.zeros_like(param.data.normal_(std=0.01))
    return penalty, layers


def at_scale(args: Any, out: report.Report) -> None:
    penalty, _ = protected(BLOCKS, args.device)
    parts = (part for term in penalty.terms.values() for part in term.parts)
    kept = sum(tensor.nbytes for part in parts for tensor in part.tensors)
    out.add(measure="7B, MB kept", value=kept / 1e6, low="", high="")
    peak = machine.peak_megabytes(penalty.add_to_grads, args.device)
    out.add(measure="7B, MB more during a step", value=peak, low="", high="")
    time = interleaved({"": penalty.add_to_grads}, args.device, 3)[""]
    out.add(measure="7B, ms for the gradient", value=time.total, low="", high="")

    penalty, layers = protected(args.blocks, args.device)
    rows = [
        (
            *peft.active_adapters(layer, name)[0][1:],
            torch.rand(layer.out_features, layer.in_features, device=args.device),
        )
        for name, layer in layers.items()
    ]

    def dense() -> None:
        for up, down, scale, fisher in rows:
            add_dense_gradient(up, down, scale, fisher, 1.0)

    theirs, ours = interleaved(
        {"dense": dense, "lk": penalty.add_to_grads}, args.device, args.rounds
    ).values()
    out.add(measure=f"{args.blocks} blocks, dense over ours", **ratio(theirs, ours)._asdict())


def in_training(args: Any, out: report.Report) -> None:
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model: Any = get_peft_model(base, LoraConfig(r=RANK, target_modules="all-linear")).to(
        args.device
    )
    ids = torch.randint(1000, (4, 512), device=args.device)
    estimate = partial(lk.kronecker, model, [ids], forward=lk.causal_lm)
    penalty, found = lk.Penalty(model, 1.0), {}
    peak = machine.peak_megabytes(lambda: found.update(estimate()), args.device)
    penalty.consolidate(found)

    def passes() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()

    training = machine.peak_megabytes(passes, args.device)
    out.add(measure="estimating over training, peak", value=peak / training, low="", high="")
    # The difference of two whole steps would drown in their noise, so the parts are timed apart.
    optimizers = {
        "on": lk.AdamW(model.parameters(), 1e-5, penalty=penalty),
        "off": lk.AdamW(model.parameters(), 1e-5),
    }
    steps = {name: optimizer.step for name, optimizer in optimizers.items()}
    on, off, rest = interleaved({**steps, "passes": passes}, args.device, 6).values()
    added = on._replace(
        rounds=tuple(100 * (a - b) for a, b in zip(on.rounds, off.rounds, strict=True))
    )
    out.add(measure="percent added to a step", **ratio(added, rest)._asdict())


def main(argv: list[str]) -> None:
    parser = report.parser(__doc__, "lora_cost", rounds=7)
    parser.add_argument(
        "--blocks", type=int, default=8, help="the dense peer takes 0.8 GB for each"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args(argv)
    out = report.Report(args.csv, args.device)
    at_scale(args, out)
    in_training(args, out)
