"""What only a real GPU can show: streams, graph capture, and no host synchronization."""

import pytest
import torch

import lifelong_kernels as lk
from lifelong_kernels._compat.cuda import stall_gpu
from tests.support.oracle import assert_same
from tests.support.targets import TARGETS
from tests.support.training import weights

pytestmark = pytest.mark.parametrize("backend", [t.backend for t in TARGETS if t.device == "cuda"])


def after_one_step(optimizer_class, backend, low_rank, **options):
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 20), torch.nn.Linear(20, 3)  # rows with and without padding
    model = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)
    penalty = lk.Penalty(model, 0.7, compact=options.get("compact", False), backend=backend)
    penalty.consolidate(0.5)
    if low_rank:
        penalty.consolidate(lk.kronecker(model, [torch.randn(8, 32).bfloat16()], labels="expected"))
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


@pytest.mark.parametrize("low_rank", [False, True])
@pytest.mark.parametrize("compact", [False, True, "8bit"])
@pytest.mark.parametrize("optimizer_class", [lk.SGD, lk.AdamW])
def test_graph_replays_equal_eager_steps_with_a_live_lr_and_strength(
    backend, optimizer_class, compact, low_rank
):
    model, optimizer, lr = after_one_step(optimizer_class, backend, low_rank, compact=compact)
    twin, eager, twin_lr = after_one_step(optimizer_class, backend, low_rank, compact=compact)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for rate in (0.1, 0.01, 0.3):
        lr.fill_(rate), twin_lr.fill_(rate)
        optimizer.penalty.strength = eager.penalty.strength = 1 / rate
        eager.step()  # which must not disturb what the graph holds
        graph.replay()
    assert_same(weights(model), weights(twin))


@pytest.mark.parametrize("low_rank", [False, True])
def test_a_step_does_not_wait_for_the_device(backend, low_rank):
    _, optimizer, _ = after_one_step(lk.AdamW, backend, low_rank)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 0.0], device="cuda")
    for _ in range(3):  # fills the caches of torch's allocators
        optimizer.step(), optimizer.penalty.value()
    torch.cuda.synchronize()
    stall_gpu(1_000_000_000)
    optimizer.step(), optimizer.penalty.value()
    assert not torch.cuda.current_stream().query()
