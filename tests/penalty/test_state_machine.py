"""Random histories of surgery, freezing, consolidating, saving and loading, beside an oracle.

The oracle keeps every task, has the penalty in the loss, and knows nothing of names or positions.
"""

import copy

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn
from torch.nn.utils import prune

import lifelong_kernels as lk
from tests.support.checkpoints import saved_and_loaded
from tests.support.search import REPEATABLE

STRENGTH, DECAY = 0.1, 0.05
NESTEROV, ADAM = {"lr": 0.01, "momentum": 0.9, "nesterov": True}, {"lr": 0.01, "eps": 1e-3}
KINDS = {
    "SGD": (lk.SGD, torch.optim.SGD, NESTEROV),
    "AdamW": (lk.AdamW, torch.optim.AdamW, ADAM),
    "attached": (torch.optim.AdamW, torch.optim.AdamW, ADAM),
}
layers = st.integers(0, 20)


class Shadow:
    """One weight as the oracle has it, with an optimizer of torch's to itself."""

    def __init__(self, weight):
        self.weight, self.tasks = weight.detach().clone().requires_grad_(), []

    def penalty(self):
        gaps = ((b, self.weight[: len(b)] - anchor) for b, anchor in self.tasks)
        return STRENGTH * sum((b * gap**2).sum() for b, gap in gaps)

    def grow(self, row):
        self.weight = torch.cat([self.weight.detach(), row]).requires_grad_()


def layer_of(rows):
    return nn.Linear(2, rows, bias=False, dtype=torch.float64)


class History(RuleBasedStateMachine):
    @initialize(kind=st.sampled_from([*KINDS]))
    def start(self, kind):
        torch.manual_seed(0)
        self.kind, self.model = kind, nn.Sequential(*map(layer_of, (2, 2, 3)))
        self.shadows = [Shadow(layer.weight) for layer in self.model]
        self.penalty = lk.Penalty(self.model, STRENGTH)
        self.restart()

    @property
    def params(self):
        return [next(layer.parameters()) for layer in self.model]

    def make_optimizer(self, params):
        ours, _, options = KINDS[self.kind]
        self.optimizer = ours(params, **options, weight_decay=DECAY)
        self.penalty.attach(self.optimizer)

    def restart(self):
        """As in torch, whatever replaces a Parameter calls for a new optimizer."""
        self.make_optimizer(self.params)
        _, theirs, options = KINDS[self.kind]
        for shadow in self.shadows:
            shadow.optimizer = theirs([shadow.weight], **options)

    @rule(present=st.integers(0, 255))
    def step(self, present):
        for i, (param, shadow) in enumerate(zip(self.params, self.shadows, strict=True)):
            param.grad = (
                torch.randn_like(param) if present >> i & 1 and param.requires_grad else None
            )
            shadow.weight.grad = None if param.grad is None else param.grad.clone()
            if param.requires_grad and shadow.tasks:
                shadow.penalty().backward()
            decays = param.grad is not None or self.kind == "attached"
            shadow.optimizer.param_groups[0]["weight_decay"] = DECAY * decays
            shadow.optimizer.step()
        self.optimizer.step()

    @rule(chosen=st.integers(1, 7), decay=st.sampled_from([1.0, 0.5]), online=st.booleans())
    def consolidate(self, chosen, decay, online):
        importance = {}
        for i, ((name, param), shadow) in enumerate(
            zip(self.model.named_parameters(), self.shadows, strict=True)
        ):
            now = shadow.weight.detach().clone()
            shadow.tasks = [(b * decay, now[: len(b)] if online else a) for b, a in shadow.tasks]
            if chosen >> i % 3 & 1:
                importance[name] = torch.rand_like(param)
                shadow.tasks.append((importance[name], now))
        self.penalty.consolidate(importance, decay=decay, online=online)

    @rule(i=layers)
    def freeze_or_unfreeze(self, i):
        param = self.params[i % len(self.model)]
        param.requires_grad_(not param.requires_grad).grad = None

    @precondition(lambda self: len(self.model) < 8)
    @rule(i=layers)
    def insert(self, i):
        i, layer = i % len(self.model), layer_of(2)
        self.model.insert(i, layer), self.shadows.insert(i, Shadow(layer.weight))
        self.restart()

    @rule(i=layers, j=layers)
    def swap(self, i, j):
        for sequence in (self.model, self.shadows):
            i, j = i % len(sequence), j % len(sequence)
            sequence[i], sequence[j] = sequence[j], sequence[i]

    @rule(i=layers, how=st.sampled_from(["nest", "prune"]))
    def rename(self, i, how):
        i %= len(self.model)
        if how == "nest":
            self.model[i] = nn.Sequential(self.model[i])
        elif isinstance(self.model[i], nn.Linear):
            with torch.no_grad():
                prune.identity(self.model[i], "weight")

    @rule(i=layers, in_place=st.booleans())
    def grow(self, i, in_place):
        i %= len(self.model)
        param, shadow = self.params[i], self.shadows[i]
        shadow.grow(row := torch.randn(1, 2).double())
        larger = torch.cat([param.detach(), row])
        if in_place or [*dict(self.model[i].named_parameters())] != ["weight"]:
            param.data, param.grad = larger, None
        else:
            self.model[i] = layer_of(len(larger))
            self.model[i].weight.data = larger
        self.restart()

    @rule(i=layers)
    def replace_with_a_fresh_layer(self, i):
        i %= len(self.model)
        self.model[i] = layer_of(len(self.params[i]))
        protected, self.shadows[i] = self.shadows[i].tasks, Shadow(self.model[i].weight)
        self.restart()
        if protected:
            with pytest.raises(ValueError, match="release"):
                self.optimizer.step()
            self.penalty.release(*self.penalty.lost)

    @rule()
    def replace_every_parameter(self):
        self.model.load_state_dict(copy.deepcopy(self.model.state_dict()), assign=True)
        self.restart()

    @rule(i=layers)
    def release(self, i):
        i %= len(self.model)
        if self.shadows[i].tasks:
            self.penalty.release([*dict(self.model.named_parameters())][i])
            self.shadows[i].tasks = []

    @rule(order=st.randoms(use_true_random=False), round_trip=st.booleans())
    def save_and_load(self, order, round_trip):
        if round_trip:
            return self.optimizer.load_state_dict(self.optimizer.state_dict())
        saved, self.model = saved_and_loaded(self.optimizer.state_dict()), copy.deepcopy(self.model)
        self.penalty = lk.Penalty(self.model, 0.0)
        self.make_optimizer(order.sample(self.params, len(self.model)))
        self.optimizer.load_state_dict(saved)

    @invariant()
    def agrees(self):
        torch.testing.assert_close(
            [p.data for p in self.params], [s.weight.data for s in self.shadows]
        )
        value = sum(torch.as_tensor(shadow.penalty()).item() for shadow in self.shadows)
        torch.testing.assert_close(self.penalty.value().item(), value)


TestHistory = History.TestCase
TestHistory.settings = settings(REPEATABLE, max_examples=150, stateful_step_count=30)
