"""TF32 may round the model's products, but not those behind a Kronecker term."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lifelong_kernels as lk
from tests.support.global_state import TF32_SWITCHES, tf32_matmul
from tests.support.lora import dense_matrices, perturb, with_lora

each_switch = pytest.mark.parametrize("switch", TF32_SWITCHES)


def adapted_layer(device):
    base = nn.Sequential(nn.Linear(64, 64))
    return with_lora(base, torch.float32, target_modules=["0"], r=8).to(device)


def inputs_of_low_rank():
    """The sketch inverts eigenvalues, and here most of them are nothing but rounding error."""
    return torch.randn(256, 3) @ torch.randn(3, 64) + 1e-3 * torch.randn(256, 64)


@each_switch
def test_the_factor_of_a_layers_inputs_does_not_change(accelerator, switch):
    model, batches = adapted_layer(accelerator), [inputs_of_low_rank()]

    def input_factor():
        return dense_matrices(lk.kronecker(model, batches, labels="predicted", rank=8))["0"][0]

    expected = input_factor()
    with tf32_matmul(switch):
        assert_close(input_factor(), expected, rtol=1e-6, atol=1e-6)


@each_switch
def test_a_terms_value_and_gradient_do_not_change(accelerator, switch):
    model = adapted_layer(accelerator)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(lk.kronecker(model, [torch.randn(256, 64)], labels="predicted", rank=8))
    perturb(model)

    def value_and_gradient():
        model.zero_grad(), penalty.add_to_grads()
        return [penalty.value(), *(p.grad for p in model.parameters() if p.requires_grad)]

    expected = value_and_gradient()
    with tf32_matmul(switch):
        assert_close(value_and_gradient(), expected, rtol=1e-6, atol=0)


@each_switch
def test_the_model_keeps_tf32_and_the_settings_are_restored(accelerator, switch):
    model, seen = adapted_layer(accelerator), set()
    model.register_forward_hook(lambda *_: seen.add(torch.backends.cuda.matmul.fp32_precision))
    with tf32_matmul(switch):  # which fails if the settings differ at its end
        lk.kronecker(model, [torch.randn(8, 64)], labels="predicted", rank=8)
    assert seen == {"tf32"}
