"""`consolidate(floor=...)`, beside the formulas."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lifelong_kernels as lk
from tests.support.checkpoints import FIXTURES
from tests.support.lora import (
    DensePenaltyInLoss,
    assert_matches_dense_penalty,
    curvature_of,
    dense_matrices,
    llama,
    lora_layers,
    perturb,
    weight_delta,
    with_lora,
)
from tests.support.training import mlp, random_importance


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_it_adds_a_share_of_the_mean_to_the_given_tensors_alone(device, dtype):
    model = mlp(device=device)
    penalty, importance = lk.Penalty(model, 1.0), random_importance(model)
    penalty.consolidate(2.0, floor=0.5)
    given = {name: b.to(dtype) for name, b in importance.items() if name != "0.bias"}
    given["2.weight"].zero_()
    penalty.consolidate(given, floor=0.1, decay=0.5)
    mean = torch.cat([b.double().flatten() for b in given.values()]).mean()
    expected = {name: 1.5 + b.double() + 0.1 * mean for name, b in given.items()}
    expected["0.bias"] = torch.full_like(model[0].bias, 1.5)
    assert_close(penalty.state_dict()["importance"], expected)
    assert not given["2.weight"].any()


@pytest.mark.parametrize("floor", [-1.0, float("nan"), 1e37])
def test_a_bad_one_changes_nothing(floor):
    penalty = lk.Penalty(model := mlp(), 1.0)
    with pytest.raises(ValueError, match="floor"):
        penalty.consolidate({"0.bias": torch.full_like(model[0].bias, 100)}, floor=floor)
    assert not penalty.terms


def floored(curvature, floor):
    """The curvature whose term is the floor's alone."""
    flat = {}
    for name, (c, g) in dense_matrices(curvature).items():
        flat[name] = {
            "inputs": torch.zeros(1, len(c)), "outputs": torch.zeros(1, len(g)),
            "input_diagonal": c.diag().mean().expand(len(c)),
            "output_diagonal": floor * g.diag().mean().expand(len(g)),
        }  # fmt: skip
    return flat


def test_a_kronecker_term_holds_the_whole_change_too():
    model = with_lora(llama())
    penalty, in_loss = lk.Penalty(model, 0.3), DensePenaltyInLoss(model, 0.3)
    for seed, floor in enumerate((0.2, 0.0, 0.7)):
        curvature = curvature_of(model, seed)
        penalty.consolidate(curvature, floor=floor, decay=0.5)
        in_loss.consolidate(curvature, decay=0.5), in_loss.consolidate(floored(curvature, floor))
        perturb(model)
    assert_matches_dense_penalty(model, penalty, in_loss)


def test_merging_online_keeps_the_floors_exactly():
    model = with_lora(llama())
    penalties, curvature = [lk.Penalty(model, 1.0) for _ in range(2)], curvature_of(model)
    for penalty, floor in zip(penalties, (0.0, 0.2), strict=True):
        for _ in range(2):
            penalty.consolidate(curvature, floor=floor, online=True)
    perturb(model)
    flat = dense_matrices(floored(curvature, 0.4))
    own = (
        flat[n][0][0, 0] * flat[n][1][0, 0] * weight_delta(m).square().sum()
        for n, m in lora_layers(model).items()
    )
    assert_close(penalties[1].value() - penalties[0].value(), sum(own).detach())


def with_statistics():
    layers = nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3)
    return with_lora(nn.Sequential(*layers), target_modules=["0"], modules_to_save=["2"])


def test_format_3_opens_whole():
    """The fixtures are frozen. They have a floor, held statistics and a budget."""
    saved = torch.load(FIXTURES / "format_3.pt", weights_only=True)
    for way in ("penalty", "optimizer", "file"):
        model = with_statistics()
        model.load_state_dict(saved["model"]), model.train()(saved["x"] + 5)
        penalty = lk.Penalty(model, 0.0)
        optimizer = lk.AdamW(model.parameters(), penalty=penalty)
        if way == "file":
            penalty.load(FIXTURES / "format_3.safetensors")
        else:
            {"penalty": penalty, "optimizer": optimizer}[way].load_state_dict(saved[way])
        budget = lk.Budget(penalty, [saved["x"][:1]], kl=1.0)
        budget.load_state_dict(saved["budget"])
        results = [penalty.value().item(), budget.measure(), model.train()(saved["x"])]
        assert_close(results, saved["results"])
        budget.step()
        assert budget.steps == 7 and len(budget.history) == 7
