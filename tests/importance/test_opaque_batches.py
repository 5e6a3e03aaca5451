"""The check for interaction in batches that do not say how to take a sample out of them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lifelong_kernels as lk
from lifelong_kernels._compat.indexing import checked_indices
from tests.support.architectures import Net
from tests.support.importance_oracle import assert_importance_close, each_estimator
from tests.support.training import mlp

aten = torch.ops.aten


class RecordIndices(TorchDispatchMode):
    """Notes each indexing op, and whether its indices are in range, before the op runs."""

    def __init__(self):
        super().__init__()
        self.in_range = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is aten.index.Tensor:
            self.note((index, args[0].shape[dim]) for dim, index in enumerate(args[1]))
        elif op is aten.embedding.default:
            self.note([(args[1], len(args[0]))])
        elif op.overloadpacket in (aten.index_select, aten.index_add, aten.gather):
            self.note([(args[2], args[0].shape[args[1]])])
        return op(*args, **kwargs or {})

    def note(self, pairs):
        self.in_range += [bool((i < length).all()) for i, length in pairs if i is not None]


def gradients_within_the_batch(model, log_probs):
    names, params = zip(*model.named_parameters(), strict=True)
    grads = [torch.autograd.grad(each, params, retain_graph=True) for each in log_probs]
    return {n: sum(g[i] ** 2 for g in grads) / len(grads) for i, n in enumerate(names)}


def log_likelihoods(logits, targets):
    return -F.cross_entropy(logits, targets, reduction="none")


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 4), nn.Linear(4, 3)

    def forward(self, x, edges):
        h = self.first(x).tanh()
        return self.second(h.index_add(0, edges[1], h[edges[0]]))


@pytest.mark.parametrize("forward", [None, lambda m, b: (m(b["x"], b["edges"]), b["labels"])])
def test_no_bad_index_reaches_an_op_from_a_graph(forward):
    """On CUDA a bad index would end the process."""
    model = MessagePassing().double()
    edges = torch.tensor([[0, 1, 2, 3, 4, 5, 5], [1, 2, 3, 4, 5, 0, 2]])
    batch = {"x": torch.randn(6, 5).double(), "edges": edges, "labels": torch.randint(3, (6,))}
    with RecordIndices() as recorded:
        actual = lk.ewc(model, [batch, batch], forward=forward)
    assert recorded.in_range and all(recorded.in_range)
    log_probs = log_likelihoods(model(batch["x"], edges), batch["labels"])
    assert_importance_close(actual, gradients_within_the_batch(model, log_probs))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_no_bad_index_reaches_an_op_from_counts(dtype):
    """The counts have a row for each sample, yet copying the last to all rows would overrun `x`."""

    def log_prob(model, batch):
        last_rows = batch["counts"].cumsum(0).long() - 1
        return model(batch["x"][last_rows])[:, 0]

    model = mlp()
    batch = {"x": torch.randn(8, 5).double(), "counts": torch.tensor([1, 2, 5], dtype=dtype)}
    with RecordIndices() as recorded, pytest.raises(ValueError, match="interact"):
        lk.ewc(model, [batch], log_prob=log_prob)
    assert recorded.in_range and all(recorded.in_range)


def centred(x, dim=0):
    return x - x.mean(dim, keepdim=True)


def ids():
    return torch.randint(9, (4, 6))


def floats(*shape):
    return torch.randn(4, *shape).double()


def words(text):
    return [ord(letter) % 9 for letter in text]


# How a batch is made, and how it becomes [samples, 5] by way of `mix`, where no gradient flows.
INPUTS = {
    "floats": (lambda: floats(5), lambda m, b, mix: mix(b)),
    "whole floats": (lambda: floats(5).mul(9).round(), lambda m, b, mix: mix(b) / 9),
    "bytes": (lambda: ids()[:, :5].byte(), lambda m, b, mix: mix(b.double())),
    "numpy": (lambda: np.random.randn(4, 5), lambda m, b, mix: mix(torch.from_numpy(b))),
    "tokens": (ids, lambda m, b, mix: mix(m.frozen(b)).mean(1)),
    "time first": (ids, lambda m, b, mix: mix(m.frozen(b.T), 1).mean(0)),
    "flat tokens": (ids, lambda m, b, mix: mix(m.frozen(b.flatten()).view(-1, 6, 5)).mean(1)),
    "strings": (
        lambda: ["abc", "hij", "xez", "poi"],
        lambda m, b, mix: mix(m.frozen(torch.tensor([*map(words, b)]))).mean(1),
    ),
    "a list of tensors": (lambda: [*floats(5)], lambda m, b, mix: mix(torch.stack(b))),
    "integers": (lambda: ids()[:, :5], lambda m, b, mix: mix(b.double())),
    "two inputs": (lambda: (floats(5), floats(5)), lambda m, b, mix: mix(b[0]) + b[1]),
    "a shared tensor": (lambda: (floats(5), floats(5)[:3]), lambda m, b, mix: mix(b[0]) + b[1][0]),
}


def with_frozen_embedding():
    return Net(None, body=mlp(), frozen=nn.Embedding(9, 5).requires_grad_(False)).double()


@each_estimator
@pytest.mark.parametrize("name", INPUTS)
def test_interaction_that_the_graph_does_not_show_is_refused(method, name):
    (make, features), model, y = INPUTS[name], with_frozen_embedding(), torch.arange(4) % 3

    def forward_with(mix):
        return lambda m, batch: (m.body(features(m, batch["x"], mix)), batch["y"])

    batches = [{"x": make(), "y": y}]
    method(model, batches, forward=forward_with(lambda x, dim=0: x))
    with pytest.raises(ValueError, match="interact"):
        method(model, batches, forward=forward_with(centred))


@pytest.mark.parametrize(
    ("y", "likelihood"),
    [(torch.arange(4) % 3, log_likelihoods), (floats(3), lambda f, y: -(f - y).square().sum(1))],
    ids=["classes", "numbers"],
)
def test_targets_inside_log_prob_hide_no_interaction(y, likelihood):
    with pytest.raises(ValueError, match="interact"):
        lk.ewc(mlp(), [(floats(5), y)], log_prob=lambda m, b: likelihood(m(centred(b[0])), b[1]))


def test_interaction_in_a_later_batch_alone_is_refused():
    batches = [(floats(5), False)] * 4 + [(floats(5), True)]
    with pytest.raises(ValueError, match="interact"):
        lk.mas(mlp(), batches, forward=lambda m, b: m(centred(b[0]) if b[1] else b[0]))


# Independent samples, beside a dimension that is as long as the batch by chance.
COINCIDENCES = {
    "shared prototypes": (lambda: (floats(5), floats(3)), lambda m, b: m.body(b[0]) @ b[1].T),
    "time first": (lambda: floats(4, 5), lambda m, b: m.body(b.cumsum(0).tanh()).mean(0)),
    "positions": (
        lambda: torch.randint(9, (4, 4)),
        lambda m, b: m.body(m.frozen(b) + m.frozen(torch.arange(4))).mean(1),
    ),
}


@pytest.mark.parametrize("name", COINCIDENCES)
def test_a_length_that_equals_the_batch_size_is_no_interaction(name):
    (make, logits), model = COINCIDENCES[name], with_frozen_embedding()
    batch, y = make(), torch.arange(4) % 3
    actual = lk.ewc(model, [batch], forward=lambda m, b: (logits(m, b), y))
    expected = gradients_within_the_batch(model.body, log_likelihoods(logits(model, batch), y))
    assert_importance_close(actual, {f"body.{name}": each for name, each in expected.items()})


def test_a_list_of_three_images_with_three_channels_is_not_refused():
    model = nn.Sequential(nn.Conv2d(3, 2, 2), nn.Flatten()).double()
    images = torch.randn(3, 3, 2, 2).double()
    actual = lk.mas(model, [[*images]], forward=lambda m, b: m(torch.stack(b)))
    assert_importance_close(actual, lk.mas(model, [images]))


def test_a_model_that_draws_random_numbers_is_not_refused():
    x, noise = floats(5), torch.Generator().manual_seed(0)
    importance = lk.mas(
        mlp(), [x], forward=lambda m, x: m(x + torch.randn(x.shape, generator=noise))
    )
    assert all(each.any() for each in importance.values())


def test_sequences_that_are_packed_by_their_lengths_are_not_refused():
    def logits(model, batch):
        packed = nn.utils.rnn.pack_padded_sequence(*batch, batch_first=True, enforce_sorted=False)
        return model(packed)[1][0]

    model, y = nn.GRU(5, 3).double(), torch.arange(4) % 3
    batch = floats(6, 5), torch.tensor([3, 6, 2, 5])
    actual = lk.ewc(model, [batch], forward=lambda m, b: (logits(m, b), y[: len(b[0])]))
    log_probs = log_likelihoods(logits(model, batch), y)
    assert_importance_close(actual, gradients_within_the_batch(model, log_probs))


# Each is safe for a table of 3 by 3 with the index 2, and reads past the table with the index 3.
INDEXING = {
    "index": lambda table, i: table[:, i],
    "after a mask": lambda table, i: table.expand(4, 5, 3, 3)[torch.ones(4, 5).bool(), i],
    "index_put": lambda table, i: table.index_put((i,), table[0]),
    "take": lambda table, i: table.take(3 * i),
    "gather": lambda table, i: table.gather(1, i[None]),
    "index_add": lambda table, i: table.index_add(0, i, table[:1]),
    "embedding": lambda table, i: F.embedding(i, table),
    "max_norm": lambda table, i: F.embedding(i, table, max_norm=1.0),
    "bag": lambda table, i: F.embedding_bag(i[None], table),
    "offsets": lambda table, i: F.embedding_bag(torch.arange(2), table, torch.cat([i * 0, i])),
    "loss": lambda table, i: F.cross_entropy(table[:2], torch.cat([i, torch.tensor([-100])])),
    "masked_scatter": lambda table, i: table.masked_scatter(torch.arange(3) < i, table[:2]),
    "assertion": lambda table, i: torch._assert_async(i < len(table)),
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_is_checked_before_its_op_runs(device, name):
    def run(index):
        table, index = torch.ones(3, 3), torch.tensor([index])
        with checked_indices(), torch.device(device):
            return INDEXING[name](table.to(device), index.to(device))

    assert_close(run(2), INDEXING[name](torch.ones(3, 3), torch.tensor([2])), check_device=False)
    with pytest.raises(IndexError, match=r"index on|aten"):
        run(3)


def test_an_op_whose_range_is_unknown_does_not_run():
    with checked_indices(), pytest.raises(IndexError, match="not known"):
        F.max_unpool1d(torch.ones(1, 1), torch.tensor([[0]]), 2)


def test_unless_the_check_is_not_strict():
    with checked_indices(strict=False):
        assert F.max_unpool1d(torch.ones(1, 1), torch.tensor([[0]]), 2).tolist() == [[1, 0]]


def test_a_loader_may_reuse_the_memory_of_its_batches():
    model, batches, memory = mlp(), [floats(5) for _ in range(3)], floats(5)
    actual = lk.mas(model, map(memory.copy_, batches), forward=lambda m, x: m(x))
    assert_importance_close(actual, lk.mas(model, batches))
