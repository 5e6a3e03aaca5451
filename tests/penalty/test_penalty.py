"""`lk.Penalty` with diagonal terms: consolidating, the value, the gradient and the summary."""

import copy

import pytest
import torch
from torch import nn

import lifelong_kernels as lk
from tests.support.oracle import assert_same
from tests.support.training import PenaltyInLoss, mlp, protected_mlp, random_importance, weights


@torch.no_grad()
def perturb(model):
    for param in model.parameters():
        param.add_(torch.randn_like(param))


def assert_matches_penalty_in_loss(model, penalty, in_loss, **tolerances):
    model.zero_grad()
    penalty.add_to_grads()
    params = list(model.parameters())
    expected = torch.autograd.grad(in_loss(), params)
    torch.testing.assert_close([p.grad for p in params], list(expected), **tolerances)
    torch.testing.assert_close(penalty.value(), in_loss().double(), **tolerances)


@pytest.mark.parametrize(
    ("decay", "online"), [(1.0, False), (0.5, False), (0.5, True), (0.0, False)]
)
def test_consolidated_tasks_equal_the_sum_of_their_penalties(target, decay, online):
    model = mlp(device=target.device)
    penalty, in_loss = lk.Penalty(model, 3.0, backend=target.backend), PenaltyInLoss(model, 3.0)
    for task in range(3):
        importance = {name: b * (b > 0.3) for name, b in random_importance(model).items()}
        if task:
            del importance[list(importance)[task]]
        penalty.consolidate(importance, decay=decay, online=online)
        in_loss.tasks = [
            (p, b * decay, p.data.clone() if online else a) for p, b, a in in_loss.tasks
        ]
        in_loss.consolidate(importance)
        perturb(model)
    assert_matches_penalty_in_loss(model, penalty, in_loss)
    assert not penalty.value().requires_grad


def test_a_compact_penalty_is_bfloat16_and_close(device):
    model = mlp(torch.float32, device)
    penalty, in_loss = lk.Penalty(model, 1.0, compact=True), PenaltyInLoss(model, 1.0)
    importance = random_importance(model)
    penalty.consolidate(importance), in_loss.consolidate(importance)
    perturb(model)
    assert_matches_penalty_in_loss(model, penalty, in_loss, rtol=0.01, atol=0.01)
    assert penalty.state_dict()["importance"]["0.weight"].dtype == torch.bfloat16


def test_a_scalar_importance_gives_l2_sp_and_the_strength_can_change():
    model = mlp()
    penalty, anchors = lk.Penalty(model, 1.0), weights(model)
    assert penalty.value() == 0
    penalty.consolidate(0.5)
    perturb(model)
    penalty.strength = 4
    gaps = [(p - a).square().sum() for p, a in zip(weights(model), anchors, strict=True)]
    torch.testing.assert_close(penalty.value(), 2 * sum(gaps))


def test_importance_of_any_layout_and_dtype():
    model = mlp()
    penalties = [lk.Penalty(model, 1.0) for _ in range(5)]
    b = torch.randint(3, (7, 5))
    forms = (
        b.double(),
        b,
        b.half().T.contiguous().T,
        b.float().to_sparse(),
        b.float().requires_grad_(),
    )
    for penalty, form in zip(penalties, forms, strict=True):
        penalty.consolidate({"0.weight": form})
        assert_same(penalty.state_dict()["importance"], {"0.weight": b.double()})


@pytest.mark.parametrize("in_place", [False, True])
def test_grown_rows_and_new_heads_are_free_until_consolidated(device, in_place):
    model = nn.ModuleDict({"words": nn.Embedding(10, 2)}).to(device)
    penalty = lk.Penalty(model, 0.5)
    penalty.consolidate(1.0)
    optimizer = lk.SGD(model.parameters(), 0.25, 0.5, penalty=penalty)
    optimizer.step()
    start = torch.cat([model.words.weight.data, torch.ones(2, 2, device=device)])
    if in_place:
        model.words.weight.data = start + 1
    else:
        model.words.weight = nn.Parameter(start + 1)
        optimizer = lk.SGD(model.parameters(), 0.25, 0.5, penalty=penalty)
    model["head"] = nn.Linear(2, 1).to(device)
    optimizer.add_param_group({"params": model.head.parameters()})
    head = weights(model.head)
    optimizer.step()
    moved = (model.words.weight - start)[:, 0].tolist()
    assert moved == pytest.approx([0.75] * 10 + [1, 1])
    assert_same(weights(model.head), head)
    penalty.consolidate(1.0)
    assert [row.unprotected_share for row in penalty.summary().values()] == [0, 0, 0]


def test_a_parameter_that_left_the_model_must_be_released():
    model = mlp()
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1.0)
    assert penalty.value() == 0
    model[2] = nn.Linear(7, 2)
    with pytest.raises(ValueError, match=r"release\('2.weight'\)"):
        penalty.value()
    penalty.release("2.weight", "2.bias")
    assert list(penalty.summary()) == ["0.weight", "0.bias"]


def test_names_match_across_wrappers_and_ties():
    model = nn.ModuleDict(
        {"module": nn.Linear(2, 2, bias=False), "tied": nn.Linear(2, 2, bias=False)}
    )
    model.tied.weight = model.module.weight
    names = ("module.weight", "tied.weight", "_orig_mod.module.module.weight", "module.tied.weight")
    for wrapped in (model, torch.compile(model), nn.DataParallel(model)):
        penalty = lk.Penalty(wrapped, 1.0)
        for name in names:
            penalty.consolidate({name: torch.ones(2, 2)})
        assert_same(penalty.state_dict()["importance"], {"module.weight": torch.full((2, 2), 4.0)})


def test_the_summary_gives_importance_share_unprotected_share_and_drift():
    model = nn.Linear(2, 2)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(
        {"weight": torch.tensor([[1.0, 2], [0, 0]]), "bias": torch.tensor([0.5, 0.5])}
    )
    model.weight.data += torch.tensor([[2.0, -2], [9, 9]])
    summary = penalty.summary()
    assert summary == {"weight": pytest.approx((0.75, 0.5, 2)), "bias": (0.25, 0, 0)}
    assert str(summary).splitlines()[1].split() == ["weight", "75.0%", "50.0%", "2.00e+00"]


@pytest.mark.parametrize(
    ("importance", "message"),
    [
        *(
            ({"2.bias": torch.tensor([1, bad, 1])}, "'2.bias'.*NaN")
            for bad in (torch.nan, torch.inf, -1)
        ),
        ({"2.bias": torch.full((3,), 1e300, dtype=torch.float64)}, "'2.bias'"),
        ({"2.bias": torch.ones(2)}, r"'2.bias'.*shape \(2,\)"),
        ({"2.bais": torch.ones(3)}, "'2.bais'.*did you mean '2.bias'"),
        ({"module.0.bias": torch.ones(7)}, "twice"),
        ({"2.bias": None}, "real tensor"),
        (-1.0, "importance"),
        (torch.ones(3), "importance"),
    ],
)
def test_bad_importance_changes_nothing(device, importance, message):
    _, penalty, *_ = protected_mlp(device=device)
    before = copy.deepcopy(penalty.state_dict())
    if isinstance(importance, dict):
        importance = {"0.bias": torch.ones(7), **importance}
    with pytest.raises((ValueError, TypeError), match=message):
        penalty.consolidate(importance)
    assert_same(penalty.state_dict()["importance"], before["importance"])
    assert_same(penalty.state_dict()["anchor"], before["anchor"])


def test_bad_arguments_and_nan_weights_are_refused():
    model = mlp()
    with pytest.raises(ValueError, match="strength"):
        lk.Penalty(model, -1.0)
    with pytest.raises(TypeError, match="model"):
        lk.Penalty(model.parameters(), 1.0)
    with pytest.raises(ValueError, match="covers no parameter"):
        lk.Penalty(model, 1.0).consolidate({})
    model[0].bias.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"parameter '0\.bias' contains NaN"):
        lk.Penalty(model, 1.0).consolidate(1.0)


def test_small_importances_accumulate_in_a_compact_penalty(device):
    penalty = lk.Penalty(nn.Linear(50, 50, device=device), 1.0, compact=True)
    for importance in [1.0] + [1e-3] * 100:
        penalty.consolidate(importance)
    assert penalty.terms["weight"].importance.float().mean().item() == pytest.approx(1.1, abs=0.003)
