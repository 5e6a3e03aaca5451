"""Builds lifelong_kernels._C with ninja, against torch's stable ABI.

torch.utils.cpp_extension is not used: it needs a GPU or an architecture list, a CUDA build of
torch, and an nvcc of torch's own major version. This build needs none of them.

Environment: CXX, CXXFLAGS, LDFLAGS and MAX_JOBS as usual, and
    NVCC           the CUDA compiler (default: on PATH or in CUDA_HOME); empty for no CUDA code
    LK_CUDA_ARCHS  such as "80 90" (default: one for each current generation, plus PTX)
"""

import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parent / "csrc"
TORCH_2_10 = "0x020a000000000000"
# Code for sm_X0 also runs on sm_X6, sm_X9 and so on.
GENERATIONS = ["75", "80", "90", "100", "110", "120"]

# The compiler must not fuse multiplies and adds, so that all back ends agree bit for bit.
CXX_FLAGS = [
    *("-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wno-psabi"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    "-DNDEBUG",  # otherwise pybind11 checks the GIL at every change of a reference count
    f"-DTORCH_TARGET_VERSION={TORCH_2_10}",
]
NVCC_FLAGS = ["-std=c++20", "-O3", "-fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden"]
X86_INSTRUCTION_SETS = {
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"],
}


def from_environment(name: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(name, default))


def output_of(*command: str) -> str:
    return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)


def find_nvcc() -> str | None:
    if "NVCC" in os.environ:
        return os.environ["NVCC"] or None
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which("nvcc", path=f"{home}/bin")


def cuda_architectures(nvcc: str) -> list[str]:
    (release,) = re.findall(r"release (\d+)\.(\d+)", output_of(nvcc, "--version"))
    if tuple(map(int, release)) < (12, 1):
        raise SystemExit(f"{nvcc} is older than CUDA 12.1. Set NVCC= to use Triton on the GPU.")
    known = output_of(nvcc, "--list-gpu-code").split()
    return from_environment("LK_CUDA_ARCHS") or [a for a in GENERATIONS if f"sm_{a}" in known]


def cuda_link_flags(nvcc: str) -> list[str]:
    """Links the CUDA runtime statically, so the binary loads with any torch, and with no driver."""
    (line,) = re.findall(r"LIBRARIES=(.*)", output_of(nvcc, "--dryrun", "-c", "probe.cu"))
    return [*shlex.split(line), "-lcudart_static", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL"]


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("The build needs torch's headers: pip install torch")
    return Path(spec.origin).parent


def write_build_file(path: Path, target: Path) -> None:
    torch = torch_folder()
    compiler = from_environment("CXX", "c++")
    # pybind11 goes first, because the copy in torch's headers does not build with the stable ABI.
    includes = (pybind11.get_include(), torch / "include", sysconfig.get_path("include"))
    cxx = [
        *compiler,
        *CXX_FLAGS,
        *(f"-isystem{i}" for i in includes),
        *from_environment("CXXFLAGS"),
    ]
    libraries = [f"-L{torch / 'lib'}", "-ltorch_cpu", "-ldl", *from_environment("LDFLAGS")]

    units: dict[str, tuple[Path, list[str]]] = {}
    if nvcc := find_nvcc():
        archs = cuda_architectures(nvcc)
        codes = [f"-gencode=arch=compute_{a},code=sm_{a}" for a in archs]
        codes.append(f"-gencode=arch=compute_{archs[-1]},code=compute_{archs[-1]}")
        units["cuda.o"] = (CSRC / "cuda/backend.cu", [nvcc, *NVCC_FLAGS, "--threads=0", *codes])
        cxx.append(f'-DLK_CUDA_ARCHITECTURES="{" ".join(archs)}"')
        libraries += cuda_link_flags(nvcc)
    for source in sorted(CSRC.rglob("*.cpp")):
        units[f"{source.parent.name}_{source.stem}.o"] = (source, cxx)
    if platform.machine() == "x86_64":
        for name, flags in X86_INSTRUCTION_SETS.items():
            for source in sorted(CSRC.glob("*/kernel.cpp")):
                units[f"{source.parent.name}_{name}.o"] = (source, cxx + flags)

    def quoted(words: list[str]) -> str:
        return ninja.escape(shlex.join(words))

    with path.open("w") as file:
        build = ninja.Writer(file)  # type: ignore[arg-type]
        build.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
        build.rule("link", f"{quoted(compiler)} -shared $in -o $out {quoted(libraries)}")
        for name, (source, tool) in units.items():
            build.build([name], "compile", [str(source)], variables={"tool": quoted(tool)})
        build.build([str(target)], "link", list(units))


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        write_build_file(folder / "build.ninja", Path(self.get_ext_fullpath(ext.name)).resolve())
        jobs = [f"-j{n}" for n in from_environment("MAX_JOBS")]
        program = shutil.which("ninja") or str(Path(ninja.BIN_DIR, "ninja"))
        subprocess.run([program, "-C", folder, *jobs], check=True)


setup(ext_modules=[Extension("lifelong_kernels._C", [])], cmdclass={"build_ext": BuildWithNinja})
