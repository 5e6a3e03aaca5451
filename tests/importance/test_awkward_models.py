"""Random small models, built from parts that mislead a batched estimator, against the oracle."""

import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import lifelong_kernels as lk
from tests.support.importance_oracle import (
    assert_importance_close,
    each_estimator,
    reference_importance,
    single_samples,
)

SIZE = 4  # samples, steps, features and classes alike, so that no shape gives anything away


class Overwriting(torch.autograd.Function):
    """As Liger's kernels do, its backward pass reuses the memory of what it saved."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return x.data.cos_().mul_(grad)


def hooked(tensor, hook):
    if tensor.requires_grad:
        tensor.register_hook(hook)
    return tensor


def reordered(m, h):
    order = h[:, 0, 0].argsort()
    return m.a(h[order]).tanh()[order.argsort()]


def routed(m, h):
    rows, out = h.flatten(0, 1), torch.zeros_like(h).flatten(0, 1)
    for expert in range(SIZE):
        (chosen_rows,) = torch.where(rows.argmax(1) == expert)
        out = out.index_add(0, chosen_rows, F.linear(rows[chosen_rows], m.experts[expert]).tanh())
    return out.view_as(h)


def selectively_checkpointed(m, h):
    def policy(ctx, op, *args, **kwargs):
        saved = op is torch.ops.aten.addmm.default
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    def contexts():
        return create_selective_checkpoint_contexts(policy)

    return checkpoint(lambda h: m.a(m.a(h).tanh()), h, use_reentrant=False, context_fn=contexts)


def a_step_each(h):
    return h[:, :, 0].argmax(1)


def attention(m, h):
    q = m.a(h)[:, None]
    return F.scaled_dot_product_attention(q, q, h[:, None])[:, 0]


def masked_rows(m, h):
    rows = h.flatten(0, 1)
    chosen = rows[:, 0] > 0
    return rows.index_add(0, chosen.nonzero()[:, 0], m.a(rows[chosen])).view_as(h)


# Each maps [samples, steps, features] to the same.
FAST = {
    "linear": lambda m, h: m.a(h).tanh(),
    "in place": lambda m, h: m.a(h).tanh_(),
    "tied": lambda m, h: m.a(m.a(h).tanh() @ m.a.weight),
    "tied to the head": lambda m, h: h @ m.head.weight,
    "time first": lambda m, h: m.a(h.transpose(0, 1)).tanh().transpose(0, 1),
    "samples last": lambda m, h: h.permute(1, 2, 0).softmax(0).permute(2, 0, 1) * m.gain,
    "across steps": lambda m, h: m.a(h.mT).mT.cumsum(1),
    "shared positions": lambda m, h: h + m.zeros(torch.arange(SIZE)),
    "looked up": lambda m, h: h * m.table(h.argmax(-1)),
    "reordered": reordered,
    "routed": routed,
    "masked rows": masked_rows,
    "one by one": lambda m, h: torch.stack([m.a(one).tanh() for one in h]),
    "in halves": lambda m, h: torch.cat([m.a(half) for half in h.chunk(2)]),
    "a step each": lambda m, h: h + m.a(h[torch.arange(len(h)), a_step_each(h)])[:, None],
    "a step each, time first": lambda m, h: (
        h + m.a(h.transpose(0, 1)[a_step_each(h), torch.arange(len(h))])[:, None]
    ),
    "a step each, one by one": lambda m, h: (
        h + torch.stack([m.a(h[n, t]) for n, t in enumerate(a_step_each(h).tolist())])[:, None]
    ),
    "repeated": lambda m, h: m.a(h.repeat(2, 1, 1)).tanh().view(2, *h.shape).sum(0),
    "a weight in parts": lambda m, h: sum(
        h.roll(n, 2) @ w[0] for n, w in enumerate(m.experts.split([1, 3]))
    ),
    "cross-attention": lambda m, h: m.attention(h, (k := h.tanh()), k, need_weights=False)[0],
    "pooled with channels last": lambda m, h: (
        h
        * F.adaptive_avg_pool2d(m.a(h).unflatten(1, (2, 2)).permute(0, 3, 1, 2), 1).view(
            -1, 1, SIZE
        )
    ),
    "norm": lambda m, h: m.norm(h),
    "convolution": lambda m, h: m.conv(h).tanh(),
    "attention": attention,
    "checkpointed": lambda m, h: checkpoint(lambda h: m.a(m.norm(h)), h, use_reentrant=False),
    "checkpointed routing": lambda m, h: checkpoint(routed, m, h, use_reentrant=False),
    "selectively checkpointed": selectively_checkpointed,
    "behind a closure": lambda m, h: m.a(h) @ m.unregistered[0],
}
SLOW = {
    "shared rows": lambda m, h: h @ m.a(m.prototypes).T,
    "computed weight": lambda m, h: h @ F.normalize(m.a.weight),
    "overlapping parts": lambda m, h: h[..., :3] @ m.prototypes[:3] + h[..., 1:] @ m.prototypes[1:],
    "flipped": lambda m, h: m.a(h.flip(0)).flip(0),
    "no rule": lambda m, h: torch.fft.fft(m.a(h)).real,
    "overwriting function": lambda m, h: Overwriting.apply(m.a(h)),
    "reentrant": lambda m, h: checkpoint(m.a, m.a(h), use_reentrant=True),
    "hook on a result": lambda m, h: hooked(m.a(h), lambda grad: grad * m.gain.detach()),
    "hook that clips": lambda m, h: hooked(m.a(h), lambda grad: grad.clamp(-0.01, 0.01)),
    "hook on a weight's view": lambda m, h: h @ hooked(m.a.weight.T, torch.tril),
    "hook on a weight": lambda m, h: h * hooked(m.gain, lambda grad: 2 * grad),
    "hook on a module": lambda m, h: m.with_a_hook(h),
}
INTERACTING = {
    "centred": lambda m, h: m.a(h) - h.mean(0),
    "centred on the side": lambda m, h: h + m.a(h.detach()).mean(0),
    "centred with no gradient": lambda m, h: m.a(h) + h.mean(0).detach(),
    "scaled by the largest": lambda m, h: m.a(h) / h.detach().abs().max(),
    "softmax over samples": lambda m, h: m.a(h).softmax(0) * h,
    "running sum": lambda m, h: m.a(h).cumsum(0),
    "neighbours": lambda m, h: m.a(h) + h.roll(1, 0),
    "batch statistics": lambda m, h: F.batch_norm(h, None, None, m.gain, training=True),
}
PARTS = FAST | SLOW | INTERACTING


def double_the_gradient(module, grad_input, grad_output):
    return tuple(2 * grad for grad in grad_input)


class Part(nn.Module):
    def __init__(self, name, head):
        super().__init__()
        self.name, self.head = name, head
        self.a, self.with_a_hook = nn.Linear(SIZE, SIZE), nn.Linear(SIZE, SIZE)
        self.with_a_hook.register_full_backward_hook(double_the_gradient)
        self.norm, self.conv = nn.LayerNorm(SIZE), nn.Conv1d(SIZE, SIZE, 3, padding=1)
        self.table, self.zeros = nn.Embedding(SIZE, SIZE), nn.Embedding(SIZE, SIZE)
        nn.init.zeros_(self.zeros.weight)
        self.attention = nn.MultiheadAttention(SIZE, 2, batch_first=True)
        self.gain = nn.Parameter(torch.randn(SIZE))
        self.prototypes = nn.Parameter(torch.randn(SIZE, SIZE))
        self.experts = nn.Parameter(torch.randn(SIZE, SIZE, SIZE))
        self.unregistered = [self.a.weight]

    def forward(self, h):
        return PARTS[self.name](self, h)


class Awkward(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.stem, self.head = nn.Linear(SIZE, SIZE), nn.Linear(SIZE, SIZE)
        self.parts = nn.ModuleList(Part(name, self.head) for name in names)
        self.double()

    def forward(self, x):
        h = self.stem(x)
        for part in self.parts:
            h = part(h) + 0.5 * h
        return self.head(h.mean(1))


@dataclass(frozen=True)
class Opaque:
    x: torch.Tensor
    y: torch.Tensor


def through_opaque(model, batch):
    return model(batch.x), batch.y


def check(method, names, sizes=(SIZE, 3)):
    model = Awkward(names)
    batches = [(torch.randn(n, SIZE, SIZE).double(), torch.randint(SIZE, (n,))) for n in sizes]
    expected = reference_importance(method, model, single_samples(*batches))
    assert_importance_close(method(model, batches), expected)
    opaque = [Opaque(*batch) for batch in batches]
    if INTERACTING.keys() & names:
        with pytest.raises(ValueError, match="interact"):
            method(model, opaque, forward=through_opaque)
        assert_importance_close(method(model, opaque, forward=through_opaque, split=True), expected)
    else:
        assert_importance_close(method(model, opaque, forward=through_opaque), expected)


@pytest.mark.parametrize("name", PARTS)
def test_each_part_equals_the_oracle_and_takes_its_expected_path(name, general_path_params):
    check(lk.ewc, [name])
    assert bool(general_path_params) == (name not in FAST)


@each_estimator
@pytest.mark.parametrize("seed", range(20))
def test_random_models(method, seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    pool = [FAST, FAST, FAST | SLOW, PARTS][seed % 4]
    check(method, draw.choices(list(pool), k=draw.randint(2, 4)), (SIZE, draw.randint(1, 3)))


@pytest.mark.parametrize(
    "name", ["selectively checkpointed", "overwriting function", "routed", "checkpointed routing"]
)
def test_several_passes_over_one_batch(name):
    model, x = Awkward([name]), torch.randn(SIZE, SIZE, SIZE).double()

    def of_class(c):
        def weighted(rows, _):
            log_p = rows.log_softmax(1)[0, c]
            return log_p * (log_p.detach() / 2).exp()

        return reference_importance(lk.ewc, model, single_samples((x, x)), log_prob=weighted)

    terms = [of_class(c) for c in range(SIZE)]
    expected = {name: sum(term[name] for term in terms) for name in terms[0]}
    for forward in (None, lambda model, x: model(x)):
        assert_importance_close(lk.ewc(model, [x], forward=forward, labels="expected"), expected)
