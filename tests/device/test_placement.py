"""Where tensors lie: the batches that a user's forward gets, and those that the library makes."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lifelong_kernels as lk
from lifelong_kernels.execution import trees
from tests.support.global_state import using
from tests.support.lora import llama, text_batch, with_lora
from tests.support.training import mlp

FACTORIES = {"tensor", "as_tensor", "empty", "empty_strided", "zeros", "ones", "full", "eye"}
FACTORIES |= {"arange", "linspace", "rand", "randn", "randint", "randperm"}


def mixed_batch(device):
    """`pack_padded_sequence` takes its lengths only on the CPU."""
    return {"x": torch.randn(6, 5).double().to(device), "lengths": torch.arange(6)}


def forward_for(device):
    def forward(model, batch):
        assert batch["lengths"].is_cpu and batch["x"].device.type == device
        return model(batch["x"])

    return forward


def test_a_users_forward_gets_each_tensor_where_the_user_put_it(accelerator):
    lk.mas(mlp(device=accelerator), [mixed_batch(accelerator)], forward=forward_for(accelerator))


@pytest.mark.parametrize("map_location", ["cpu", "the accelerator"])
def test_a_budget_saves_batches_on_the_cpu_and_loads_them_to_where_its_own_are(
    accelerator, map_location, tmp_path
):
    model, options = mlp(device=accelerator), {"kl": None, "forward": forward_for(accelerator)}
    optional = {"weights": torch.ones(6, device=accelerator)}
    batches = [mixed_batch(accelerator), optional | mixed_batch(accelerator)]
    reordered = [dict(reversed(mixed_batch(accelerator).items()))]
    saved, other = (
        lk.Budget(lk.Penalty(model, 1.0), each, **options) for each in (batches, reordered)
    )
    assert all(tensor.is_cpu for tensor in trees.leaves(saved.state_dict()))
    torch.save(saved.state_dict(), tmp_path / "budget")
    nn.init.normal_(model[0].weight)
    location = "cpu" if map_location == "cpu" else accelerator
    other.load_state_dict(torch.load(tmp_path / "budget", location))
    assert other.measure() == saved.measure() > 0
    assert all(tensor.is_cpu for tensor in trees.leaves(other.state_dict()))


@pytest.mark.parametrize("model_is_there", [True, False])
def test_the_default_device_changes_no_result(accelerator, model_is_there):
    model = with_lora(llama(), init_lora_weights=False).to(accelerator if model_is_there else "cpu")
    batches = [text_batch(), text_batch(seed=1)]

    def results():
        options = {"forward": lk.causal_lm, "generator": torch.Generator().manual_seed(0)}
        texts = lk.generated_batches(model, samples=2, tokens=3, generator=options["generator"])
        curvature = lk.kronecker(model, batches, rank=2, labels="sampled", **options)
        diagonals = [estimate(model, batches, **options) for estimate in (lk.ewc, lk.scp)]
        penalty = lk.Penalty(model, 1.0)
        penalty.consolidate(curvature | diagonals[0], floor=0.1)
        budget = lk.Budget(penalty, texts, kl=0.1, forward=lk.causal_lm)
        return [texts, curvature, diagonals, penalty.value(), budget.state_dict()["reference"]]

    expected = results()
    with using("default device", torch.device(accelerator)):
        assert_close(results(), expected)


def test_every_new_tensor_names_its_device():
    """Otherwise `torch.set_default_device` decides it."""
    offenders = [
        f"{file.name}:{call.lineno}"
        for file in Path(lk.__file__).parent.rglob("*.py")
        for call in ast.walk(ast.parse(file.read_text()))
        if isinstance(call, ast.Call)
        and ast.unparse(call.func) in {f"torch.{name}" for name in FACTORIES}
        and "device" not in {keyword.arg for keyword in call.keywords}
    ]
    assert offenders == []
