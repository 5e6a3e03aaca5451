"""Compiles the stand-in's library into build/, once for each state of its sources."""

import hashlib
import os
import shlex
import subprocess
from pathlib import Path

import torch

from tests.support.environment import ROOT

FOLDER = Path(__file__).parent


def _check_torch_version():
    pinned = (FOLDER / "constraints.txt").read_text().split("==")[-1].strip()
    if torch.__version__.partition("+")[0] != pinned:
        raise RuntimeError(
            f"the stand-in device needs torch {pinned}, not {torch.__version__}; install that "
            "version, or run pytest without --stand-in"
        )


def library_path():
    _check_torch_version()
    sources = sorted([*FOLDER.glob("*.h"), *FOLDER.glob("*.cpp")])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    library = ROOT / "build" / "stand_in" / f"{torch.__version__}-{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")  # other processes may be building too
        torch_folder = Path(torch.__file__).parent
        command = [
            *shlex.split(os.environ.get("CXX", "c++")),
            *("-std=c++20", "-O1", "-Wall", "-shared", "-fPIC", FOLDER / "library.cpp"),
            *(f"-isystem{torch_folder / 'include'}", f"-L{torch_folder / 'lib'}"),
            *("-ltorch_cpu", "-lc10", "-o", unfinished),
        ]
        subprocess.run(command, check=True)
        unfinished.replace(library)
    return library
