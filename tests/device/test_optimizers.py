"""One optimizer whose tensors are on the CPU and on accelerators."""

import pickle

import pytest
import torch

import lifelong_kernels as lk
from tests.support.targets import TARGETS
from tests.support.training import protected_mlp, train

each_target = pytest.mark.parametrize("target", [t for t in TARGETS if t.device != "cpu"], ids=str)


def ones_with_gradients(*devices):
    params = [torch.ones(5, device=device, requires_grad=True) for device in devices]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


@each_target
def test_an_optimizer_spans_devices_and_an_op_does_not(target):
    params = ones_with_gradients(target.device, "cpu")
    with pytest.raises(RuntimeError, match=r"grads\[0\] is on cpu"):
        lk.ops.apply_momentum_(*params, None, lr=1.0, momentum=0.0, backend=target.backend)
    lk.SGD(params, lr=10**0.5, max_grad_norm=1.0).step()
    assert max(param.abs().max().item() for param in params) < 1e-5


@pytest.mark.parametrize("lr_is_on_cpu", [True, False])
def test_a_tensor_lr_reaches_every_device(accelerator, lr_is_on_cpu):
    indices = range(torch.get_device_module(accelerator).device_count())
    params = ones_with_gradients("cpu", *(f"{accelerator}:{index}" for index in indices))
    lk.SGD(params, lr=torch.tensor(0.25, device="cpu" if lr_is_on_cpu else accelerator)).step()
    assert all((param == 0.75).all() for param in params)


def test_terms_that_a_distributed_checkpoint_pickles_lie_on_the_cpu(accelerator):
    model, penalty, _, _ = protected_mlp(device=accelerator)
    optimizer = lk.AdamW(model.parameters(), penalty=penalty)
    train(model, optimizer, 1)
    model[0].bias.requires_grad_(False)
    others = optimizer.state_dict()["param_groups"][0]["penalty"]["others"]
    assert [tensor.device.type for tensor in pickle.loads(pickle.dumps(others))] == ["cpu"] * 2
