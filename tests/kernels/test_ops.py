"""The ops as torch ops, what they refuse, and `flatten`."""

import pytest
import torch
from torch import nn

import lifelong_kernels as lk
from tests.support.oracle import assert_same
from tests.support.training import SGD, assert_weights_close, identical_mlps, loss_of, train

REGISTERED = torch.ops.lifelong_kernels


def random_lists(count, device="cpu"):
    return [[torch.rand(size, device=device) for size in (5, (2, 3))] for _ in range(count)]


def step_counts(device="cpu"):
    return [torch.zeros((), dtype=torch.float64, device=device) for _ in range(2)]


def test_opcheck(device):
    shared_arguments = ([], 2.0, None, None, False, "auto")
    calls = {
        "apply_momentum_": (
            *random_lists(5, device),
            [],
            [],
            [],
            [0.1, 0.9, 0.0, 0.0, 1.0, 0.0],
            *shared_arguments,
        ),
        "apply_adam_": (
            *random_lists(6, device),
            [],
            step_counts(device),
            [],
            [0.1, 0.9, 0.9, 0.1, 0.0, 0.0, 0.0],
            *shared_arguments,
        ),
        "add_penalty_grad_": (*random_lists(4, device), 2.0, None, "auto"),
        "penalty_value": (*random_lists(3, device), 2.0, "auto"),
        "fold_": (*random_lists(4, device), step_counts(device), 0.5, False, "auto"),
        "squared_norm": (*random_lists(1, device), None, "auto"),
    }
    for name, arguments in calls.items():
        assert set(torch.library.opcheck(getattr(REGISTERED, name), arguments).values()) == {
            "SUCCESS"
        }


@pytest.mark.not_on_stand_in("Inductor writes no code for it")
def test_the_ops_compile_whole_and_a_tensor_lr_does_not_recompile(target):
    def everything(lr, counts, params, grads, m, v, b, anchors):
        options = {"strength": 0.3, "backend": target.backend}
        lk.ops.add_penalty_grad_(params, grads, b, anchors, **options)
        options |= {"importances": b, "anchors": anchors}
        lk.ops.apply_momentum_(params, grads, m, lr=lr, momentum=0.9, nesterov=True, **options)
        lk.ops.apply_adam_(params, grads, m, v, counts, lr=lr, **options)
        return lk.ops.penalty_value(params, **options)

    torch._dynamo.reset()
    results = []
    for run in (everything, torch.compile(everything, fullgraph=True)):
        torch.manual_seed(0)
        tensors = [step_counts(target.device), *random_lists(6, target.device)]
        with torch._dynamo.config.patch(error_on_recompile=True):
            results.append([[run(torch.tensor(lr), *tensors) for lr in (0.1, 0.2)], tensors])
    assert_same(*results)


def tensor_with_shrunk_storage():
    tensor = torch.ones(5)
    tensor.untyped_storage().resize_(4)
    return tensor


BAD_ARGUMENTS = {
    "grads has 1 tensors but params has 2": lambda a: a["grads"].pop(),
    r"momentum needs accums\[0\]": lambda a: a["accums"].clear(),
    r"momentum needs accums\[1\]": lambda a: a["accums"].__setitem__(1, None),
    r"anchors\[1\] has shape \(3, 2\)": lambda a: a["anchors"][1].t_(),
    r"grads\[0\] has an unsupported dtype": lambda a: a["grads"].__setitem__(0, torch.arange(5)),
    r"grads\[0\] is float64 but": lambda a: a["grads"].__setitem__(0, torch.ones(5).double()),
    r"grads\[0\] reaches past": lambda a: a["grads"].__setitem__(0, tensor_with_shrunk_storage()),
    r"accums\[0\] overlaps itself": lambda a: a["accums"].__setitem__(0, torch.ones(1).expand(5)),
    r"accums\[0\] is sparse": lambda a: a["accums"].__setitem__(0, torch.ones(5).to_sparse()),
    "shares memory": lambda a: a["grads"].__setitem__(0, a["accums"][1].view(-1)[1:]),
    "meta device": lambda a: a["grads"].__setitem__(0, torch.ones(5, device="meta")),
    "both an importance and an anchor": lambda a: a.pop("anchors"),
    "a correction is int16": lambda a: a.update(corrections=[p.short() for p in a["params"]]),
    r"steps\[0\] must be one float64": lambda a: a.update(steps=[torch.zeros(())] * 2),
    "dampening needs steps": lambda a: a.update(dampening=0.5),
    "stochastic rounding needs": lambda a: a.update(stochastic=True),
    "lr must lie": lambda a: a.update(lr=-0.1),
    "lr must be finite": lambda a: a.update(lr=torch.tensor(torch.nan)),
    "lr must be one": lambda a: a.update(lr=torch.ones(2)),
    "strength must be": lambda a: a.update(strength=-1.0),
    "backend must be": lambda a: a.update(backend="fast"),
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_input_is_named_before_any_write(message):
    names = ("params", "grads", "accums", "importances", "anchors")
    arguments = {**dict(zip(names, random_lists(5), strict=True)), "lr": 0.1, "momentum": 0.9}
    written = arguments["params"] + arguments["accums"]
    before = [tensor.clone() for tensor in written]
    BAD_ARGUMENTS[message](arguments)
    with pytest.raises(RuntimeError, match=message):
        lk.ops.apply_momentum_(**arguments)
    assert_same(written, before)


def test_inputs_may_share_memory_and_lists_may_be_empty():
    (param, _), (shared, _) = random_lists(2)
    expected = param - shared
    lk.ops.apply_momentum_(
        param, shared, None, lr=1.0, momentum=0.0, importances=shared, anchors=shared
    )
    lk.ops.apply_momentum_([], [], [], lr=1.0, momentum=0.9)
    assert_same(param, expected)
    assert lk.ops.penalty_value([], [], [], strength=1.0) == 0


def test_a_flat_buffer_trains_like_its_tensors(device):
    model, twin = identical_mlps(device=device)
    flat = lk.flatten(model.parameters())
    accum = torch.zeros_like(flat.data)
    for seed in range(3):
        model.zero_grad(set_to_none=seed == 1)
        loss_of(model, seed).backward()
        lk.ops.apply_momentum_(flat.data, flat.grad, accum, **SGD)
    train(twin, torch.optim.SGD(twin.parameters(), **SGD), 3)
    assert_weights_close(model, twin)
    model.float()
    with pytest.raises(RuntimeError, match="flatten again"):
        _ = flat.data


def test_flatten_keeps_values_layouts_and_alignment():
    values = [
        torch.randn(3),
        torch.randn(64),
        torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
    ]
    params = [nn.Parameter(value.bfloat16()) for value in values]
    flat = lk.flatten([*params, params[0]])
    for param, value, view in zip(params, values, flat.views(flat.data), strict=True):
        assert_same(param.data, value.bfloat16())
        assert param.stride() == value.stride() and param.data_ptr() == view.data_ptr()
        assert param.data_ptr() % 64 == 0
    with pytest.raises(ValueError, match=r"parameter 1 is torch\.float32"):
        lk.flatten([params[0], nn.Parameter(values[0])])
