"""The native table notices every change between two calls, and rebuilds only the changed rows."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import lifelong_kernels as lk
from lifelong_kernels._native import buffers
from tests.support.oracle import assert_same
from tests.support.training import SGD, mlp, protected_mlp, random_importance, train, weights


def sgd_after_one_step(count=2, **options):
    params = [nn.Parameter(torch.ones(4, 4)) for _ in range(count)]
    for param in params:
        param.grad = torch.ones(4, 4)
    optimizer = lk.SGD(params, 0.5, 0.5, **options)
    optimizer.step()
    return params, optimizer


@pytest.mark.parametrize("size", [0, 8])
@pytest.mark.parametrize("shrunk_name", ["params", "grads", "momentum_buffer"])
def test_a_storage_that_shrinks_after_a_step_is_refused(shrunk_name, size):
    (first, second), optimizer = sgd_after_one_step()
    optimizer.state[second]["momentum_buffer"] = buffer = torch.ones(4, 4)
    optimizer.step()
    before = first.detach().clone()
    tensor = {"params": second, "grads": second.grad, "momentum_buffer": buffer}[shrunk_name]
    tensor.untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match=rf"{shrunk_name}\[1\] reaches past"):
        optimizer.step()
    assert_same(first.detach(), before)


def test_replacing_a_tensors_data_is_noticed():
    (param, _), optimizer = sgd_after_one_step()
    param.data = param.data.t().contiguous().t()
    optimizer.step()
    optimizer.state[param]["momentum_buffer"].data = torch.arange(16.0).view(4, 4)
    optimizer.step()
    assert_same(param.data, -0.25 - 0.5 * (torch.arange(16.0).view(4, 4) / 2 + 1))


def test_a_non_dense_weight_is_staged_at_every_step():
    whole = torch.ones(4, 4)
    param = nn.Parameter(whole[:, ::2])
    param.grad = torch.ones(4, 2)
    optimizer = lk.SGD([param], 0.5, 0.5)
    optimizer.step(), optimizer.step()
    assert whole[0].tolist() == [-0.25, 1, -0.25, 1]


def test_lazily_conjugated_weights_and_gradients():
    param = nn.Parameter(torch.tensor([1 + 1j]).conj())
    param.grad = torch.tensor([2j]).conj()
    optimizer = lk.SGD([param], 0.5)
    optimizer.step(), optimizer.step()
    assert param.item() == 1 + 1j


def test_weights_that_overlap_are_refused_only_when_both_step():
    whole = torch.ones(6)
    params = [nn.Parameter(whole[:4]), nn.Parameter(whole[2:])]
    optimizer = lk.SGD(params, 1.0)
    for index in (0, 1, 0):
        optimizer.zero_grad()
        params[index].grad = torch.ones(4)
        optimizer.step()
    params[1].grad = torch.ones(4)
    with pytest.raises(RuntimeError, match="shares memory"):
        optimizer.step()
    assert whole.tolist() == [-1, -1, -2, -2, 0, 0]


def test_a_gradient_may_be_another_weight():
    (first, second), optimizer = sgd_after_one_step()
    optimizer.param_groups[0]["momentum"] = 0
    second.grad = first.data
    optimizer.step()
    assert (first == 0).all() and (second == 0.25).all()


SHARED = {
    "one tensor": lambda: [torch.ones(4, 4)] * 2,
    "expanded": lambda: [torch.ones(()).expand(4, 4), torch.ones(4, 4)],
    "overlapping": lambda: [(flat := torch.ones(24))[:16].view(4, 4), flat[8:].view(4, 4)],
    "sparse and transposed": lambda: [torch.ones(4, 4).to_sparse(), torch.ones(4, 4).t()],
}


@pytest.mark.parametrize("grads", SHARED.values(), ids=SHARED)
@pytest.mark.parametrize("optimizer_class", [lk.SGD, torch.optim.SGD])
def test_gradients_may_share_memory(optimizer_class, grads):
    model = nn.ParameterList(torch.zeros(4, 4) for _ in range(2))
    penalty = lk.Penalty(model, 0.25)
    penalty.consolidate(1.0)
    optimizer = optimizer_class(model.parameters(), 0.5)
    penalty.attach(optimizer)
    for param, grad, gap in zip(model, grads(), (2, 4), strict=True):
        param.data += gap
        param.grad = grad
    optimizer.step()
    assert (model[0] == 1).all() and (model[1] == 2.5).all()


@pytest.mark.parametrize("optimizer_class", [lk.AdamW, torch.optim.AdamW])
def test_parameters_that_take_no_part_may_be_anything(optimizer_class):
    model = mlp()
    model.sparse = nn.Parameter(torch.eye(2).to_sparse(), requires_grad=False)
    model.integers = nn.Parameter(torch.arange(3), requires_grad=False)
    model.lazy, model.elsewhere = (
        nn.UninitializedParameter(),
        nn.Parameter(torch.ones(1, device="meta"), False),
    )
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1.0)
    optimizer = optimizer_class(model.parameters())
    penalty.attach(optimizer)
    for _ in range(2):
        model(torch.ones(5).double()).sum().backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert penalty.value() > 0 and len(penalty.summary()) == len(optimizer.state) == 4


def test_rounding_noise_does_not_depend_on_the_other_rows(target):
    results = []
    for first_steps in (False, True):
        params = [nn.Parameter(torch.ones(99).to(target.device, torch.bfloat16)) for _ in range(2)]
        for param in params[1 - first_steps :]:
            param.grad = torch.ones_like(param)
        lk.SGD(params, 1e-3, compact=True, backend=target.backend).step()
        results.append(params[1].data)
    assert_same(*results)
    assert len(results[0].unique()) == 2 and not torch.equal(*params)


def test_a_missing_gradient_rebuilds_no_row(monkeypatch):
    params, optimizer = sgd_after_one_step(3)
    monkeypatch.setattr(
        optimizer, "_prepare_rows", lambda _, rows: pytest.fail(f"{len(rows)} rebuilt")
    )
    for missing in params:
        grad, missing.grad = missing.grad, None
        optimizer.step()
        missing.grad = grad
    assert all((param == params[0]).all() for param in params)
    seen = []
    monkeypatch.setattr(optimizer, "_prepare_rows", lambda _, rows: seen.extend(rows))
    params[1].data = params[1].data.clone()
    optimizer.step()
    assert len(seen) == 1 and seen[0][0] is params[1]


def test_a_released_term_is_freed(monkeypatch):
    made, allocate_bytes = [], buffers.allocate_bytes

    def recording(*arguments):
        made.append(StorageWeakRef((buffer := allocate_bytes(*arguments)).untyped_storage()))
        return buffer

    model = nn.Linear(2048, 2048)
    penalty = lk.Penalty(model, 1.0)
    monkeypatch.setattr(buffers, "allocate_bytes", recording)
    penalty.consolidate(1.0)
    optimizer = lk.SGD(model.parameters(), penalty=penalty)
    optimizer.step(), penalty.value()
    penalty.release("weight")
    assert [buffer.expired() for buffer in made] == [True, False, True, False]


@pytest.mark.parametrize("optimizer_class", [lk.Adam, torch.optim.Adam])
def test_a_dropped_optimizer_is_freed_without_garbage_collection(optimizer_class):
    model, penalty, *_ = protected_mlp()
    # The first optimizer in a process triggers an import, whose frames keep that optimizer alive.
    optimizer_class(model.parameters()).step()
    gc.disable()
    try:
        optimizer = optimizer_class(model.parameters())
        penalty.attach(optimizer)
        train(model, optimizer, 1)
        moment = weakref.ref(optimizer.state[model[0].bias]["exp_avg"])
        del optimizer
        assert moment() is None
    finally:
        gc.enable()


class FailsAt(TorchDispatchMode):
    def __init__(self, count, error):
        super().__init__()
        self.count, self.error = count, error

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count -= 1
        if self.count == -1:
            raise self.error
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_consolidate_is_all_or_nothing_wherever_it_fails(error):
    def attempt(count):
        torch.manual_seed(0)
        model, penalty, *_ = protected_mlp(torch.float32)
        penalty.release("2.bias")
        importance = random_importance(model)
        importance["0.bias"] = importance["0.bias"].double()  # which goes through scratch memory
        try:
            with FailsAt(count, error):
                penalty.consolidate(importance, decay=0.5)
            failed = False
        except error:
            failed = True
        model[2].bias.data += 1
        return failed, (penalty.tasks, len(penalty.terms), penalty.value().item())

    outcomes, count = [], 0
    while (result := attempt(count))[0]:
        outcomes.append(result[1])
        count += 1
    assert set(outcomes) == {outcomes[0], result[1]} and outcomes[0][:2] == (1, 3)


def test_a_step_that_raised_does_not_switch_a_nested_optimizers_penalty_off():
    class Fails(torch.optim.SGD):
        def step(self, closure=None, fail=False):
            if fail:
                raise torch.OutOfMemoryError
            return super().step(closure)

    torch.optim.SGD(mlp().parameters())  # only then does torch wrap the parent's step too
    results = []
    for failures, scheduled in ((0, False), (1, False), (1, True)):
        torch.manual_seed(0)
        model, penalty, *_ = protected_mlp()
        optimizer = Fails(model.parameters(), **SGD)
        if scheduled:
            torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
        penalty.attach(optimizer)
        for _ in range(failures):
            with pytest.raises(torch.OutOfMemoryError):
                optimizer.step(fail=True)
        train(model, optimizer, 2)
        results.append(copy.deepcopy(weights(model)))
    assert_same(results[1:], results[:-1])


@pytest.mark.parametrize("compact", [False, True, "8bit"])
def test_a_non_dense_weight_can_be_consolidated(compact):
    model = nn.ParameterList([torch.ones(4, 64).chunk(2, 1)[0], torch.ones(3)])
    penalty = lk.Penalty(model, 1.0, compact=compact)
    penalty.consolidate({"0": torch.full((4, 32), 2.0), "1": torch.ones(3).double()})
    for param in model:
        param.data += 1
    assert penalty.value() == 2 * 128 + 3
