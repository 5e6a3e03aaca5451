"""A pytest plugin that sets up the environment before anything imports torch.

Subprocesses inherit the environment, so they test the same checkout on the same instruction sets.
"""

import os
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STAND_IN_VARIABLE = "LK_TEST_STAND_IN"  # if it is set, `targets` installs the stand-in device
# The limits for torch's kernels and torch.compile, for oneDNN, and for MKL.
AVX2_LIMITS = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def prepend_to_pythonpath(folder):
    paths = str(folder), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_addoption(parser):
    parser.addoption(
        "--hide-avx512",
        action="store_true",
        help="run this library, torch and all subprocesses as on a processor with only AVX2",
    )
    parser.addoption(
        "--stand-in",
        action="store_true",
        help="run only the tests that take a device, on the stand-in of tests/support/stand_in",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    prepend_to_pythonpath(ROOT)
    # With `-n`, the workers' threads outnumber the cores, and must not spin while they wait.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if early_config.known_args_namespace.stand_in:
        os.environ[STAND_IN_VARIABLE] = "1"
    if early_config.known_args_namespace.hide_avx512:
        folder = Path(__file__).parent / "hide_avx512"
        os.environ.update(AVX2_LIMITS)
        prepend_to_pythonpath(folder)
        runpy.run_path(str(folder / "sitecustomize.py"))  # this process has started already
