"""Steps under low-rank terms: the fused CPU kernel, and the pieces that other devices take."""

import copy

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import lifelong_kernels as lk
from lifelong_kernels.optim import projections
from tests.support.global_state import thread_count
from tests.support.low_rank import (
    LowRankInLoss,
    move,
    protected_weights,
    random_curvature,
    set_gradients,
    weights_of_each_layout,
)
from tests.support.oracle import DTYPES, assert_same
from tests.support.training import OPTIMIZERS, attached_optimizer, mlp, train, weights

CLOSE = {"rtol": 1e-4, "atol": 1e-5, "check_dtype": False, "check_device": False}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that these small weights are cut as large ones are."""
    monkeypatch.setattr(projections, "CPU_PIECE", 1200)
    monkeypatch.setattr(projections, "GPU_PIECE", 1200)


def take_steps(count, model, optimizer, twin, reference, in_loss, before_penalty=lambda: None):
    for seed in range(count):
        set_gradients(seed, model, twin)
        before_penalty()
        in_loss().backward()
        grads = [param.grad.clone() for param in model.parameters()]
        optimizer.step(), reference.step()
        if isinstance(optimizer, lk.SGD | lk.Adam):
            assert_same([param.grad for param in model.parameters()], grads)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_steps_equal_torchs_with_the_penalty_in_the_loss(target, name):
    ours, theirs, settings = OPTIMIZERS[name]
    options = {"backend": target.backend}
    model, penalty, twin, in_loss = protected_weights(device=target.device, tasks=2, **options)
    optimizer = ours(model.parameters(), **settings, penalty=penalty, **options)
    take_steps(2, model, optimizer, twin, theirs(twin.parameters(), **settings), in_loss)
    assert_close(weights(model), weights(twin), **CLOSE)
    assert_close(penalty.value(), in_loss().detach(), **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", [lk.SGD, lk.Adam, torch.optim.SGD])
def test_clipping_and_decay_leave_the_penalty_alone(device, kind, dtype):
    model, penalty, twin, in_loss = protected_weights(dtype, device)
    clip = {} if kind is torch.optim.SGD else {"max_grad_norm": 3.0}
    optimizer = attached_optimizer(
        kind, model, penalty, lr=0.01, weight_decay=0.1, maximize=True, **clip
    )
    reference = getattr(torch.optim, kind.__name__)(twin.parameters(), 0.01, weight_decay=0.1)

    def clip_and_negate():
        torch.nn.utils.clip_grad_norm_(twin.parameters(), clip.get("max_grad_norm", 1e9))
        torch._foreach_neg_([param.grad for param in twin.parameters()])

    take_steps(3, model, optimizer, twin, reference, in_loss, clip_and_negate)
    assert_close(weights(model), weights(twin), **CLOSE)


@pytest.mark.parametrize("strength", [0.5, 1e6])
@pytest.mark.parametrize("kind", [lk.SGD, lk.AdamW])
def test_a_loss_scale_is_undone_and_an_overflow_skips_the_step(device, kind, strength):
    def run(scales):
        model, penalty, _, _ = protected_weights(device=device, strength=strength)
        optimizer = kind(model.parameters(), 0.01, penalty=penalty)
        for scale in scales:
            set_gradients(0, model)
            torch._foreach_mul_([param.grad for param in model.parameters()], scale)
            overflows = scale == torch.inf
            numbers = torch.tensor([2.0 if overflows else scale, overflows], device=device)
            optimizer.grad_scale, optimizer.found_inf = numbers
            optimizer.step()
        return weights(model), optimizer.state_dict()["state"]

    assert_same(run([1024.0, torch.inf, 4.0]), run([1.0, 1.0]))


@pytest.mark.parametrize("compact", [False, True, "8bit"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_storage_follows_float64(device, dtype, compact):
    model, penalty, twin, in_loss = protected_weights(dtype, device, strength=3.0, compact=compact)
    start, settings = weights(twin), {"lr": 0.03, "momentum": 0.9}
    optimizer = lk.SGD(model.parameters(), **settings, penalty=penalty, compact=compact)
    take_steps(4, model, optimizer, twin, torch.optim.SGD(twin.parameters(), **settings), in_loss)
    for found, expected, before in zip(weights(model), weights(twin), start, strict=True):
        assert (found.cpu() - expected).norm() < 0.06 * (expected - before).norm()


@pytest.mark.parametrize("compact", [False, True, "8bit"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tiles_and_threads_change_no_bit_of_a_step(dtype, compact):
    """With no strength, the step is the unprotected one, rounding noise included."""

    def run(threads, strength):
        torch.manual_seed(0)
        model = torch.nn.Linear(172, 1000, bias=False, dtype=dtype)
        penalty = None if strength is None else lk.Penalty(model, strength)
        with thread_count(threads):
            if penalty:
                entry = {
                    "directions": torch.eye(172)[None, :8],
                    "row_importance": torch.ones(1, 1000),
                }
                penalty.consolidate({"weight": entry})
            optimizer = lk.AdamW(model.parameters(), 0.1, penalty=penalty, compact=compact)
            for seed in range(3):
                set_gradients(seed, model), optimizer.step()
        return weights(model)

    assert_same(run(3, 0.0), run(1, None))
    assert_same(run(3, 1.0), run(1, 1.0))


@pytest.mark.parametrize("kind", [lk.SGD, lk.AdamW, torch.optim.AdamW])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_gradient_is_exactly_zero_at_the_anchor(target, dtype, kind):
    """Adam would turn any rounding error into a step as large as the learning rate."""
    if target.interpreted and kind is not lk.AdamW:
        pytest.skip("slow, and the projections are those of the native target")
    model = weights_of_each_layout(dtype, target.device)
    penalty, start = lk.Penalty(model, 1e6, backend=target.backend), weights(model)
    penalty.consolidate(random_curvature()), penalty.consolidate(random_curvature(1))
    options = {} if kind is torch.optim.AdamW else {"backend": target.backend}
    attached_optimizer(kind, model, penalty, lr=0.1, weight_decay=0, **options).step()
    assert_same(weights(model), start)
    assert penalty.value() == 0


@pytest.mark.parametrize("tasks", [1, 2])
@pytest.mark.parametrize("strength", [30.0, 1e4, 1e30])
@pytest.mark.parametrize(
    "settings",
    [{}, {"momentum": 0.5, "nesterov": True}, {"momentum": 0.5, "dampening": 0.5}],
    ids=str,
)
def test_stiff_sgd_reaches_the_minimum(device, settings, strength, tasks):
    """The task pulls each weight to zero. Free directions must get there, at any strength."""
    model, penalty, twin, in_loss = protected_weights(torch.float32, device, strength, tasks)
    optimizer = lk.SGD(model.parameters(), 0.5, **settings, penalty=penalty)
    for _ in range(50):
        for param in model.parameters():
            param.grad = param.detach().clone()
        optimizer.step()
    in_loss.strength = min(strength, 1e11)
    for name in "tied", "transposed_experts":
        param = twin.get_parameter(name)
        tasks_of_param = [task for task in in_loss.tasks if task[0] is param]

        def loss(flat, tasks=tasks_of_param, shape=param.shape):
            only = copy.copy(in_loss)
            only.tasks = [(flat.view(shape), *task[1:]) for task in tasks]
            return only() + flat.square().sum() / 2

        zero = torch.zeros(param.numel(), dtype=torch.float64)
        minimum = -torch.linalg.solve(torch.func.hessian(loss)(zero), torch.func.grad(loss)(zero))
        assert_close(model.get_parameter(name).flatten(), minimum, **CLOSE | {"atol": 2e-3})


@pytest.mark.parametrize("compact", [False, "8bit"])
@pytest.mark.parametrize("floor", [0.0, 0.05])
@pytest.mark.parametrize("kind", [lk.SGD, lk.AdamW])
def test_no_strength_diverges_even_after_a_rate_of_zero(device, kind, floor, compact):
    model = weights_of_each_layout(torch.bfloat16, device)
    penalty = lk.Penalty(model, 9e37, compact=compact)
    penalty.consolidate(random_curvature(), floor=floor)
    move(0, model)
    settings = {"momentum": 0.9, "nesterov": True} if kind is lk.SGD else {}
    optimizer = kind(model.parameters(), 0.0, **settings, penalty=penalty, compact=compact)
    before = penalty.distance()
    for seed in range(30):
        set_gradients(seed, model), optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.02
    assert penalty.distance() < before / 10 and all(w.abs().max() < 10 for w in weights(model))


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("strength", [1e6, 1e9])
def test_a_warm_up_leaves_no_momentum_that_moves_the_free_directions(device, strength, scheduled):
    def change(compact):
        model, penalty, _, _ = protected_weights(torch.float32, device, strength, tasks=2)
        optimizer = lk.SGD(model.parameters(), 0.05, 0.9, penalty=penalty, compact=compact)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-6) if scheduled else None
        start = parameters_to_vector(weights(model))
        for step in range(20):
            if not scheduled:
                optimizer.param_groups[0]["lr"] = 0.05 * min(1e-6 + step / 5, 1)
            optimizer.step(), schedule and schedule.step()
        return parameters_to_vector(weights(model)) - start

    exact = change(compact=False)
    assert (change("8bit") - exact).norm() < exact.norm() / 2


def test_a_floor_is_a_diagonal_term_in_the_same_step(device):
    model, twin = (weights_of_each_layout(torch.float32, device) for _ in range(2))
    penalty, in_loss, curvature = (
        lk.Penalty(model, 2.0),
        LowRankInLoss(twin, 2.0),
        random_curvature(),
    )
    penalty.consolidate(curvature, floor=0.1, low_rank_floor=0.5), in_loss.consolidate(curvature)
    for name, entry in curvature.items():
        directions, importance = entry.values()
        trace = (directions.square().sum((-2, -1)) * importance.sum(-1)).sum()
        in_loss.consolidate({name: float(0.5 * trace / twin.get_parameter(name).numel())})
    move(0, model, twin)
    optimizer = lk.SGD(model.parameters(), 0.02, 0.9, penalty=penalty)
    take_steps(3, model, optimizer, twin, torch.optim.SGD(twin.parameters(), 0.02, 0.9), in_loss)
    assert_close(weights(model), weights(twin), **CLOSE)


@pytest.mark.parametrize("kind", [lk.SGD, torch.optim.SGD])
def test_odd_weights_and_gradients_give_the_same_step(device, kind):
    model, penalty, twin, in_loss = protected_weights(device=device)
    model.linear.data = model.linear.data.T.contiguous().T
    model.filters.data = model.filters.data.contiguous(memory_format=torch.channels_last)
    model.aligned.data = model.aligned.data.repeat_interleave(2, 1)[:, ::2]
    optimizer = attached_optimizer(kind, model, penalty, lr=0.1, momentum=0.9)
    reference = torch.optim.SGD(twin.parameters(), 0.1, 0.9)
    for seed in range(2):
        set_gradients(seed, model, twin)
        for each in model, twin:
            each.tied.grad = None
            each.experts.grad = each.experts.grad.mT.contiguous().mT
            each.one_row.requires_grad_(False).grad = None
        model.transposed.grad, _ = (
            model.transposed.new_ones(1).expand(37, 50),
            twin.transposed.grad.fill_(1),
        )
        in_loss().backward(), optimizer.step(), reference.step()
    assert_close(weights(model), weights(twin), **CLOSE)


def test_torchs_sgd_is_refused_where_it_would_diverge():
    model, penalty, _, _ = protected_weights(strength=100.0)
    with pytest.raises(RuntimeError, match="would diverge"):
        attached_optimizer(torch.optim.SGD, model, penalty, lr=0.1).step()


@pytest.mark.parametrize("compact", [False, "8bit"])
def test_stepping_in_backward_equals_the_ordinary_step(device, compact):
    def run(in_backward):
        torch.manual_seed(0)
        model = mlp(torch.float32, device)
        penalty = lk.Penalty(model, 5.0)
        penalty.consolidate(lk.kronecker(model, [torch.randn(9, 5)], labels="expected", rank=2))
        optimizer = lk.AdamW(model.parameters(), 0.05, penalty=penalty, compact=compact)
        if in_backward:
            optimizer.step_in_backward()
        train(model, optimizer, 4)
        return weights(model)

    assert_same(run(True), run(False))
