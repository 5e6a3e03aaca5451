"""Peak memory of EWC, MAS and SCP, against a training step on the same batch.

    python -m bench importance_memory --settings deep 'FSDP2 on 2'

The training step is the model's loss and backward pass, with no optimizer. A peak is the most
tensor memory on any rank, beyond the stored weights. `ratio` is the estimator's peak, less the size
of its result, over the training step's peak. `--rounds` has no effect.

The FSDP2 settings start a process for each rank. They use gloo on the CPU, and NCCL with a GPU for
each rank. A setting that needs more GPUs than the machine has is left out.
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
from torch.distributed.tensor import DTensor

import lifelong_kernels as lk
from lifelong_kernels.timing import Action

from ..common import machine, options
from ..common.report import Report

M_MMAP_THRESHOLD = -3  # a parameter of glibc's mallopt
METHODS: dict[str, Callable[..., Any]] = {
    "ewc": lk.ewc,
    "mas": lk.mas,
    "scp": partial(lk.scp, slices=2),
}


class Setting(NamedTuple):
    """The size of a Llama with activation checkpointing, and of each rank's batch."""

    layers: int
    width: int
    vocabulary: int
    texts: int
    tokens: int
    lora: bool = False
    ranks: int = 0  # 0 runs in this process, without FSDP2


SETTINGS = {
    "deep": Setting(24, 128, 1000, 8, 256),
    "deep, LoRA": Setting(24, 128, 1000, 8, 256, lora=True),
    "large vocabulary": Setting(2, 64, 50_000, 2, 2048),
    **{f"FSDP2 on {n}": Setting(12, 384, 1000, 2, 32, ranks=n) for n in (1, 2, 4)},
    **{f"FSDP2 on {n}, LoRA": Setting(12, 384, 1000, 2, 32, lora=True, ranks=n) for n in (1, 2)},
}


def build_model(setting: Setting, device: torch.device) -> Any:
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
    """Returns how far the process's resident memory grows during `action`.

    torch's profiler does not see the tensors that gloo's threads free, so it cannot be used.
    """

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 14)  # a freed tensor's pages go back to the OS at once
    action()  # a warm-up, so that loading code does not count
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    action()
    return (peak() - before) / 1e6


def measure_peaks(setting: Setting, device: torch.device) -> dict[str, float]:
    """Returns this rank's megabytes for "step", for each method, and for the "result"."""
    model = build_model(setting, device)
    batch = torch.randint(setting.vocabulary, (setting.texts, setting.tokens), device=device)

    def step() -> None:
        model(batch, labels=batch).loss.backward()
        model.zero_grad()

    over_gloo = setting.ranks and device.type == "cpu"
    measure = resident_megabytes if over_gloo else machine.peak_megabytes
    megabytes = {"step": measure(step, device)}
    for name, method in METHODS.items():
        estimate = partial(method, model, [batch] * 2, forward=lk.causal_lm)
        megabytes[name] = measure(estimate, device)
    trainable = (param for param in model.parameters() if param.requires_grad)
    shards = (param.to_local() if isinstance(param, DTensor) else param for param in trainable)
    megabytes["result"] = sum(shard.nbytes for shard in shards) / 1e6
    return megabytes


def run_rank(rank: int, setting: Setting, device: torch.device, folder: str) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank))
    torch.set_num_threads(1)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", world_size=setting.ranks, rank=rank)
    torch.save(measure_peaks(setting, device), f"{folder}/{rank}")
    dist.barrier()
    dist.destroy_process_group()


def measure_peaks_on_ranks(setting: Setting, device: torch.device) -> dict[str, float]:
    """Starts a process for each rank, and returns the largest of each of their figures."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (setting, device, folder), setting.ranks)
        by_rank = [torch.load(f"{folder}/{rank}") for rank in range(setting.ranks)]
    return {name: max(megabytes[name] for megabytes in by_rank) for name in by_rank[0]}


def main(argv: list[str]) -> None:
    parser = options.timing_parser(__name__, __doc__, rounds=1)
    parser.add_subset("--settings", list(SETTINGS))
    args = parser.parse_args(argv)
    report = Report(args.csv, args.device)
    for name in args.settings:
        setting = SETTINGS[name]
        if args.device.type == "cuda" and setting.ranks > torch.cuda.device_count():
            continue
        measure = measure_peaks_on_ranks if setting.ranks else measure_peaks
        megabytes = measure(setting, args.device)
        for method in METHODS:
            report.add(
                setting=name,
                method=method,
                peak_mb=megabytes[method],
                result_mb=megabytes["result"],
                step_mb=megabytes["step"],
                ratio=(megabytes[method] - megabytes["result"]) / megabytes["step"],
            )
