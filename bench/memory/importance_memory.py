"""Peak memory of the estimators, beside that of a training step on the same model and batch.

The step is the model's own loss and its backward pass, with no optimizer. A peak is the most tensor
memory on any rank beyond the weights at rest. `ratio` is the estimator's peak, less its result,
over the step's. Several ranks run under FSDP2: over gloo on the CPU, and over NCCL on as many GPUs.
"""

import ctypes
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lifelong_kernels as lk
from lifelong_kernels.distributed.sharding import local
from lifelong_kernels.timing import Action

from ..common import machine, report

M_MMAP_THRESHOLD = -3
METHODS: dict[str, Callable[..., Any]] = {
    "ewc": lk.ewc,
    "mas": lk.mas,
    "scp": partial(lk.scp, slices=2),
}


class Setting(NamedTuple):
    """A Llama with activation checkpointing, and the batch of each rank."""

    layers: int
    width: int
    vocabulary: int
    texts: int
    tokens: int
    lora: bool = False
    ranks: int = 0  # with none there is no FSDP2


SETTINGS = {
    "deep": Setting(24, 128, 1000, 8, 256),
    "deep, LoRA": Setting(24, 128, 1000, 8, 256, lora=True),
    "large vocabulary": Setting(2, 64, 50_000, 2, 2048),
    **{f"FSDP2 on {n}": Setting(12, 384, 1000, 2, 32, ranks=n) for n in (1, 2, 4)},
    **{f"FSDP2 on {n}, LoRA": Setting(12, 384, 1000, 2, 32, lora=True, ranks=n) for n in (1, 2)},
}


def build(setting: Setting, device: torch.device) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=setting.vocabulary,
        hidden_size=setting.width,
        intermediate_size=3 * setting.width,
        num_hidden_layers=setting.layers,
        num_attention_heads=setting.width // 64,
        use_cache=False,
    )
    model: Any = LlamaForCausalLM(config).to(device)
    layers = list(model.model.layers)
    model.activation_checkpointing_enable()
    if setting.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    if setting.ranks:
        mesh = init_device_mesh(device.type, (setting.ranks,))
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
    return model.train()


def resident_megabytes(action: Action, device: torch.device) -> float:
    """How far the process grows. torch's profiler would miss what gloo's threads free."""

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 14)  # so that a freed tensor leaves the process at once
    action()  # which loads code
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    action()
    return (peak() - before) / 1e6


def peaks(setting: Setting, device: torch.device) -> dict[str, float]:
    """Of this rank, in megabytes."""
    model = build(setting, device)
    batch = torch.randint(setting.vocabulary, (setting.texts, setting.tokens), device=device)

    def step() -> None:
        model(batch, labels=batch).loss.backward()
        model.zero_grad()

    over_gloo = setting.ranks and device.type == "cpu"
    measure = resident_megabytes if over_gloo else machine.peak_megabytes
    found = {"step": measure(step, device)}
    for name, method in METHODS.items():
        estimate = partial(method, model, [batch] * 2, forward=lk.causal_lm)
        found[name] = measure(estimate, device)
    found["result"] = sum(local(p).nbytes for p in model.parameters() if p.requires_grad) / 1e6
    return found


def on_a_rank(rank: int, setting: Setting, device: torch.device, folder: str) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank))
    torch.set_num_threads(1)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", world_size=setting.ranks, rank=rank)
    torch.save(peaks(setting, device), f"{folder}/{rank}")
    dist.barrier()
    dist.destroy_process_group()


def over_ranks(setting: Setting, device: torch.device) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_a_rank, (setting, device, folder), setting.ranks)
        each = [torch.load(f"{folder}/{rank}") for rank in range(setting.ranks)]
    return {name: max(found[name] for found in each) for name in each[0]}


def main(argv: list[str]) -> None:
    parser = report.parser(__doc__, "importance_memory", rounds=1)
    parser.add_argument("--settings", nargs="+", default=list(SETTINGS), choices=SETTINGS)
    args = parser.parse_args(argv)
    out = report.Report(args.csv, args.device)
    for name in args.settings:
        setting = SETTINGS[name]
        if args.device.type == "cuda" and setting.ranks > torch.cuda.device_count():
            continue
        found = (over_ranks if setting.ranks else peaks)(setting, args.device)
        for method in METHODS:
            out.add(
                setting=name,
                method=method,
                peak_mb=found[method],
                result_mb=found["result"],
                step_mb=found["step"],
                ratio=(found[method] - found["result"]) / found["step"],
            )
