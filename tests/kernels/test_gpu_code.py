"""The GPU code without a GPU: emulated under sanitizers, compiled, and read as machine code."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from bench.common import sass
from bench.common.report import read_rows
from bench.common.sass import cuobjdump
from lifelong_kernels import _C
from tests.support.environment import ROOT

HERE = Path(__file__).parent
CSRC = ROOT / "csrc"
SANITIZED = [
    *("c++", "-std=c++20", "-O0", "-ffp-contract=off", "-Wno-psabi"),
    "-Dalways_inline=",  # forced inlining would compile every codec again for every rule and layout
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
]
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton's cuobjdump")


def compiled(source, csrc, folder):
    includes, result = [f"-I{HERE / 'emulation'}", f"-I{csrc}"], folder / f"{source.stem}.o"
    subprocess.run([*SANITIZED, *includes, "-c", "-xc++", source, "-o", result], check=True)
    return result


@pytest.fixture(scope="session")
def emulate(tmp_path_factory):
    shared = tmp_path_factory.mktemp("emulation")
    objects = [
        compiled(s, CSRC, shared) for s in (HERE / "emulation/main.cpp", CSRC / "cpu/kernel.cpp")
    ]

    def run(csrc, folder):
        backend = compiled(csrc / "cuda/backend.cu", csrc, folder)
        subprocess.run([*SANITIZED, backend, *objects, "-o", folder / "run"], check=True)
        return subprocess.run([folder / "run"], capture_output=True, text=True)

    return run


def test_the_cuda_back_end_matches_the_cpu_under_sanitizers(emulate, tmp_path):
    result = emulate(CSRC, tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("matches") == 10


@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [
        ("size - size % (kTogether * N)", "size", "heap-buffer-overflow"),
        ("L::kHasQuantized ? kWarp : 1", "1", "a shuffle lacked some threads"),
    ],
)
def test_the_emulation_catches_a_planted_fault(emulate, tmp_path, right, wrong, report):
    kernels = shutil.copytree(CSRC, tmp_path / "csrc") / "cuda/kernels.cuh"
    kernels.write_text(kernels.read_text().replace(right, wrong))
    assert report in emulate(tmp_path / "csrc", tmp_path).stderr


def check_machine_code(binary, *selection):
    """Asserts wide accesses and no spills. Returns the number of `update` kernels checked."""
    usage = cuobjdump("-res-usage", *selection, binary)
    assert set(re.findall(r"(?:STACK|LOCAL):(\d+)", usage)) == {"0"}
    updates = [code for name, code in sass.kernels(*selection, binary).items() if "update" in name]
    for code in updates:
        name = f"{binary} {code.split()[0]}"
        assert not re.search(r"\b(LDL|STL)\b", code), name
        # Eight codes take 64 bits.
        assert re.search(rf"LDG\.E\S*\.{64 if 'Decode' in name else 128}", code), name
        if not re.search("PenaltyValue|SquaredNorm|CountInvalid", name):
            assert re.search(rf"STG\.E\S*\.{64 if 'Encode' in name else 128}", code), name
    return len(updates)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no driver")
def test_cuda_kernels_that_cannot_run_say_why():
    """A non-empty reason is what makes backend="auto" choose Triton."""
    assert re.search("driver|no CUDA", _C.cuda_unavailable_reason(0))


@needs_triton
@pytest.mark.parametrize("arch", ["80", "90"])
def test_cuda_moves_128_bits_at_a_time_and_does_not_spill(arch):
    if arch not in _C.cuda_architectures.split():
        pytest.skip(f"this build has no code for sm_{arch}")
    # 7 rules x 6 layouts, 5 of those rules x 2 quantized layouts, 2 steps x 8 more compact layouts,
    # and Encode and Decode.
    assert check_machine_code(_C.__file__, "-arch", f"sm_{arch}") == 7 * 6 + 5 * 2 + 2 * 8 + 2
    assert ".ptx" in cuobjdump("-lptx", _C.__file__)


@needs_triton
@pytest.mark.parametrize("arch", ["80", "90", "100"])
def test_triton_moves_128_bits_at_a_time_and_does_not_spill(arch, tmp_path):
    command = [sys.executable, "-m", "tests.kernels.compile_triton", arch, tmp_path]
    subprocess.run(command, cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "0"}, check=True)
    assert sum(check_machine_code(cubin) for cubin in tmp_path.glob("*.cubin")) == 27
    # Division and square root use the scalar FFMA, but a paired one is a product fused with a sum.
    assert not any("FFMA2" in cuobjdump("-sass", cubin) for cubin in tmp_path.glob("*.cubin"))


@needs_triton
def test_the_instruction_benchmark_finds_each_kernels_main_loop(tmp_path):
    command = [sys.executable, "-m", "bench", "instructions", "--csv", tmp_path / "counts.csv"]
    subprocess.run(command, cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "0"}, check=True)
    rows = read_rows(tmp_path / "counts.csv")
    assert len(rows) == (8 if "90" in _C.cuda_architectures.split() else 4)
    # Loading, the rule and storing cannot take fewer.
    assert all(25 < float(row["loop"]) < float(row["total"]) for row in rows)
