"""What only a real GPU can show: streams, graph capture, and no host synchronization."""

import pickle

import pytest
import torch

import lifelong_kernels as lk
from lifelong_kernels._compat.cuda import stall_gpu
from tests.support.oracle import assert_same
from tests.support.targets import TARGETS
from tests.support.training import weights

pytestmark = pytest.mark.parametrize("backend", [t.backend for t in TARGETS if t.device == "cuda"])


def after_one_step(optimizer_class, backend, **options):
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 20), torch.nn.Linear(20, 3)  # rows with and without padding
    model = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)
    penalty = lk.Penalty(model, 0.7, compact=options.get("compact", False), backend=backend)
    penalty.consolidate(0.5)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    lr = torch.tensor(0.1, device="cuda")
    options = {"penalty": penalty, "max_grad_norm": 1.0, "backend": backend, **options}
    optimizer = optimizer_class(model.parameters(), lr, **options)
    optimizer.step()
    return model, optimizer, lr


def test_work_goes_to_the_current_stream(backend):
    param, grad = torch.zeros(2, 1 << 20, device="cuda")
    lk.ops.apply_momentum_(param, grad, None, lr=1.0, momentum=0.0, backend=backend)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall_gpu(200_000_000)  # a kernel on any other stream would overtake the fill
        grad.fill_(1)
        lk.ops.apply_momentum_(param, grad, None, lr=1.0, momentum=0.0, backend=backend)
        assert (param == -1).all()


@pytest.mark.parametrize("compact", [False, True, "8bit"])
@pytest.mark.parametrize("optimizer_class", [lk.SGD, lk.AdamW])
def test_graph_replays_equal_eager_steps_with_a_live_lr_and_strength(
    backend, optimizer_class, compact
):
    model, optimizer, lr = after_one_step(optimizer_class, backend, compact=compact)
    twin, eager, twin_lr = after_one_step(optimizer_class, backend, compact=compact)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for rate in (0.1, 0.01, 0.3):
        lr.fill_(rate), twin_lr.fill_(rate)
        optimizer.penalty.strength = eager.penalty.strength = 1 / rate
        eager.step()  # which must not disturb what the graph holds
        graph.replay()
    assert_same(weights(model), weights(twin))


def test_a_step_does_not_wait_for_the_device(backend):
    _, optimizer, _ = after_one_step(lk.AdamW, backend)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 0.0], device="cuda")
    for _ in range(3):  # fills the caches of torch's allocators
        optimizer.step(), optimizer.penalty.value()
    torch.cuda.synchronize()
    stall_gpu(1_000_000_000)
    optimizer.step(), optimizer.penalty.value()
    assert not torch.cuda.current_stream().query()


def test_one_optimizer_spans_devices(backend):
    params = [torch.ones(5, device=device, requires_grad=True) for device in ("cuda", "cpu")]
    for param in params:
        param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match=r"grads\[0\] is on cpu"):
        lk.ops.apply_momentum_(params[0], params[1], None, lr=1.0, momentum=0.0, backend=backend)
    lk.SGD(params, lr=10**0.5, max_grad_norm=1.0).step()
    assert max(param.abs().max().item() for param in params) < 1e-5


@pytest.mark.parametrize("lr_device", ["cpu", "cuda"])
def test_a_tensor_lr_reaches_every_device(backend, lr_device):
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    params = [torch.ones(5, device=device, requires_grad=True) for device in devices]
    for param in params:
        param.grad = torch.ones_like(param)
    lk.SGD(params, lr=torch.tensor(0.25, device=lr_device)).step()
    assert all((param == 0.75).all() for param in params)


def test_terms_that_a_distributed_checkpoint_pickles_lie_on_the_cpu(backend):
    model, optimizer, _ = after_one_step(lk.AdamW, backend)
    model[0].bias.requires_grad_(False)
    others = optimizer.state_dict()["param_groups"][0]["penalty"]["others"]
    assert [tensor.device.type for tensor in pickle.loads(pickle.dumps(others))] == ["cpu"] * 2
