"""Low-rank terms in a Penalty: tasks, the summary, changes to the model, and bad input."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lifelong_kernels as lk
from lifelong_kernels.penalty.weight_digest import weight_digest
from tests.support.lora import curvature_of, llama, with_lora
from tests.support.low_rank import (
    LAYOUTS,
    LowRankInLoss,
    move,
    protected_weights,
    random_curvature,
    weights_of_each_layout,
)
from tests.support.oracle import assert_same


def assert_matches(model, penalty, twin, in_loss):
    model.zero_grad(), penalty.add_to_grads()
    found = [penalty.value(), *(param.grad for param in model.parameters())]
    expected = [in_loss().detach(), *torch.autograd.grad(in_loss(), [*twin.parameters()])]
    assert_close(found, expected, rtol=1e-4, atol=1e-5, check_dtype=False, check_device=False)


def test_tasks_add_up_and_decay(device):
    run = model, penalty, twin, in_loss = protected_weights(device=device, tasks=2)
    for each in penalty, in_loss:
        each.consolidate({"linear": random_curvature(7, rank=9)["linear"]}, decay=0.5)
    move(5, model, twin)
    assert_matches(*run)


def test_online_keeps_one_part_for_each_use_anchored_at_the_current_weights(device):
    """Merging is exact for tasks with the same directions."""
    model, twin = (weights_of_each_layout(device=device) for _ in range(2))
    penalty, in_loss, first = lk.Penalty(model, 1.0), LowRankInLoss(twin, 1.0), random_curvature()
    second = {n: e | {"directions": first[n]["directions"]} for n, e in random_curvature(1).items()}
    penalty.consolidate(first), move(0, model, twin)
    penalty.consolidate(second, decay=0.5, online=True)
    in_loss.consolidate(first), in_loss.consolidate(second, decay=0.5)
    assert penalty.value() == 0 and penalty.is_at_anchor()
    assert [penalty.terms[name].directions.shape[1] for name in ("linear", "tied")] == [5, 10]
    move(1, model, twin)
    assert_matches(model, penalty, twin, in_loss)


def test_a_term_keeps_no_number_for_each_weight():
    model = nn.Linear(512, 1024, bias=False)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(lk.kronecker(model, [torch.randn(16, 512)], labels="sampled", rank=4))
    optimizer = lk.SGD(model.parameters(), penalty=penalty)
    optimizer.step()
    for state in penalty.state_dict(), optimizer.state_dict():
        tensors = [t for t in torch.utils._pytree.tree_leaves(state) if isinstance(t, torch.Tensor)]
        assert sum(t.numel() for t in tensors if t.dim()) == 4 * 512 + 1024 + 4 * 1024


def test_a_weights_own_entry_replaces_its_low_rank_one():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6, bias=False))
    model[1].weight = model[0].weight
    curvature = lk.kronecker(model, [torch.arange(6)], labels="expected")
    for name in "0.weight", "1.weight":
        penalty = lk.Penalty(model, 1.0)
        penalty.consolidate(curvature | {name: torch.ones(6, 4)})
        assert_same(penalty.terms["0.weight"].importance, torch.ones(6, 4))


def test_the_summary_and_the_digest_tell_a_free_move_from_a_protected_one():
    model = nn.Linear(4, 2, bias=False)
    penalty = lk.Penalty(model, 1.0)
    entry = {"directions": 3 * torch.eye(4)[None, :1], "row_importance": torch.ones(1, 2)}
    penalty.consolidate({"weight": entry})
    assert penalty.is_at_anchor()
    model.weight.data[:, 1] += 5
    assert penalty.summary()["weight"] == (1.0, 0.75, 0.0) and not penalty.is_at_anchor()
    model.weight.data[:, 0] += 0.5
    assert penalty.summary()["weight"].drift == pytest.approx(0.5)


def test_the_digest_depends_on_the_values_alone(device):
    weight = torch.randn(300, 1000).bfloat16()
    same = [weight.to(device), weight.double(), weight.T.contiguous().T]
    assert len({weight_digest(each, weight.shape) for each in (weight, *same)}) == 1
    nudged = weight.clone()
    nudged.view(torch.int16)[0, :2] += torch.tensor([1, -1], dtype=torch.int16)
    assert (
        len(
            {
                weight_digest(each, weight.shape)
                for each in (weight, nudged, weight.flip(0), weight.flip(1))
            }
        )
        == 4
    )


def test_terms_follow_a_model_that_is_moved_cast_or_copied(device):
    model, penalty, twin, in_loss = protected_weights(tasks=2)
    assert_matches(model.to(device, torch.float64), penalty, twin, in_loss)
    assert_matches(*copy.deepcopy((model.float(), penalty)), twin, in_loss)


def test_the_gradient_stays_zero_if_the_model_moves_before_it_trains(device):
    model = weights_of_each_layout()
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(random_curvature())
    model.to(device, torch.float64)
    assert penalty.value() == 0


def test_new_rows_and_columns_are_free_and_a_shrunk_weight_is_lost():
    model, penalty, _, _ = protected_weights()
    before = penalty.value()
    for param in model.parameters():
        grown = torch.randn([size + 2 for size in param.shape])
        grown[tuple(map(slice, param.shape))] = param.data
        param.data = grown
    assert penalty.state_dict()["low_rank"]["tied"]["shape"] == (31, 21)
    assert_close(penalty.value(), before)
    model.tied.data = model.tied.data[:5]
    with pytest.raises(ValueError, match="'tied', which has shrunk"):
        penalty.value()
    penalty.release(*penalty.lost)
    assert 0 < penalty.value() < before


def test_a_cast_for_an_evaluation_leaves_the_term_as_it_was():
    model, penalty, _, _ = protected_weights(torch.float64)
    saved, before = copy.deepcopy(model.state_dict()), penalty.value()
    model.float(), penalty.value(), model.double().load_state_dict(saved)
    assert penalty.value() == before


def test_a_huge_decay_saturates():
    model, penalty, _, _ = protected_weights()
    for _ in range(3):
        penalty.consolidate(random_curvature(), decay=1e30)
    lk.SGD(model.parameters(), 0.1, penalty=penalty).step()
    assert all(param.isfinite().all() for param in model.parameters())


def test_a_curvature_serves_the_merged_model_too():
    model = with_lora(llama(), target_modules=["q_proj"], modules_to_save=["lm_head"])
    curvature = curvature_of(model)
    penalty = lk.Penalty(with_lora(model.merge_and_unload(), target_modules=["q_proj"]), 1.0)
    penalty.consolidate(curvature)
    assert "base_model.model.lm_head.weight" in penalty.terms


def test_release_drops_a_term_with_its_floor():
    model = weights_of_each_layout()
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(random_curvature(), floor=0.1)
    assert [*penalty.terms] == [*penalty.summary()] == [*LAYOUTS]
    penalty.release(*LAYOUTS), move(0, model)
    assert not penalty.terms and penalty.value() == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"directions": torch.ones(1, 5, 36)}, "do not fit"),
        ({"directions": torch.ones(5, 37)}, "do not fit"),
        ({"directions": torch.ones(1, 0, 37)}, "do not fit"),
        ({"directions": torch.full((1, 5, 37), torch.nan)}, "NaN"),
        ({"directions": torch.full((1, 5, 37), 1e30)}, "too large"),
        ({"directions": torch.ones(1, 5, 37).half()}, "was cast"),
        ({"row_importance": -torch.ones(1, 53)}, "negative"),
        ({"row_importance": None}, "incomplete"),
        ({"directions": torch.ones(1, 5, 53), "column_importance": torch.ones(1, 37)}, "disagree"),
    ],
)
def test_a_bad_entry_changes_nothing(change, message):
    run = _, penalty, _, _ = protected_weights()
    curvature = random_curvature()
    with pytest.raises(ValueError, match=message):
        penalty.consolidate(curvature | {"linear": curvature["linear"] | change}, online=True)
    assert penalty.tasks == 1
    assert_matches(*run)


def test_a_weight_that_is_not_finite_is_refused():
    model = weights_of_each_layout()
    model.experts.data[1, 2, 3] = torch.inf
    with pytest.raises(ValueError, match="'experts' contains NaN or inf"):
        lk.Penalty(model, 1.0).consolidate(random_curvature())
