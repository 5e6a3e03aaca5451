"""AdamW's step with low-rank terms, against the same mathematics under torch.compile.

    python -m bench low_rank --models smollm2 distilgpt2

Every matrix of a model with random weights has a term of rank 32. The peers add the term's gradient
with torch's matrix products, in float32. One compiles that together with AdamW, and the other calls
torch's fused AdamW. Before any timing, all must move the weights alike. `ratio` is the best peer's
time over ours. `added_percent` is what the terms add to a training step of 2,048 tokens with
`lk.AdamW`, whose forward and backward pass take `pass_ms`.

ATEN_CPU_CAPABILITY=avx2 restricts us and torch's own kernels to AVX2, but not its BLAS.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import lifelong_kernels as lk
from lifelong_kernels.timing import Action, interleaved, ratio

from ..common import machine, options
from ..common.peers import SETTINGS, adamw_update, set_adamw_scales
from ..common.problem import Compact
from ..common.report import Report, ratio_columns

STRENGTH, TOKENS = 1e-2, (4, 512)
MODELS: dict[str, Callable[[], Any]] = {
    "tiny": lambda: _llama(2, 64, 192, 1, vocab_size=1000),
    "smollm2": lambda: _llama(30, 576, 1536, 3, vocab_size=49152, tie_word_embeddings=True),
    "distilgpt2": lambda: GPT2Config(n_layer=6),
    "7b-layer": lambda: _llama(1, 4096, 11008, 64, vocab_size=256),
}
STORAGES: dict[str, tuple[torch.dtype, Compact]] = {
    "float32": (torch.float32, False),
    "bfloat16": (torch.bfloat16, False),
    "8bit": (torch.bfloat16, "8bit"),
}


def _llama(layers: int, width: int, inner: int, kv_heads: int, **options: Any) -> Any:
    sizes: Any = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": kv_heads}
    return LlamaConfig(**sizes | heads | options)


def term_gradient(
    p: Tensor, directions: Tensor, weights: Tensor, anchor: Tensor, t: bool
) -> Tensor:
    """`t` says that the weight is transposed. `weights` has `2 * strength * importance`."""
    if t:
        return directions.T @ (weights * (p.T @ directions.T - anchor)).T
    return (weights * (p @ directions.T - anchor)) @ directions


def peer_steps(model: Any, penalty: lk.Penalty) -> dict[str, Action]:
    rows: list[tuple[Any, Any]] = []
    for param in model.parameters():
        if factors := penalty.low_rank_factors(param):
            share = factors.anchor.shape[2] // factors.importance.shape[2]
            weights = 2 * STRENGTH * factors.importance[0].repeat_interleave(share, 1)
            rows.append(
                (param, (factors.directions[0], weights, factors.anchor[0], factors.transposed))
            )
        else:
            rows.append((param, None))
    moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p, _ in rows]
    scales, step_counts = torch.ones(2, device=model.device), count(1)
    fused = torch.optim.AdamW(model.parameters(), **SETTINGS["AdamW"], fused=True)

    @torch.compile(fullgraph=True, dynamic=False)
    def update(p: Tensor, g: Tensor, m: Tensor, v: Tensor, scales: Tensor, term: Any) -> None:
        adamw_update(p, g if term is None else g + term_gradient(p, *term), m, v, scales)

    @torch.no_grad()
    def compiled() -> None:
        set_adamw_scales(scales, next(step_counts))
        for (param, term), (m, v) in zip(rows, moments, strict=True):
            update(param.data, param.grad, m, v, scales, term)

    @torch.no_grad()
    def eager() -> None:
        """It adds to `.grad` in place, which forms no temporary."""
        for param, (directions, weights, anchor, transposed) in (row for row in rows if row[1]):
            p, g = (x.T if transposed else x for x in (param, param.grad))
            g.addmm_(torch.addmm(anchor, p, directions.T, beta=-1).mul_(weights), directions)
        fused.step()

    return {"compile": compiled, "eager": eager}


class Problem:
    """A model whose weights have left the anchor of their terms."""

    def __init__(self, model: Any, curvature: dict[str, Any], dtype: torch.dtype) -> None:
        self.model = deepcopy(model).to(dtype)
        self.penalty = lk.Penalty(self.model, STRENGTH)
        self.penalty.consolidate(curvature)
        self._start = [p.data for p in model.parameters()], [p.grad for p in model.parameters()]
        for param in self.model.parameters():
            param.grad = torch.empty_like(param)

    def reset(self) -> None:
        for param, weight, grad in zip(self.model.parameters(), *self._start, strict=True):
            param.data.copy_(weight * 1.5), param.grad.copy_(grad)

    def optimizer(self, compact: Compact, penalty: lk.Penalty | None) -> Action:
        params = self.model.parameters()
        return lk.AdamW(params, **SETTINGS["AdamW"], penalty=penalty, compact=compact).step

    def displacement(self, step: Action) -> Tensor:
        self.reset()
        step()
        pairs = zip(self.model.parameters(), self._start[0], strict=True)
        return torch.cat([(p.data - (w * 1.5).to(p)).flatten()[::16].float() for p, w in pairs])

    def training_pass(self, ids: Tensor) -> None:
        torch.autograd.grad(self.model(ids, labels=ids).loss, [*self.model.parameters()])


def run_model(name: str, args: Any, report: Report) -> None:
    with args.device:
        model = AutoModelForCausalLM.from_config(MODELS[name]()).bfloat16().float().eval()
        ids = torch.randint(model.config.vocab_size, TOKENS)
    curvature = lk.kronecker(model, [ids[:2, :32]], forward=lk.causal_lm, damping=0.3)
    curvature = {name: entry for name, entry in curvature.items() if isinstance(entry, dict)}
    for param in model.parameters():
        param.grad = torch.randn_like(param) * 1e-5  # so that the terms decide the step
    exact = Problem(model, curvature, torch.float32)
    peers = peer_steps(exact.model, exact.penalty)
    expected, other = map(exact.displacement, peers.values())
    for storage in args.storages:
        dtype, compact = STORAGES[storage]
        problem = exact if dtype == torch.float32 else Problem(model, curvature, dtype)
        steps = {"ours": problem.optimizer(compact, problem.penalty)}
        for moved in other, problem.displacement(steps["ours"]):
            if abs(moved.dot(expected) / expected.dot(expected) - 1) > 0.05:
                raise SystemExit(f"the steps disagree on {name} in {storage}")
        steps |= peers | {"plain": problem.optimizer(compact, None)}
        times = interleaved(steps, args.device, args.rounds, exact.reset)
        (passing,) = interleaved({"": partial(problem.training_pass, ids)}, args.device, 1).values()
        ours, plain = times["ours"].total, times["plain"].total
        report.add(
            model=name,
            storage=storage,
            **{f"{key}_ms": timing.total for key, timing in times.items()},
            **ratio_columns(ratio(min(times[peer] for peer in peers), times["ours"])),
            pass_ms=passing.total,
            added_percent=100 * (ours - plain) / (passing.total + plain),
        )


def main(argv: list[str]) -> None:
    parser = options.timing_parser(__name__, __doc__, rounds=7)
    parser.add_subset("--models", [*MODELS])
    parser.add_subset("--storages", [*STORAGES])
    args = parser.parse_args(argv)
    machine.follow_torchs_instruction_set()
    torch.compiler.config.recompile_limit = 64  # a graph for each shape
    report = Report(args.csv, args.device)
    for name in args.models:
        run_model(name, args, report)
        torch.compiler.reset()
