"""The rules of CUDA that the other tests here rely on. The stand-in and a real GPU both pass."""

import subprocess
import sys
import threading

import pytest
import torch

from tests.support import stand_in
from tests.support.global_state import tf32_matmul
from tests.support.targets import ON_STAND_IN, two_devices
from tests.support.transfers import waits

WAITING = {
    "item": lambda x: x[0].item(),
    "a download": lambda x: x.cpu(),
    "an upload": lambda x: x.new_tensor([1.0, 2.0]),
    "a list of indices": lambda x: x[[0, 1]],
    "a mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
}


def test_only_scalars_and_indices_may_come_from_the_host(accelerator):
    first, second = two_devices(accelerator)
    x = torch.ones(3, device=first)
    assert (x * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]
    for other in torch.ones(3), torch.ones(3, device=second):
        with pytest.raises(RuntimeError, match="same device"):
            x + other


def test_a_device_has_generators_of_its_own(accelerator):
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device=accelerator, generator=torch.Generator())
    state = torch.get_rng_state()
    drawn = torch.rand(3, device=accelerator).cpu()
    assert torch.get_rng_state().equal(state) and not drawn.equal(torch.rand(3))


def test_the_backward_pass_runs_in_another_thread(accelerator):
    x, threads = torch.ones((), device=accelerator, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.exp().backward()
    assert threads and threading.get_ident() not in threads


@pytest.mark.parametrize("name", WAITING)
def test_a_wait_is_seen(accelerator, name):
    x = torch.ones(3, device=accelerator)
    assert waits(lambda: WAITING[name](x)) and not waits(lambda: x.exp().sum())


def test_tf32_rounds_a_matrix_product(accelerator):
    x = torch.randn(256, 256, device=accelerator)
    exact = x.double() @ x.double()
    assert (x @ x - exact).abs().max() < 1e-3
    if torch.cuda.get_device_capability() >= (8, 0):
        with tf32_matmul():
            assert (x @ x - exact).abs().max() > 1e-3


@pytest.mark.parametrize("device", [stand_in.NAME] if ON_STAND_IN else [])
class TestWhatAGpuCannotBeMadeToShow:
    def test_a_non_blocking_download_arrives_at_the_next_wait(self, device):
        copied = torch.ones(3, device=device).to("cpu", non_blocking=True)
        assert copied.isnan().all()
        torch.accelerator.current_stream().synchronize()
        assert copied.tolist() == [1] * 3

    def test_a_bad_index_is_reported_though_the_error_is_caught(self, device, stand_in_events):
        with pytest.raises(IndexError):
            torch.ones(3, device=device)[torch.tensor([3], device=device)]
        assert stand_in_events.pop().kind == "assertion"


OTHER_BACK_END = """
import torch, lifelong_kernels as lk
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("other")
x = torch._C._acc.create_empty_tensor((4,), torch.float32)
assert x.device.type == "other"
lk.ops.squared_norm(x)
"""


def test_the_kernels_refuse_any_other_device_of_the_stand_ins_type():
    """Real accelerators are PrivateUse1 devices too, and the CPU cannot read their memory."""
    if not hasattr(torch._C, "_acc"):
        pytest.skip("this torch cannot make a back end in Python")
    result = subprocess.run([sys.executable, "-c", OTHER_BACK_END], capture_output=True, text=True)
    assert "is on a device that is neither cpu nor cuda" in result.stderr
