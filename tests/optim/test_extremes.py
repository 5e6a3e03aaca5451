"""Strengths, importances and learning rates at the ends of their ranges.

A weight's stiffness is `2 * strength * importance`, the curvature of its penalty.
"""

import pytest
import torch
from torch import nn

import lifelong_kernels as lk


def displaced_param_and_penalty(importance, strength, device="cpu", dtype=torch.float32, **options):
    """Weights at 1, with their anchor at 0."""
    model = nn.ParameterList([torch.zeros(len(importance), dtype=dtype, device=device)])
    penalty = lk.Penalty(model, strength, **options)
    penalty.consolidate({"0": torch.as_tensor(importance)})
    model[0].data += 1
    return model[0], penalty


@pytest.mark.parametrize(("strength", "importance"), [(0.0, 1.0), (1.0, 0.0)])
@pytest.mark.parametrize("kind", [lk.SGD, lk.Adam, lk.AdamW])
def test_a_weight_with_no_gradient_and_no_pull_does_not_decay(device, kind, strength, importance):
    param, penalty = displaced_param_and_penalty([importance] * 3, strength, device)
    optimizer = kind([param], 0.01, weight_decay=0.1, penalty=penalty)
    for _ in range(100):
        optimizer.step()
    assert param.tolist() == [1, 1, 1]


@pytest.mark.parametrize("idle_steps", [1, 20])
@pytest.mark.parametrize("nesterov", [False, True])
def test_a_warm_up_from_zero_never_moves_a_weight_away_from_its_anchor(
    target, nesterov, idle_steps
):
    param, penalty = displaced_param_and_penalty(torch.logspace(-8, 8, 40), 1e12, target.device)
    options = {"nesterov": nesterov, "penalty": penalty, "backend": target.backend}
    optimizer, gap = lk.SGD([param], 0.0, 0.9, **options), torch.ones_like(param)
    for lr in [0.0] * idle_steps + [0.01, 0.02, 0.03]:
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        assert (param.abs() <= gap).all()
        gap = param.detach().abs()
    assert gap.max() < 1e-6


@pytest.mark.parametrize(("importance", "strength"), [(1e30, 1e9), (1.0, 9e37), (1.0, 5e23)])
@pytest.mark.parametrize(("kind", "options"), [(lk.SGD, {"momentum": 0.9}), (lk.Adam, {})])
def test_any_stiffness_stays_finite_and_training_goes_on_after_release(
    device, kind, options, importance, strength
):
    param, penalty = displaced_param_and_penalty([importance, importance, 0.0], strength, device)
    param.data[0] = 0
    optimizer = kind([param], 0.01, **options, penalty=penalty)
    param.grad = torch.ones_like(param)
    for _ in range(300):
        optimizer.step()
    assert param[:2].abs().max() < 0.01 and param.isfinite().all() and penalty.value().isfinite()
    penalty.release("0")
    for _ in range(30):
        optimizer.step()
    assert (param < -0.1).all() and (param > -50).all()


def test_a_strength_beyond_float32_is_refused():
    with pytest.raises(ValueError, match="strength must be below"):
        displaced_param_and_penalty([1.0], 1e39)


def test_an_attached_optimizer_refuses_a_stiffness_that_would_overflow_it():
    param, penalty = displaced_param_and_penalty([1e12], 1e12)
    optimizer = torch.optim.Adam([param])
    penalty.attach(optimizer)
    with pytest.raises(RuntimeError, match=r"lk\.AdamW"):
        optimizer.step()
    param.requires_grad_(False)
    optimizer.step()
    assert param == 1


def test_importances_and_float16_gradients_saturate(target):
    param, penalty = displaced_param_and_penalty(
        [3e38, 1.0], 1e6, target.device, torch.float16, backend=target.backend
    )
    for _ in range(5):
        penalty.consolidate({"0": torch.tensor([3e38, 0.0])}, decay=2.0)
    param.data += 1
    penalty.add_to_grads()
    assert param.grad.tolist() == [2**15] * 2
    penalty.load_state_dict(penalty.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_compact_anchor_equals_its_weight(target, dtype):
    model = nn.Linear(9, 9).to(target.device, dtype)
    penalty = lk.Penalty(model, 1e6, compact=True, backend=target.backend)
    for _ in range(2):
        model.weight.data *= 1.1
        penalty.consolidate(1.0, online=True)
        penalty.add_to_grads()
        assert penalty.value() == 0 and not model.weight.grad.any()
