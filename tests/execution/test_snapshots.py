"""What a pass writes to the model, the batch or the generators reaches no other pass."""

import copy
from collections import UserDict
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lifelong_kernels as lk
from lifelong_kernels._compat import autograd
from lifelong_kernels.execution.randomness import RandomState
from tests.support.architectures import Net
from tests.support.importance_oracle import (
    assert_importance_close,
    each_estimator,
    reference_importance,
    single_samples,
)
from tests.support.oracle import assert_same
from tests.support.training import mlp


def batch(*shape, samples=4):
    return torch.randn(samples, *shape).double(), torch.randint(3, (samples,))


def test_a_random_forward_draws_the_same_in_every_pass():
    model = Net(lambda m, x: m.body(x) * m.gain.exp(), body=mlp(), gain=torch.ones(3).double())
    x, y = batch(5)
    torch.manual_seed(1)
    actual = lk.ewc(model, [x], forward=lambda m, x: (m(x + torch.randn_like(x)), y[: len(x)]))
    torch.manual_seed(1)
    assert_importance_close(
        actual, reference_importance(lk.ewc, model, single_samples((x + torch.randn_like(x), y)))
    )


@each_estimator
@pytest.mark.parametrize("gain", [torch.clone, torch.exp], ids=["fast", "general"])
@pytest.mark.parametrize("how", ["default", "opaque", "split"])
def test_a_forward_that_writes_to_its_batch(method, gain, how, monkeypatch):
    def forward(model, data):
        labels = data.pop("labels")
        return model(**data), labels

    monkeypatch.setattr(import_module("lifelong_kernels.importance.scp"), "EPOCH_BYTES", 1)
    parts = {"body": mlp(), "gain": torch.ones(3).double()}
    model, (x, y) = Net(lambda m, x: m.body(x.mul_(0.5)) * gain(m.gain), **parts), batch(5)
    expected = reference_importance(
        method, model, single_samples((x, y)), lambda m, s: (m(s[0].clone()), s[1])
    )
    options = {} if how == "default" else {"forward": forward, "split": how == "split"}
    for batches in (list, iter):
        data = UserDict(x=x.clone(), labels=y)
        assert_importance_close(method(model, batches([data]), **options), expected)
        assert_same(dict(data), {"x": x, "labels": y})


def test_a_write_to_a_later_batch_alone_is_refused():
    model = Net(lambda m, x: m.body(x.div_(255) if x.max() > 99 else x), body=mlp())
    x, y = batch(5)
    with pytest.raises(ValueError, match="clone its input"):
        lk.ewc(model, [(x, y), (x + 200, y)])


class WritesEverywhere(nn.Module):
    """Writes to everything that it can reach, on the way forward and on the way back."""

    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(9, 5, max_norm=1.0), nn.Linear(5, 3)
        self.scale = nn.Parameter(torch.tensor(3.0))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("large", torch.zeros(1 << 17))
        self.register_buffer("replaced", torch.zeros(2))
        self.register_buffer("returned", torch.zeros(1 << 17))
        self.seen, self.count, self.settings = [], 0, SimpleNamespace(packed=False)

    def forward(self, ids):
        self.layer.weight.data.mul_(0.5)
        self.scale.data = self.scale.data.clamp(max=2)
        self.calls += 1
        self.large.add_(1)
        self.replaced, self.count, self.new = self.replaced + 1, self.count + 1, None
        self.seen.append(len(ids))
        self.settings.packed = True
        output = self.layer(self.table(ids).sum(1)) * self.scale * self.calls * self.count
        if output.requires_grad:
            output.register_hook(lambda grad: grad + 0 * self.returned.add_(1)[0])
        return output


@each_estimator
@pytest.mark.parametrize("fails", [False, True])
def test_whatever_a_pass_writes_is_undone(method, fails):
    model, data = WritesEverywhere().double(), (torch.randint(9, (4, 2)), torch.randint(3, (4,)))
    before, tensors = copy.deepcopy(model), [*model.parameters(), *model.buffers()]
    if fails:
        with pytest.raises(IndexError):
            method(model, [data, (data[0] + 9, data[1])])
    else:
        assert_importance_close(
            method(model, [data, data]), reference_importance(method, before, single_samples(data))
        )
    assert_same(model.state_dict(), before.state_dict())
    assert (model.seen, model.count, model.settings.packed) == ([], 0, False) and not hasattr(
        model, "new"
    )
    assert all(
        a is b for a, b in zip(tensors, [*model.parameters(), *model.buffers()], strict=True)
    )


@each_estimator
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_calibrated_fake_quantizer(method):
    from torch.ao.quantization import FakeQuantize

    model, (x, y) = nn.Sequential(nn.Linear(5, 4), FakeQuantize(), nn.Linear(4, 3)), batch(5)
    model(torch.randn(8, 5) / 2)
    before = copy.deepcopy(model.state_dict())
    assert_importance_close(
        method(model, [(x, y)]),
        reference_importance(method, model, single_samples((x.float(), y))),
        1e-5,
    )
    assert_same(model.state_dict(), before)


def test_no_gradient_is_left_on_tensors_outside_the_model():
    other, (x, y) = nn.Linear(5, 5).double(), batch(5)
    reentrant = torch.utils.checkpoint.checkpoint
    forward = lambda m, x: (reentrant(m, other(x), use_reentrant=True), y[: len(x)])  # noqa: E731
    lk.ewc(mlp(), [x.requires_grad_()], forward=forward)
    assert x.grad is None and other.weight.grad is None


def test_an_output_that_the_user_keeps_is_not_overwritten():
    model, kept, data = mlp(), [], batch(5)
    model.register_forward_hook(lambda module, args, output: kept.append(output.detach()))
    lk.ewc(model, [data])
    assert_same(kept[-1], model(data[0]).detach())


def test_a_replay_rewinds_the_generator_of_each_device(monkeypatch):
    card, states = torch.device("cuda", 1), {}
    fake = SimpleNamespace(
        get_rng_state=states.__getitem__,
        set_rng_state=lambda new, device: states.update({device: new}),
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: fake)
    states[card] = "first pass"
    randomness = RandomState(frozenset({card, torch.device("cpu")}))
    states[card] = "later"
    with randomness.replayed():
        assert states[card] == "first pass"
    assert states[card] == "later"


def test_only_a_tensor_that_nothing_shares_owns_its_memory():
    x = torch.ones(3, requires_grad=True)
    result = x.exp()  # which saves its result
    assert autograd.owns_its_memory(F.relu(x.detach())) and not autograd.owns_its_memory(
        result.detach()
    )
