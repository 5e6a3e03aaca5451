"""What the estimators mean, what they take, and what they leave alone."""

import copy
import weakref
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lifelong_kernels as lk
from tests.support.architectures import Net, llama
from tests.support.importance_oracle import each_estimator
from tests.support.oracle import assert_same
from tests.support.training import mlp


@pytest.fixture
def data():
    return torch.randn(11, 5, dtype=torch.float64), torch.randint(3, (11,))


def batched(data, size):
    return list(zip(*(tensor.split(size) for tensor in data), strict=True))


def squared_gradients(model, values):
    """The sum, over the values, of each one's squared gradient."""
    names, params = zip(*model.named_parameters(), strict=True)
    grads = [torch.autograd.grad(value, params, retain_graph=True) for value in values]
    return {name: sum(grad[i] ** 2 for grad in grads) for i, name in enumerate(names)}


def scalar_model(dtype=torch.float32):
    return nn.Linear(1, 1, bias=False).to(dtype), lambda model, x: model(x)[:, 0]


def test_opposite_gradients_do_not_cancel():
    model, log_prob = scalar_model()
    assert lk.ewc(model, [torch.tensor([[1.0], [-1.0]])], log_prob=log_prob)["weight"] == 1


@pytest.mark.parametrize("size", [300.0, 1e-5])
def test_float16_gradients_are_squared_in_float32(size):
    model, log_prob = scalar_model(torch.float16)
    importance = lk.ewc(model, [torch.full((2, 1), size).half()], log_prob=log_prob)
    assert importance["weight"].item() == pytest.approx(size**2, rel=0.01)


@each_estimator
def test_batch_size_does_not_matter(device, method, data):
    model = mlp(device=device)
    for size in (1, 4):
        assert_close(method(model, batched(data, size)), method(model, [data]))


@each_estimator
def test_max_samples_cuts_within_a_batch(method, data):
    model, first = mlp(), [tensor[:6] for tensor in data]
    assert_close(method(model, batched(data, 4), max_samples=6), method(model, [first]))


@each_estimator
def test_ignored_samples_do_not_count(method, data):
    model, (x, y) = mlp(), data
    y[:3] = -100
    assert_close(method(model, batched(data, 2)), method(model, [(x[3:], y[3:])]))


@each_estimator
def test_common_forms_of_a_batch_agree(method, data):
    model, (x, y) = Net(lambda m, x: m.body(x), body=mlp()), data
    x = x.float().double()
    expected = method(model, [(x, y)])
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y, y), 3, shuffle=True)
    others = [(x.float(), y.int())], [[x, y[:, None]]], [(x, y.tolist())], [(x, y.float())]
    for batches in (loader, iter([{"x": x, "labels": y}]), [({"x": x}, y)], *others):
        assert_close(method(model, batches), expected)


def test_label_modes(data):
    model, (x, _) = mlp(), data
    log_p = model(x).log_softmax(1)
    predicted = squared_gradients(model, log_p.max(1).values / 11**0.5)
    assert_close(lk.ewc(model, [x], labels="predicted"), predicted)
    fisher = squared_gradients(model, (log_p * (log_p.detach().exp() / 11).sqrt()).flatten())
    assert_close(lk.ewc(model, [x], labels="expected"), fisher)
    assert_close(lk.ewc(model, [x.repeat(3000, 1)], labels="sampled"), fisher, rtol=0.05, atol=0)
    draws = [
        lk.ewc(model, x.split(n), labels="sampled", generator=torch.Generator().manual_seed(1))
        for n in (2, 11)
    ]
    assert_close(*draws)


def test_the_expected_fisher_of_a_sequence_sums_over_all_label_sequences():
    model, x = mlp(), torch.randn(2, 3, 5, dtype=torch.float64)
    log_p = model(x).log_softmax(-1)
    joint = (log_p[:, 0, :, None] + log_p[:, 1, None, :]).flatten()
    expected = squared_gradients(model, joint * (joint.detach().exp() / 2).sqrt())
    targets = torch.tensor([[0, 0, -100]] * 2)
    assert_close(
        lk.ewc(model, [x], forward=lambda m, x: (m(x), targets), labels="expected"), expected
    )


def test_a_batch_that_cannot_be_cut_into_samples(data):
    """The general path must not cut `scale`, which only looks as if it had a row per sample."""
    model = Net(lambda m, x: m.body(x) * m.gain.exp(), body=mlp(), gain=torch.rand(3).double())
    x, scale = data[0][:3], torch.tensor([1.0, 2.0, 3.0])

    def log_prob(model, batch):
        return (model(batch[0]) * batch[1]).sum(1)

    expected = squared_gradients(model, log_prob(model, (x, scale)) / 3**0.5)
    assert_close(lk.ewc(model, [(x, scale)], log_prob=log_prob), expected)


def test_a_time_first_model_whose_first_batch_has_one_step(data):
    model = Net(lambda m, x: m.body(x.transpose(0, 1)).sum(0), body=mlp())
    batches = [(torch.randn(4, steps, 5).double(), data[1][:4]) for steps in (1, 4, 2)]
    singles = [single for batch in batches for single in batched(batch, 1)]
    assert_close(lk.ewc(model, batches), lk.ewc(model, singles))


def test_ragged_samples_whose_first_batch_has_equal_lengths(data):
    model, x, y = mlp(), data[0][:8], data[1][:2]

    def forward(model, batch):
        rows, sizes, targets = batch
        return torch.stack([model[2](bag.mean(0)) for bag in model[:2](rows).split(sizes)]), targets

    batches = [(x, sizes, y) for sizes in ([4, 4], [2, 6])]
    bags = [
        (bag, [len(bag)], y[n : n + 1])
        for _, sizes, _ in batches
        for n, bag in enumerate(x.split(sizes))
    ]
    assert_close(lk.ewc(model, batches, forward=forward), lk.ewc(model, bags, forward=forward))


def test_mas_of_large_float16_outputs():
    model, x = (
        nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1000)),
        torch.randn(4, 64) * 3,
    )
    model[2].weight.data *= 100
    expected = lk.mas(model, [(x, ("names", "are", "no", "targets"))])
    actual = lk.mas(model.half(), [x])
    assert all((actual[name] - b).norm() < 0.02 * b.norm() for name, b in expected.items())
    with pytest.raises(ValueError, match="not finite"):
        lk.mas(model, [x * torch.inf])


@each_estimator
def test_hooks_on_parameters_do_not_run(method, data):
    model = nn.Sequential(mlp(), nn.PReLU().double())
    expected, calls = method(model, [data]), []
    for param in model.parameters():
        (
            param.register_hook(torch.zeros_like),
            param.register_post_accumulate_grad_hook(calls.append),
        )
    assert_same(method(model, [data]), expected)
    assert not calls
    model(data[0]).sum().backward()
    assert len(calls) == 5 and not model[1].weight.grad.any()


@pytest.mark.parametrize("own_generator", [False, True])
def test_scp_reads_the_same_samples_in_every_pass(data, own_generator, monkeypatch):
    model, results = mlp(), []
    for pass_bytes in (1, 1 << 20):
        monkeypatch.setattr(
            import_module("lifelong_kernels.importance.scp"), "EPOCH_BYTES", pass_bytes
        )
        generator = (torch.Generator() if own_generator else torch.default_generator).manual_seed(0)
        options = {"shuffle": True, "generator": generator if own_generator else None}
        results.append(
            lk.scp(model, torch.utils.data.DataLoader(data[0], 2, **options), max_samples=4)
        )
    assert_close(*results)


@pytest.mark.parametrize("pass_bytes", [1, 1 << 20])
def test_scp_squares_the_gradient_of_the_whole_data_sets_mean(data, pass_bytes, monkeypatch):
    monkeypatch.setattr(import_module("lifelong_kernels.importance.scp"), "EPOCH_BYTES", pass_bytes)
    model = mlp()
    expected = squared_gradients(model, model(data[0]).mean(0) / 3**0.5)
    assert_close(lk.scp(model, batched(data, 4)), expected)


def test_scp_takes_random_slices_of_many_outputs():
    model, batch, forward, _ = llama()
    generator = torch.Generator().manual_seed(3)
    actual = lk.scp(model.double(), [batch], forward=forward, slices=4, generator=generator)
    logits, targets = forward(model, batch)
    slices = F.normalize(torch.randn(4, 23, generator=generator.manual_seed(3))).double()
    assert_close(actual, squared_gradients(model, slices @ logits[targets != -100].mean(0) / 2))


def test_scp_makes_several_passes_over_an_iterator(data, monkeypatch):
    monkeypatch.setattr(import_module("lifelong_kernels.importance.scp"), "EPOCH_BYTES", 1)
    model = mlp()
    assert_close(lk.scp(model, iter(batched(data, 4))), lk.scp(model, [data]))


@each_estimator
@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(device, method, fails, data):
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))
    model.to(device)[3].eval()
    grad = model[0].weight.grad = torch.ones_like(model[0].weight)
    before = copy.deepcopy(model.state_dict())
    if fails:
        with pytest.raises(RuntimeError):
            method(model, [data, (torch.ones(2, 9), data[1][:2])])
    else:
        assert_close(method(model, [data]), method(copy.deepcopy(model).eval(), [data]))
    assert_same(model.state_dict(), before)
    assert [module.training for module in model] == [True, True, True, False]
    assert model[0].weight.grad is grad and (grad == 1).all() and model[0].bias.grad is None


@each_estimator
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_frozen_and_unused_layers_with_gradients_off(method, context, data):
    model = Net(lambda m, x: m.body(x), body=mlp(), unused=nn.Linear(2, 2).double())
    expected = method(model, [data])
    model.body[0].requires_grad_(False)
    with context():
        actual = method(model, [data])
    assert_close(actual, {name: b for name, b in expected.items() if "body.0" not in name})
    assert not actual["unused.weight"].any() and actual["body.2.bias"].all()


@each_estimator
def test_a_compiled_model(method, data):
    model = mlp()
    actual = method(torch.compile(model), [data])
    assert_same(actual, {f"_orig_mod.{name}": b for name, b in method(model, [data]).items()})


@each_estimator
def test_activations_are_freed_before_the_next_forward_pass(method):
    outputs = []

    def forward(model, x):
        assert not any(output() is not None for output in outputs)
        hidden = model[:2](x)
        outputs.append(weakref.ref(hidden))
        return model[2](hidden), torch.zeros(len(x))

    method(mlp(), [torch.randn(4, 5).double()] * 4, forward=forward)
    assert len(outputs) == 4 + 5  # one check for each batch, and two for the first


X, Y = torch.ones(2, 5), torch.zeros(2)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "no sample"),
        (X, {}, r"pass \[batch\]"),
        ([X], {}, "needs numeric targets"),
        ([(X, Y + 3)], {}, "classes from 0 to 2"),
        ([(X, Y + 0.5)], {}, "classes from 0 to 2"),
        ([(X, torch.full((2, 3), 2.0))], {}, "log_prob"),
        ([(X, torch.full((2, 3), 2.0))], {"likelihood": "bernoulli"}, "from 0 to 1"),
        ([(X, Y)], {"likelihood": "bernoulli"}, "a target for each logit"),
        ([(X, Y)], {"likelihood": "normal"}, "likelihood must be"),
        ([(X, Y - 100)], {}, "the integer -100"),
        ([(X, Y[:1])], {"forward": lambda m, b: m(b[0]), "split": True}, "a row for each sample"),
        ([(X[None], Y[None])], {}, "causal_lm"),
        ([(X, Y)], {"labels": "best"}, "labels must be"),
        ([(X, Y)], {"max_samples": 0}, "max_samples"),
        ([X.double()], {"log_prob": lambda m, x: m(x)}, "one number for each sample"),
        ([X.double()], {"log_prob": lambda m, x: m(x).sum()}, "samples along dimension 0"),
        ([X.double()], {"forward": lambda m, x: (m(x)[:, :1], Y)}, "no classes"),
        (
            [X.double()],
            {"forward": lambda m, x: m(x).repeat(1, 2000), "labels": "expected"},
            "limit",
        ),
    ],
)
def test_bad_input_names_the_cause(batches, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lk.ewc(mlp(), batches, **options)


@each_estimator
def test_token_outputs_need_a_forward(method):
    model, batch, *_ = llama()
    with pytest.raises(ValueError, match="causal_lm"):
        method(model, [batch])
