"""`python -m lifelong_kernels`, which checks and times the installed kernels."""

import runpy

import pytest
import torch

from lifelong_kernels.timing import Timing, ratio


def test_the_self_check_passes(capsys):
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("lifelong_kernels", run_name="__main__")
    assert "native on cpu: ok" in capsys.readouterr().out


def test_the_self_check_compares_a_back_end_with_the_cpus_bits(monkeypatch):
    from lifelong_kernels import __main__ as check

    where = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(check, "CHECKED_SHAPES", [(3,), (30, 7)])
    assert check.check_results(where, "triton") == (True, "the CPU's bits")
    monkeypatch.setattr(
        check, "trained_weights", lambda _, backend: torch.ones(3) * (backend == "triton")
    )
    assert check.check_results(where, "triton") == (False, "3 weights differ from the CPU's")


def test_a_speed_ratio_has_the_confidence_interval_of_the_sign_test():
    slow, fast = (Timing(0, 0, 0, tuple(t * k for k in range(1, 12))) for t in (2, 1))
    assert ratio(slow, fast) == (2, 2, 2)  # a slowdown that affects both timings cancels
    assert ratio(fast, Timing(0, 0, 0, (1,) * 11)) == (6, 2, 10)
