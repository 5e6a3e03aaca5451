"""`penalty.attach(optimizer)`, compared with the same penalty in the loss."""

import copy

import pytest
import torch

import lifelong_kernels as lk
from tests.support.oracle import assert_same
from tests.support.training import (
    SGD,
    assert_weights_close,
    loss_of,
    mlp,
    protected_mlp,
    train,
    weights,
)

OPTIMIZER_FACTORIES = {
    "SGD": lambda params: torch.optim.SGD(params, **SGD),
    "fused SGD": lambda params: torch.optim.SGD(params, **SGD, fused=True),
    "fused AdamW": lambda params: torch.optim.AdamW(params, 0.01, fused=True),
    "RMSprop": lambda params: torch.optim.RMSprop(params, 0.001),
    "ours": lambda params: lk.SGD(params, **SGD),
}


@pytest.mark.parametrize("how", ["plain", "closure", "scaler"])
@pytest.mark.parametrize("make", OPTIMIZER_FACTORIES.values(), ids=OPTIMIZER_FACTORIES)
def test_attach_equals_the_penalty_in_the_loss(device, make, how):
    model, penalty, reference_model, in_loss = protected_mlp(torch.float32, device)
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
    train(reference_model, make(reference_model.parameters()), 4, in_loss)
    assert_weights_close(model, reference_model)


def test_attach_gives_a_line_search_the_whole_objective():
    model, penalty, reference_model, in_loss = protected_mlp()
    for net, extra in ((model, lambda: 0), (reference_model, in_loss)):
        optimizer = torch.optim.LBFGS(net.parameters(), max_iter=5, line_search_fn="strong_wolfe")
        if net is model:
            penalty.attach(optimizer)

        def closure(net=net, extra=extra):
            net.zero_grad()
            loss = loss_of(net, 0) + extra()
            loss.backward()
            return loss

        optimizer.step(closure)
    assert_weights_close(model, reference_model)


@pytest.mark.parametrize("kind", [torch.optim.SGD, lk.SGD])
def test_maximize_still_pulls_towards_the_anchor(kind):
    model, penalty, *_ = protected_mlp()
    optimizer = kind(model.parameters(), 0.1, maximize=True)
    penalty.attach(optimizer)
    before = penalty.value()
    optimizer.step()
    assert penalty.value() < before and model[0].bias.grad is None


@pytest.mark.parametrize(("nesterov", "limit"), [(True, 3.8 / 2.8), (False, 3.8)])
def test_torch_sgd_past_its_stability_limit_raises_before_the_step(nesterov, limit):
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

    model, penalty, reference_model, in_loss = protected_mlp()
    reference_optimizer, optimizer = (
        torch.optim.SGD(reference_model.parameters(), 0.1),
        Subclass(model.parameters(), 0.1),
    )
    penalty.attach(optimizer)
    train(model, optimizer, 2), train(reference_model, reference_optimizer, 2, in_loss)
    assert_weights_close(model, reference_model)
    with pytest.raises(TypeError, match="would lose"):
        copy.deepcopy(optimizer)
