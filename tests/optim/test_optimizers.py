"""`lk.SGD`, `lk.Adam` and `lk.AdamW`, compared with torch's and a penalty in the loss."""

import copy
import weakref

import pytest
import torch
from torch import nn

import lifelong_kernels as lk
from tests.support.oracle import assert_same
from tests.support.training import (
    OPTIMIZERS,
    SGD,
    PenaltyInLoss,
    assert_weights_close,
    identical_mlps,
    loss_of,
    mlp,
    protected_mlp,
    random_importance,
    train,
    weights,
)

each_optimizer = pytest.mark.parametrize(
    ("ours", "theirs", "settings"), OPTIMIZERS.values(), ids=OPTIMIZERS
)


@each_optimizer
def test_training_on_several_tasks_equals_torch_with_the_penalty_in_the_loss(
    target, ours, theirs, settings
):
    model, reference_model = identical_mlps(device=target.device)
    penalty, in_loss = (
        lk.Penalty(model, 0.7, backend=target.backend),
        PenaltyInLoss(reference_model, 0.7),
    )
    optimizer = ours(model.parameters(), **settings, penalty=penalty, backend=target.backend)
    reference_optimizer = theirs(reference_model.parameters(), **settings)
    for _ in range(3):
        train(model, optimizer, 2), train(reference_model, reference_optimizer, 2, in_loss)
        assert_weights_close(model, reference_model)
        assert penalty.value().item() == pytest.approx(torch.as_tensor(in_loss()).item())
        importance = random_importance(model)
        penalty.consolidate(importance), in_loss.consolidate(importance)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"momentum": 0.8, "dampening": 0.3},
        {"dampening": 0.3, "weight_decay": 0.1},
        {"momentum": 0.8, "maximize": True, "weight_decay": torch.tensor(0.125)},
        {"momentum": 0.8, "fused": True},
        {"momentum": 0.8, "foreach": True},
    ],
    ids=str,
)
def test_sgd_options_match_torch(device, settings):
    model, reference_model = identical_mlps(device=device)
    train(model, lk.SGD(model.parameters(), 0.05, **settings), 4)
    train(reference_model, torch.optim.SGD(reference_model.parameters(), 0.05, **settings), 4)
    assert_weights_close(model, reference_model)


def test_groups_that_need_different_state(device):
    models = identical_mlps(device=device)
    settings = [{"dampening": 0.5}, {}, {"momentum": 0.0}, {"nesterov": True}]
    for count in (2, 4):
        for model, kind in zip(models, (lk.SGD, torch.optim.SGD), strict=True):
            groups = [{"params": p, **s} for p, s in zip(model.parameters(), settings, strict=True)]
            train(model, kind(groups[:count], 0.05, 0.9), 3)
    assert_weights_close(*models)


@each_optimizer
def test_groups_schedulers_and_closures(device, ours, theirs, settings):
    models, losses = identical_mlps(device=device), []
    for model, kind in zip(models, (ours, theirs), strict=True):
        optimizer = kind([{"params": model[0].parameters(), "weight_decay": 0.2}], **settings)
        train(model, optimizer, 1)
        optimizer.add_param_group({"params": model[2].parameters()})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=8)
        for seed in range(6):

            def closure(model=model, seed=seed):
                model.zero_grad()
                loss = loss_of(model, seed)
                loss.backward()
                return loss

            loss = optimizer.step(closure)
            scheduler.step()
        losses.append(loss)
    assert_weights_close(*models)
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("has_grad", [lambda t: t % 2, lambda t: t >= 5], ids=["alternate", "late"])
@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [*OPTIMIZERS.values(), (lk.SGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5})],
)
def test_a_gradient_that_is_sometimes_none_matches_torch(device, ours, theirs, settings, has_grad):
    models = identical_mlps(device=device)
    for model, kind in zip(models, (ours, theirs), strict=True):
        optimizer = kind(model.parameters(), **settings)
        for t in range(8):
            optimizer.zero_grad()
            loss_of(model, t).backward()
            if not has_grad(t):
                model[0].weight.grad = None
            optimizer.step()
    assert_weights_close(*models)


@each_optimizer
def test_a_protected_weight_with_no_gradient_steps_without_decay(device, ours, theirs, settings):
    model, penalty, reference_model, in_loss = protected_mlp(device=device)
    ours(model.parameters(), **settings, penalty=penalty).step()
    in_loss().backward()
    theirs(reference_model.parameters(), **{**settings, "weight_decay": 0}).step()
    assert_weights_close(model, reference_model)
    assert all(p.grad is None for p in model.parameters())


@each_optimizer
def test_clipping_and_accumulation_count_the_penalty_once(target, ours, theirs, settings):
    model, penalty, reference_model, in_loss = protected_mlp(device=target.device)
    options = {"penalty": penalty, "max_grad_norm": 0.5, "backend": target.backend}
    optimizer = ours(model.parameters(), **settings, **options)
    reference_optimizer = theirs(reference_model.parameters(), **settings)
    for scale in (1, 0.01):  # the first gradient is clipped, and the second is not
        for net in (model, reference_model):
            net.zero_grad()
            for seed in range(3):
                (loss_of(net, seed) * scale).backward()
        grads = [p.grad.clone() for p in model.parameters()]
        norm = nn.utils.clip_grad_norm_(reference_model.parameters(), 0.5)
        in_loss().backward()
        optimizer.step(), reference_optimizer.step()
        torch.testing.assert_close(optimizer.grad_norm, norm)
        assert_same([p.grad for p in model.parameters()], grads)
    assert_weights_close(model, reference_model)


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"), [(lk.AdamW, {}), (lk.SGD, {"momentum": 0.9, "dampening": 0.5})]
)
def test_grad_scaler_skips_as_if_the_step_never_happened(target, kind, settings, unscale_first):
    runs = []
    for scaled in (True, False):
        torch.manual_seed(0)
        model, penalty, *_ = protected_mlp(torch.float32, target.device)
        options = {"penalty": penalty, "max_grad_norm": 0.5, "backend": target.backend}
        optimizer = kind(model.parameters(), 0.01, **settings, **options)
        scaler = torch.amp.GradScaler(target.device, enabled=scaled)
        for seed in range(0 if scaled else 1, 3):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, seed) * (1 if seed else torch.inf)).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer), scaler.update()
        runs.append([weights(model), optimizer.grad_norm])
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_updates_below_16_bit_precision_accumulate(target, dtype, compact):
    param = nn.Parameter(torch.ones(256, dtype=dtype, device=target.device))
    param.grad = torch.ones_like(param)
    optimizer = lk.SGD([param], lr=6e-4, compact=compact, backend=target.backend)
    for _ in range(100):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(0.94, abs=0.003)


@each_optimizer
def test_parameters_of_other_dtypes_track_the_float32_result(device, ours, theirs, settings):
    start = torch.randn(300).bfloat16().half().float()
    dtypes = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    params = [nn.Parameter(start.to(device, dtype, copy=True)) for dtype in dtypes]
    optimizer = ours(params, **settings)
    for _ in range(30):
        grad = torch.randint(-8, 9, (300,)) / 64
        for param in params:
            param.grad = grad.to(param)
        optimizer.step()
    for param in params[1:]:
        tolerance = max(torch.finfo(param.dtype).eps / 2, 1e-5)
        torch.testing.assert_close(param.float(), params[0].data, rtol=tolerance, atol=1e-5)


def test_compact_state_is_bfloat16_and_the_second_moment_still_decays(device):
    param = nn.Parameter(torch.ones(2000, dtype=torch.bfloat16, device=device))
    optimizer = lk.Adam([param], compact=True)
    param.grad = torch.ones_like(param)
    optimizer.step()
    param.grad.zero_()
    for _ in range(700):
        optimizer.step()
    state = optimizer.state[param]
    assert state.keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert state["exp_avg"].dtype == state["exp_avg_sq"].dtype == torch.bfloat16
    assert state["exp_avg_sq"].float().mean().item() == pytest.approx(1e-3 * 0.999**700, rel=0.01)


def test_state_is_12_bytes_a_weight_whatever_the_number_of_tasks():
    model = mlp(torch.float32)
    penalty = lk.Penalty(model, 1.0)
    optimizer = lk.SGD(model.parameters(), **SGD, penalty=penalty)
    for _ in range(4):
        train(model, optimizer, 1)
        penalty.consolidate(1.0)
        entries = optimizer.state_dict()["state"].values()
        size = sum(t.untyped_storage().nbytes() for entry in entries for t in entry.values())
        assert size == 12 * sum(p.numel() for p in model.parameters())


def test_frozen_weights_stay_put_and_cost_no_state(device):
    model, penalty, *_ = protected_mlp(device=device)
    loss_of(model, 0).backward()  # a stale gradient must not move them either
    model[0].requires_grad_(False)
    optimizer = lk.AdamW(model.parameters(), penalty=penalty)
    before = weights(model[0])
    optimizer.step()
    assert_same(weights(model[0]), before)
    assert set(optimizer.state) == set(model[2].parameters())
    model.requires_grad_(True)[2].requires_grad_(False)
    head = weights(model[2])
    optimizer.step()
    assert_same(weights(model[2]), head)
    assert not torch.equal(model[0].weight, before[0])


def test_plain_tensors_with_a_gradient_are_updated():
    master = torch.ones(3)
    master.grad = torch.ones(3)
    lk.SGD([master], lr=0.5).step()
    assert master.tolist() == [0.5] * 3


@each_optimizer
def test_the_model_may_move_or_reload_after_the_optimizer_was_made(device, ours, theirs, settings):
    model, penalty, reference_model, in_loss = protected_mlp(torch.float32)
    optimizer = ours(model.parameters(), **settings, penalty=penalty)
    reference_optimizer = theirs(reference_model.parameters(), **settings)
    train(model, optimizer, 2), train(reference_model, reference_optimizer, 2, in_loss)
    loaded = mlp().state_dict()
    model.to(device, torch.float64).load_state_dict(loaded)
    reference_model.load_state_dict(loaded)
    train(model, optimizer, 2), train(reference_model, reference_optimizer, 2, in_loss)
    assert_weights_close(model.to("cpu", torch.float32), reference_model)


def test_casting_to_bfloat16_later_adds_a_rounding_correction():
    model = mlp(torch.float32)
    optimizer = lk.SGD(model.parameters(), **SGD)
    train(model, optimizer, 1), train(model.bfloat16(), optimizer, 1)
    assert optimizer.state[model[0].weight]["correction"].any()


def test_the_step_uses_state_that_the_user_cleared_or_replaced():
    models = identical_mlps()
    for model, kind in zip(models, (lk.SGD, torch.optim.SGD), strict=True):
        optimizer = kind(model.parameters(), **SGD)
        train(model, optimizer, 2)
        optimizer.state.clear()
        train(model, optimizer, 2)
        optimizer.state[model[0].bias]["momentum_buffer"] = torch.ones_like(model[0].bias)
        train(model, optimizer, 2)
    assert_weights_close(*models)


def test_channels_last_weights_with_contiguous_gradients(target):
    conv = nn.Conv2d(3, 2, 2, bias=False).to(target.device)
    penalty, importance = lk.Penalty(conv, 0.5), random_importance(conv)
    penalty.consolidate(importance)
    start, grad = conv.weight.detach().clone(), torch.randn_like(conv.weight)
    optimizer = lk.SGD(conv.parameters(), 0.1, 0.5, penalty=penalty, backend=target.backend)
    for _ in range(2):
        conv.weight.grad = grad
        optimizer.step()
        conv.zero_grad(), conv.to(memory_format=torch.channels_last)
    velocity = 1.5 * grad - importance["weight"] * 0.1 * grad
    torch.testing.assert_close(conv.weight.data, start - 0.1 * grad - 0.1 * velocity)
    assert optimizer.state[conv.weight]["momentum_buffer"].stride() == conv.weight.stride()


@pytest.mark.not_on_stand_in("it has no sparse tensors")
def test_sparse_gradients(device):
    embedding = nn.Embedding(10, 4, sparse=True).to(device)
    models = embedding, copy.deepcopy(embedding)
    for model, kind in zip(models, (lk.SGD, torch.optim.SGD), strict=True):
        optimizer = kind(model.parameters(), **SGD)
        for rows in ([1, 2, 2], [5], [1, 9]):
            optimizer.zero_grad()
            model(torch.tensor(rows, device=device)).square().sum().backward()
            optimizer.step()
    assert_weights_close(*models)


@each_optimizer
def test_complex_weights(device, ours, theirs, settings):
    layer = nn.Linear(5, 3, dtype=torch.complex128, device=device)
    reference_model = copy.deepcopy(layer)
    penalty, anchor = lk.Penalty(layer, 0.5), weights(reference_model)
    penalty.consolidate(2.0)
    x = torch.randn(4, 5, dtype=torch.complex128, device=device)
    optimizer = ours(layer.parameters(), **settings, penalty=penalty)
    reference_optimizer = theirs(reference_model.parameters(), **settings)
    for _ in range(3):
        layer.zero_grad(), reference_model.zero_grad()
        layer(x).abs().sum().backward()
        gaps = [
            (p - a).abs().square().sum()
            for p, a in zip(reference_model.parameters(), anchor, strict=True)
        ]
        (reference_model(x).abs().sum() + sum(gaps)).backward()
        optimizer.step(), reference_optimizer.step()
    assert_weights_close(layer, reference_model)


def test_autograd_notices_a_step_before_backward():
    model = mlp()
    optimizer = lk.SGD(model.parameters(), **SGD)
    train(model, optimizer, 1)
    loss = loss_of(model, 0)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("lr", [0.05, torch.tensor(0.05, dtype=torch.float64)], ids=type)
def test_a_schedule_causes_no_recompilation(lr):
    torch._dynamo.reset()
    models = identical_mlps()
    for model, compiled in zip(models, (True, False), strict=True):
        optimizer = lk.AdamW(model.parameters(), copy.deepcopy(lr))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def step(optimizer=optimizer):
            optimizer.step()

        run = torch.compile(step, backend="aot_eager") if compiled else step
        loss_of(model, 0).backward()
        for index in range(5):
            with torch._dynamo.config.patch(error_on_recompile=index > 0):
                run()
            scheduler.step()
    assert_same(*map(weights, models))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (lk.Adam, {"amsgrad": True}, "amsgrad"),
        (lk.AdamW, {"amsgrad": True}, "amsgrad"),
        (lk.SGD, {"differentiable": True}, "differentiable"),
        (lk.SGD, {"lr": -1.0}, "learning rate"),
        (lk.SGD, {"lr": float("nan")}, "lr|learning rate"),
        (lk.SGD, {"max_grad_norm": 0}, "max_grad_norm"),
        (lk.SGD, {"max_grad_norm": -1.0}, "max_grad_norm"),
        (lk.SGD, {"backend": "cuda"}, "backend"),
    ],
)
def test_bad_options_are_refused_by_name(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(mlp().parameters(), **options)


@pytest.mark.parametrize("consolidated", [False, True])
def test_a_penalty_on_another_model_is_an_error(consolidated):
    model, other_model = identical_mlps()
    penalty = lk.Penalty(other_model, 1.0)
    if consolidated:
        penalty.consolidate(1.0)
    with pytest.raises(ValueError, match="protects none"):
        train(model, lk.SGD(model.parameters(), penalty=penalty), 1)
    assert_weights_close(model, other_model)


def test_clipping_survives_a_huge_loss_scale(target):
    param = torch.ones(3, device=target.device, requires_grad=True)
    optimizer = lk.SGD([param], 0.25, max_grad_norm=10.0, backend=target.backend)
    scaler = torch.amp.GradScaler(target.device, init_scale=2.0**100)
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert param.tolist() == [0.75] * 3


def test_a_parameter_that_is_listed_twice_steps_once():
    params = [torch.ones(3, requires_grad=True) for _ in range(2)]
    sum(params).sum().backward()
    with pytest.warns(UserWarning, match="duplicate"):
        lk.SGD([*params, params[0]], 0.25, 0.5).step()
    assert torch.cat(params).tolist() == [0.75] * 6


def test_offloaded_state_is_freed():
    model = mlp()
    optimizer = lk.Adam(model.parameters())
    train(model, optimizer, 1)
    old = weakref.ref(optimizer.state[model[0].bias]["exp_avg"])
    optimizer.state[model[0].bias]["exp_avg"] = old().clone()
    assert old() is None


@pytest.mark.parametrize("kind", [lk.SGD, lk.AdamW, torch.optim.AdamW])
def test_a_captured_step_reads_the_strength_from_memory(target, kind, monkeypatch):
    """A CUDA graph keeps Python numbers from capture time. The Python strength is made wrong here,
    so the results agree only if the step reads the strength tensor."""
    runs = [
        protected_mlp(torch.float32, target.device, backend=target.backend)[:2] for _ in range(2)
    ]
    (model, penalty), (captured_model, captured_penalty) = runs
    (
        captured_model.load_state_dict(model.state_dict()),
        captured_penalty.load_state_dict(penalty.state_dict()),
    )
    options = {} if kind is torch.optim.AdamW else {"backend": target.backend}
    optimizers = [kind(net.parameters(), 0.1, **options) for net, _ in runs]
    for optimizer, (net, net_penalty) in zip(optimizers, runs, strict=True):
        net_penalty.attach(optimizer), train(net, optimizer, 1)
    captured_penalty._device_strength = torch.zeros((), dtype=torch.float64, device=target.device)
    penalty.strength = captured_penalty.strength = 3.0
    train(model, optimizers[0], 1)
    captured_penalty._strength = 0.0
    monkeypatch.setattr(type(captured_penalty), "_is_captured", staticmethod(lambda: True))
    train(captured_model, optimizers[1], 1)
    assert_same(weights(captured_model), weights(model))
