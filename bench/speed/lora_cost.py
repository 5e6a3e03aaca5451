"""Time and memory of a Kronecker penalty on LoRA, against a dense diagonal penalty.

    python -m bench lora_cost

The first rows use the layer shapes of Llama-7B, with random curvature. The peer is a diagonal
Fisher on the full product B @ A. The last rows download a pretrained model, and compare the penalty
and `lk.kronecker` with that model's training step. `low` and `high` are a 95% interval.
"""

import argparse
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

import lifelong_kernels as lk
from lifelong_kernels.timing import interleaved, ratio

from ..common import machine, options
from ..common.report import Report

WIDTH, MLP_WIDTH, BLOCKS = 4096, 11008, 32  # of Llama-7B
LORA_RANK, CURVATURE_RANK = 16, 32
# The (inputs, outputs) of the linear layers in one transformer block.
BLOCK_LAYERS = [(WIDTH, WIDTH)] * 4 + [(WIDTH, MLP_WIDTH)] * 2 + [(MLP_WIDTH, WIDTH)]


def llama_adapters(blocks: int, device: torch.device) -> tuple[Any, dict[str, Any]]:
    """Returns a PEFT model with Llama-7B's linear layers, and those layers by name.

    The penalty never reads a base weight, so each is one expanded number and takes no memory.
    """
    sizes = BLOCK_LAYERS * blocks
    base = nn.ModuleList(nn.Linear(*size, bias=False, device="meta") for size in sizes)
    for layer, (inputs, outputs) in zip(base, sizes, strict=True):
        layer.weight = nn.Parameter(torch.zeros((), device=device).expand(outputs, inputs))
    model = get_peft_model(base, LoraConfig(r=LORA_RANK, target_modules=r"\d+"))
    return model, dict(base.named_children())


def random_curvature(layer: Any, device: torch.device) -> dict[str, Tensor]:
    """Returns Kronecker factors of the layer's size. Their values do not affect the time."""
    widths = {"input": layer.in_features, "output": layer.out_features}.items()
    low_rank = {f"{side}s": torch.randn(CURVATURE_RANK, n, device=device) / n for side, n in widths}
    return low_rank | {f"{side}_diagonal": torch.rand(n, device=device) for side, n in widths}


def llama_penalty(blocks: int, device: torch.device) -> tuple[lk.Penalty, dict[str, Any]]:
    """Returns a penalty on adapters that have moved from their anchor, and the layers by name."""
    model, layers = llama_adapters(blocks, device)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate({name: random_curvature(layer, device) for name, layer in layers.items()})
    for param in model.parameters():
        if param.requires_grad:
            param.data.normal_(std=0.01)
            param.grad = torch.zeros_like(param)
    return penalty, layers


def lora_factors(layer: Any) -> tuple[Tensor, Tensor, float]:
    """Returns a PEFT layer's `B`, `A` and scale. The adapter adds `scale * B @ A` to the weight."""
    return layer.lora_B["default"].weight, layer.lora_A["default"].weight, layer.scaling["default"]


@torch.no_grad()
def add_dense_gradient(
    lora_b: Tensor, lora_a: Tensor, scale: float, fisher: Tensor, strength: float
) -> None:
    """Adds the gradient of `strength * sum(fisher * (scale * B @ A)**2)` to those of `B` and `A`.

    This peer is written by hand because that is faster than autograd.
    """
    assert lora_b.grad is not None and lora_a.grad is not None
    weighted_change = (lora_b @ lora_a).mul_(fisher)
    lora_b.grad.addmm_(weighted_change, lora_a.T, alpha=2 * strength * scale**2)
    lora_a.grad.addmm_(lora_b.T, weighted_change, alpha=2 * strength * scale**2)


def tensor_bytes(state: Any) -> int:
    """Returns the size of all tensors in nested dictionaries and sequences."""
    if isinstance(state, dict):
        return sum(map(tensor_bytes, state.values()))
    if isinstance(state, list | tuple):
        return sum(map(tensor_bytes, state))
    return state.nbytes if isinstance(state, Tensor) else 0


def add_value(report: Report, measure: str, value: float) -> None:
    report.add(measure=measure, value=value, low=None, high=None)


def measure_at_llama_shapes(args: argparse.Namespace, report: Report) -> None:
    penalty, _ = llama_penalty(BLOCKS, args.device)
    add_value(report, "7B, MB kept", tensor_bytes(penalty.state_dict()) / 1e6)
    peak = machine.peak_megabytes(penalty.add_to_grads, args.device)
    add_value(report, "7B, MB more during a step", peak)
    (time,) = interleaved({"lk": penalty.add_to_grads}, args.device, rounds=3).values()
    add_value(report, "7B, ms for the gradient", time.total)

    penalty, layers = llama_penalty(args.blocks, args.device)
    dense_terms = [
        (lora_factors(layer), torch.rand(layer.out_features, layer.in_features, device=args.device))
        for layer in layers.values()
    ]

    def add_dense_gradients() -> None:
        for factors, fisher in dense_terms:
            add_dense_gradient(*factors, fisher, 1.0)

    actions = {"dense": add_dense_gradients, "lk": penalty.add_to_grads}
    dense, ours = interleaved(actions, args.device, args.rounds).values()
    report.add(measure=f"{args.blocks} blocks, dense over ours", **ratio(dense, ours)._asdict())


def measure_in_training(args: argparse.Namespace, report: Report) -> None:
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    config = LoraConfig(r=LORA_RANK, target_modules="all-linear")
    model: Any = get_peft_model(base, config).to(args.device)
    ids = torch.randint(1000, (4, 512), device=args.device)
    estimate = partial(lk.kronecker, model, [ids], forward=lk.causal_lm)
    penalty, curvature = lk.Penalty(model, 1.0), {}
    estimate_peak = machine.peak_megabytes(lambda: curvature.update(estimate()), args.device)
    penalty.consolidate(curvature)

    def forward_backward() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()

    training_peak = machine.peak_megabytes(forward_backward, args.device)
    add_value(report, "estimating over training, peak", estimate_peak / training_peak)

    # Two whole training steps differ by less than their noise, so the parts are timed separately.
    actions = {
        "with penalty": lk.AdamW(model.parameters(), 1e-5, penalty=penalty).step,
        "without": lk.AdamW(model.parameters(), 1e-5).step,
        "passes": forward_backward,
    }
    with_penalty, without, passes = interleaved(actions, args.device, rounds=6).values()
    pairs = zip(with_penalty.rounds, without.rounds, strict=True)
    added = with_penalty._replace(rounds=tuple(100 * (a - b) for a, b in pairs))
    report.add(measure="percent added to a step", **ratio(added, passes)._asdict())


def main(argv: list[str]) -> None:
    parser = options.timing_parser(__name__, __doc__, rounds=7)
    parser.add_argument(
        "--blocks",
        type=int,
        default=8,
        help="transformer blocks in the comparison with the dense peer, which takes 0.8 GB for "
        "each (default: %(default)s)",
    )
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="the pretrained model (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    report = Report(args.csv, args.device)
    measure_at_llama_shapes(args, report)
    measure_in_training(args, report)
