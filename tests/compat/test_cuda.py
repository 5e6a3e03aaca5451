"""The private names of torch.cuda that lifelong_kernels/_compat/cuda.py uses."""

import inspect

import torch


def test_sleep_takes_a_cycle_count():
    assert [*inspect.signature(torch.cuda._sleep).parameters] == ["cycles"]
