"""The suite's own machinery: restoring global state, and hiding AVX-512."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from torch.nn.modules.module import register_module_forward_hook

import lifelong_kernels as lk
from lifelong_kernels import _C
from tests.support.environment import ROOT
from tests.support.global_state import SETTINGS, THIRD_PARTY_SETTINGS, restoring

LEAKS = {
    "thread count": lambda: torch.set_num_threads(torch.get_num_threads() + 1),
    "default dtype": lambda: torch.set_default_dtype(torch.float64),
    "default device": lambda: torch.set_default_device("meta"),
    "grad mode": lambda: torch.set_grad_enabled(False),
    "deterministic algorithms": lambda: torch.use_deterministic_algorithms(True, warn_only=True),
    "matmul precision": lambda: torch.set_float32_matmul_precision("medium"),
    "torch.backends.cudnn.allow_tf32": lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
    "torch.backends.cudnn.rnn.fp32_precision": lambda: setattr(
        torch.backends.cudnn.rnn, "fp32_precision", "ieee"
    ),
    "nn.Module's _global_forward_hooks": lambda: register_module_forward_hook(print),
    "process group": lambda: dist.init_process_group(
        "gloo", store=dist.HashStore(), rank=0, world_size=1
    ),
    "working directory": lambda: os.chdir(os.pardir),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_reported_and_undone(name):
    before = [setting.read() for setting in SETTINGS.values()]
    with restoring(SETTINGS) as changes:
        LEAKS[name]()
    assert name in changes
    assert [setting.read() for setting in SETTINGS.values()] == before


def test_third_party_state_is_restored():
    with restoring(THIRD_PARTY_SETTINGS):
        Accelerator(cpu=True)
        os.environ["LEFT_BEHIND"] = "1"
    assert "LEFT_BEHIND" not in os.environ and not PartialState._shared_state


DESCRIBE = """
import torch, lifelong_kernels as lk
from lifelong_kernels import _C
print(lk.__file__, _C.instruction_set(), torch.backends.cpu.get_cpu_capability(), sep="\\n")
"""


def test_a_subprocess_runs_this_checkout_on_the_same_instruction_sets(request, tmp_path):
    output = subprocess.check_output([sys.executable, "-c", DESCRIBE], cwd=tmp_path, text=True)
    ours, torchs = _C.instruction_set(), torch.backends.cpu.get_cpu_capability()
    assert output.splitlines() == [lk.__file__, ours, torchs]
    assert Path(lk.__file__).is_relative_to(ROOT) and ours == _C.instruction_sets()[-1]
    if request.config.getoption("--hide-avx512"):
        assert ours != "avx512" and torchs != "AVX512"
