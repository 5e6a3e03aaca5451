"""`consolidate(floor=...)`, which gives every weight a minimum importance."""

import pytest
import torch
from torch.testing import assert_close

import lifelong_kernels as lk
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
def test_a_floor_adds_a_share_of_the_mean_importance_to_the_given_tensors_only(device, dtype):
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
def test_a_bad_floor_changes_nothing(floor):
    penalty = lk.Penalty(model := mlp(), 1.0)
    with pytest.raises(ValueError, match="floor"):
        penalty.consolidate({"0.bias": torch.full_like(model[0].bias, 100)}, floor=floor)
    assert not penalty.terms


def floor_curvature(curvature, floor):
    """Kronecker factors whose penalty equals what `floor` adds to the penalty of `curvature`."""
    factors = {}
    for name, (c, g) in dense_matrices(curvature).items():
        factors[name] = {
            "inputs": torch.zeros(1, len(c)), "outputs": torch.zeros(1, len(g)),
            "input_diagonal": c.diag().mean().expand(len(c)),
            "output_diagonal": floor * g.diag().mean().expand(len(g)),
        }  # fmt: skip
    return factors


def test_a_floor_on_a_kronecker_term_penalizes_every_direction():
    model = with_lora(llama())
    penalty, in_loss = lk.Penalty(model, 0.3), DensePenaltyInLoss(model, 0.3)
    for seed, floor in enumerate((0.2, 0.0, 0.7)):
        curvature = curvature_of(model, seed)
        penalty.consolidate(curvature, floor=floor, decay=0.5)
        (
            in_loss.consolidate(curvature, decay=0.5),
            in_loss.consolidate(floor_curvature(curvature, floor)),
        )
        perturb(model)
    assert_matches_dense_penalty(model, penalty, in_loss)


def test_merging_online_keeps_the_floors_exactly():
    model = with_lora(llama())
    penalties, curvature = [lk.Penalty(model, 1.0) for _ in range(2)], curvature_of(model)
    for penalty, floor in zip(penalties, (0.0, 0.2), strict=True):
        for _ in range(2):
            penalty.consolidate(curvature, floor=floor, online=True)
    perturb(model)
    floor_matrices = dense_matrices(floor_curvature(curvature, 0.4))
    floor_values = (
        floor_matrices[n][0][0, 0] * floor_matrices[n][1][0, 0] * weight_delta(m).square().sum()
        for n, m in lora_layers(model).items()
    )
    assert_close(penalties[1].value() - penalties[0].value(), sum(floor_values).detach())
