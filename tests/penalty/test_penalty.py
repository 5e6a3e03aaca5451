"""Penalty on its own, and attached to torch's optimizers."""

import copy

import pytest
import torch
from torch import nn

import lifelong_kernels as lk
from tests.support.oracle import assert_same
from tests.support.training import (
    SGD,
    PenaltyInLoss,
    assert_weights_close,
    loss_of,
    mlp,
    protected_mlp,
    random_importance,
    train,
    weights,
)


@torch.no_grad()
def wander(model):
    for param in model.parameters():
        param.add_(torch.randn_like(param))


def assert_equals_in_loss(model, penalty, in_loss, **tolerances):
    model.zero_grad()
    penalty.add_to_grads()
    params = list(model.parameters())
    expected = torch.autograd.grad(in_loss(), params)
    torch.testing.assert_close([p.grad for p in params], list(expected), **tolerances)
    torch.testing.assert_close(penalty.value(), in_loss().double(), **tolerances)


@pytest.mark.parametrize(
    ("decay", "online"), [(1.0, False), (0.5, False), (0.5, True), (0.0, False)]
)
def test_folded_tasks_equal_their_sum(target, decay, online):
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
        wander(model)
    assert_equals_in_loss(model, penalty, in_loss)
    assert not penalty.value().requires_grad


def test_a_compact_penalty_is_bfloat16_and_close(device):
    model = mlp(torch.float32, device)
    penalty, in_loss = lk.Penalty(model, 1.0, compact=True), PenaltyInLoss(model, 1.0)
    importance = random_importance(model)
    penalty.consolidate(importance), in_loss.consolidate(importance)
    wander(model)
    assert_equals_in_loss(model, penalty, in_loss, rtol=0.01, atol=0.01)
    assert penalty.state_dict()["importance"]["0.weight"].dtype == torch.bfloat16


def test_one_number_is_l2_sp_and_strength_can_change():
    model = mlp()
    penalty, anchors = lk.Penalty(model, 1.0), weights(model)
    assert penalty.value() == 0
    penalty.consolidate(0.5)
    wander(model)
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


def test_a_parameter_that_left_must_be_released():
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


def test_summary():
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


def test_other_bad_input():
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


STOCK = {
    "SGD": lambda params: torch.optim.SGD(params, **SGD),
    "fused SGD": lambda params: torch.optim.SGD(params, **SGD, fused=True),
    "fused AdamW": lambda params: torch.optim.AdamW(params, 0.01, fused=True),
    "RMSprop": lambda params: torch.optim.RMSprop(params, 0.001),
    "ours": lambda params: lk.SGD(params, **SGD),
}


@pytest.mark.parametrize("how", ["plain", "closure", "scaler"])
@pytest.mark.parametrize("make", STOCK.values(), ids=STOCK)
def test_attach_equals_the_penalty_in_the_loss(device, make, how):
    model, penalty, twin, in_loss = protected_mlp(torch.float32, device)
    optimizer = make(model.parameters())
    penalty.attach(optimizer)
    scaler = torch.amp.GradScaler(device, enabled=how == "scaler")
    for seed in range(4):

        def closure(seed=seed):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, seed)).backward()

        if how == "closure":
            optimizer.step(closure) if seed % 2 else optimizer.step(closure=closure)
        else:
            closure(), scaler.step(optimizer), scaler.update()
    train(twin, make(twin.parameters()), 4, in_loss)
    assert_weights_close(model, twin)


def test_attach_gives_a_line_search_the_whole_objective():
    model, penalty, twin, in_loss = protected_mlp()
    for net, extra in ((model, lambda: 0), (twin, in_loss)):
        optimizer = torch.optim.LBFGS(net.parameters(), max_iter=5, line_search_fn="strong_wolfe")
        if net is model:
            penalty.attach(optimizer)

        def closure(net=net, extra=extra):
            net.zero_grad()
            loss = loss_of(net, 0) + extra()
            loss.backward()
            return loss

        optimizer.step(closure)
    assert_weights_close(model, twin)


@pytest.mark.parametrize("kind", [torch.optim.SGD, lk.SGD])
def test_maximize_still_pulls_towards_the_anchor(kind):
    model, penalty, *_ = protected_mlp()
    optimizer = kind(model.parameters(), 0.1, maximize=True)
    penalty.attach(optimizer)
    before = penalty.value()
    optimizer.step()
    assert penalty.value() < before and model[0].bias.grad is None


@pytest.mark.parametrize(("nesterov", "limit"), [(True, 3.8 / 2.8), (False, 3.8)])
def test_stock_sgd_past_its_bound_raises_before_the_step(nesterov, limit):
    model = mlp()
    penalty = lk.Penalty(model, 0.99 * limit)
    penalty.consolidate(1.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, 0.9, nesterov=nesterov)
    penalty.attach(optimizer)
    train(model, optimizer, 1)
    penalty.strength, before = 1.01 * limit, weights(model)
    with pytest.raises(RuntimeError, match=r"lk\.SGD"):
        train(model, optimizer, 1)
    assert_same(weights(model), before)


def test_the_penalty_cannot_count_twice():
    model, penalty, *_ = protected_mlp()
    optimizer = lk.SGD(model.parameters(), penalty=penalty)
    with pytest.raises(ValueError, match="already"):
        penalty.attach(optimizer)
    with pytest.raises(RuntimeError, match="twice"):
        penalty.add_to_grads()
    del optimizer
    penalty.add_to_grads()
    assert model[0].bias.grad.any()


def test_attach_counts_once_where_a_subclass_calls_super():
    class Subclass(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model, penalty, twin, in_loss = protected_mlp()
    reference, optimizer = (
        torch.optim.SGD(twin.parameters(), 0.1),
        Subclass(model.parameters(), 0.1),
    )
    penalty.attach(optimizer)
    train(model, optimizer, 2), train(twin, reference, 2, in_loss)
    assert_weights_close(model, twin)
    with pytest.raises(TypeError, match="would lose"):
        copy.deepcopy(optimizer)


def test_a_compact_penalty_keeps_small_tasks(device):
    penalty = lk.Penalty(nn.Linear(50, 50, device=device), 1.0, compact=True)
    for importance in [1.0] + [1e-3] * 100:
        penalty.consolidate(importance)
    assert penalty.terms["weight"].importance.float().mean().item() == pytest.approx(1.1, abs=0.003)
