"""Samples that interact, or only seem to, must never give a wrong importance."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lifelong_kernels as lk
from tests.support.architectures import Net
from tests.support.importance_oracle import (
    assert_importance_close,
    each_estimator,
    reference_importance,
    single_samples,
)
from tests.support.training import mlp


def batch(*shape, samples=4):
    return torch.randn(samples, *shape).double(), torch.randint(3, (samples,))


@each_estimator
def test_batch_norm_with_no_running_statistics(method):
    norm = nn.BatchNorm1d(2, track_running_stats=False)
    model, data = nn.Sequential(norm, nn.Flatten(), nn.Linear(6, 3)).double(), batch(2, 3)
    for frozen in (False, True):
        norm.requires_grad_(not frozen)
        assert_importance_close(
            method(model, [data]), reference_importance(method, model, single_samples(data))
        )
        # With one value for each channel, a sample cannot be run alone.
        with pytest.raises(ValueError, match="interact"):
            method(nn.Sequential(norm, nn.Linear(2, 3)).double(), [batch(2)])


@each_estimator
def test_samples_that_interact_under_autocast(method):
    def function(m, x):
        h = m.a(x)
        return m.b(h - 0.01 * h.mean(0))  # less than bfloat16's rounding

    model, (x, y) = Net(function, a=nn.Linear(5, 4), b=nn.Linear(4, 3)), batch(5)
    with torch.autocast("cpu"):
        assert_importance_close(
            method(model, [(x, y)]), method(model, single_samples((x, y))), 1e-6
        )
        with pytest.raises(ValueError, match="interact"):  # in a batch that no one could cut
            method(model, [0], forward=lambda m, _: (m(x.float()), y))


@each_estimator
def test_rows_that_are_in_order_in_the_first_batch_only(method):
    def function(m, x):
        order = x[:, 0].argsort()
        return m.body(x[order])[order.argsort()]

    model, batches = Net(function, body=mlp()), [batch(5, samples=3) for _ in range(2)]
    batches[0][0][:, 0], batches[1][0][:, 0] = torch.tensor([[0, 1, 2], [2, 0, 1]])
    assert_importance_close(
        method(model, batches), reference_importance(method, model, single_samples(*batches))
    )


class SharedPositions(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.table, self.body, self.scale = nn.Embedding(4, 5), mlp(), scale
        nn.init.zeros_(self.table.weight)

    def forward(self, x, positions):
        return self.body(x + self.scale * self.table(positions).sinh()).mean(1)


@each_estimator
@pytest.mark.parametrize("forward", [None, lambda m, b: (m(b["x"], b["positions"]), b["labels"])])
def test_shared_positions_as_many_as_the_samples(method, forward):
    model, (x, y), positions = SharedPositions(2.0).double(), batch(4, 5), torch.arange(4)
    expected = reference_importance(
        method, model, single_samples((x, y)), lambda m, s: (m(s[0], positions), s[1])
    )
    data = {"x": x, "positions": positions, "labels": y}
    assert_importance_close(method(model, [data], forward=forward), expected)


def test_a_model_that_cannot_run_one_sample():
    model = Net(
        lambda m, x: m.body(x).squeeze() * m.gain.exp(), body=mlp(), gain=torch.ones(3).double()
    )
    data = batch(5)
    expected = reference_importance(
        lk.ewc, model, single_samples(data), lambda m, s: (m(s[0])[None], s[1])
    )
    assert_importance_close(lk.ewc(model, [data]), expected)


@pytest.mark.parametrize("lowest", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_masked_class_hides_no_interaction(lowest):
    def function(m, x):
        return F.pad(m.body(x - x.mean(0) / 2), (0, 1), value=lowest)

    model, data = Net(function, body=mlp()), batch(5)
    assert_importance_close(
        lk.ewc(model, [data]), reference_importance(lk.ewc, model, single_samples(data))
    )


def test_a_nan_output_does_not_pass_the_check_for_interaction():
    model = Net(lambda m, x: m.body(x / x.std(0)), body=mlp())
    with pytest.raises(ValueError, match="interact"):
        lk.ewc(model, [batch(5)], forward=lambda m, b: (m(b[0]), b[1]))


def test_rounding_is_not_taken_for_interaction():
    def log_prob(model, x):
        """Near zero, and with an error that depends on the batch's size, as kernels' errors do."""
        return (model(x) - model(x).detach())[:, 0] - 1e-7 * len(x)

    model, x = mlp(), batch(5)[0]
    expected = reference_importance(
        lk.ewc, model, single_samples((x, x)), log_prob=lambda rows, _: rows[0, 0]
    )
    assert_importance_close(lk.ewc(model, [x], log_prob=log_prob), expected)


class ReadsItsPadding(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)

    def forward(self, ids, attention_mask):
        return self.head(self.words(ids) / ids.shape[1])


def test_the_most_padded_row_shows_whether_padding_matters():
    model, ids = ReadsItsPadding().double(), torch.randint(5, (4, 8))
    mask = (torch.arange(8) < torch.tensor([[8], [4], [5], [8]])).long()
    whole = [{"input_ids": ids, "attention_mask": mask}]
    rows = zip(ids, mask, strict=True)
    alone = [{"input_ids": i[None, m == 1], "attention_mask": m[None, m == 1]} for i, m in rows]
    assert_importance_close(
        *(lk.ewc(model, batches, forward=lk.causal_lm) for batches in (whole, alone))
    )


def test_batch_norm_before_a_zero_initialized_layer_is_detected():
    norm = nn.BatchNorm1d(4, affine=False, track_running_stats=False)
    model = Net(
        lambda m, x: m.a(x.mean(-1)) + m.b(m.norm(x).flatten(1)),
        a=nn.Linear(4, 3),
        b=nn.Linear(20, 3),
        norm=norm,
    ).double()
    nn.init.zeros_(model.b.weight)
    x, y = batch(4, 5)
    assert_importance_close(
        lk.ewc(model, [(x, y)]), lk.ewc(model, zip(x.split(1), y.split(1), strict=True))
    )
