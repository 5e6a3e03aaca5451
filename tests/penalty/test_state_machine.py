"""Random sequences of model surgery, freezing, consolidating, saving and loading.

After each operation the weights and the penalty must equal an oracle's. The oracle keeps every
task, has the penalty in the loss, and knows nothing of parameter names or positions.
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
OPTIMIZERS = {
    "SGD": (lk.SGD, torch.optim.SGD, NESTEROV),
    "AdamW": (lk.AdamW, torch.optim.AdamW, ADAM),
    "attached": (torch.optim.AdamW, torch.optim.AdamW, ADAM),
}
layer_indices = st.integers(0, 20)


class OracleWeight:
    """The oracle's copy of one weight. Each copy is stepped by a separate torch optimizer."""

    def __init__(self, weight):
        self.weight, self.tasks = weight.detach().clone().requires_grad_(), []

    def penalty(self):
        gaps = ((b, self.weight[: len(b)] - anchor) for b, anchor in self.tasks)
        return STRENGTH * sum((b * gap**2).sum() for b, gap in gaps)

    def grow(self, row):
        self.weight = torch.cat([self.weight.detach(), row]).requires_grad_()


def linear_layer(rows):
    return nn.Linear(2, rows, bias=False, dtype=torch.float64)


class PenaltyMachine(RuleBasedStateMachine):
    @initialize(kind=st.sampled_from([*OPTIMIZERS]))
    def start(self, kind):
        torch.manual_seed(0)
        self.kind, self.model = kind, nn.Sequential(*map(linear_layer, (2, 2, 3)))
        self.oracles = [OracleWeight(layer.weight) for layer in self.model]
        self.penalty = lk.Penalty(self.model, STRENGTH)
        self.new_optimizers()

    @property
    def params(self):
        return [next(layer.parameters()) for layer in self.model]

    def make_optimizer(self, params):
        ours, _, options = OPTIMIZERS[self.kind]
        self.optimizer = ours(params, **options, weight_decay=DECAY)
        self.penalty.attach(self.optimizer)

    def new_optimizers(self):
        """As in torch, a new optimizer is needed after any Parameter is replaced."""
        self.make_optimizer(self.params)
        _, theirs, options = OPTIMIZERS[self.kind]
        for oracle in self.oracles:
            oracle.optimizer = theirs([oracle.weight], **options)

    @rule(has_grad_mask=st.integers(0, 255))
    def step(self, has_grad_mask):
        for i, (param, oracle) in enumerate(zip(self.params, self.oracles, strict=True)):
            param.grad = (
                torch.randn_like(param) if has_grad_mask >> i & 1 and param.requires_grad else None
            )
            oracle.weight.grad = None if param.grad is None else param.grad.clone()
            if param.requires_grad and oracle.tasks:
                oracle.penalty().backward()
            decays = param.grad is not None or self.kind == "attached"
            oracle.optimizer.param_groups[0]["weight_decay"] = DECAY * decays
            oracle.optimizer.step()
        self.optimizer.step()

    @rule(
        importance_mask=st.integers(1, 7), decay=st.sampled_from([1.0, 0.5]), online=st.booleans()
    )
    def consolidate(self, importance_mask, decay, online):
        importance = {}
        for i, ((name, param), oracle) in enumerate(
            zip(self.model.named_parameters(), self.oracles, strict=True)
        ):
            now = oracle.weight.detach().clone()
            oracle.tasks = [(b * decay, now[: len(b)] if online else a) for b, a in oracle.tasks]
            if importance_mask >> i % 3 & 1:
                importance[name] = torch.rand_like(param)
                oracle.tasks.append((importance[name], now))
        self.penalty.consolidate(importance, decay=decay, online=online)

    @rule(i=layer_indices)
    def freeze_or_unfreeze(self, i):
        param = self.params[i % len(self.model)]
        param.requires_grad_(not param.requires_grad).grad = None

    @precondition(lambda self: len(self.model) < 8)
    @rule(i=layer_indices)
    def insert(self, i):
        i, layer = i % len(self.model), linear_layer(2)
        self.model.insert(i, layer), self.oracles.insert(i, OracleWeight(layer.weight))
        self.new_optimizers()

    @rule(i=layer_indices, j=layer_indices)
    def swap(self, i, j):
        for sequence in (self.model, self.oracles):
            i, j = i % len(sequence), j % len(sequence)
            sequence[i], sequence[j] = sequence[j], sequence[i]

    @rule(i=layer_indices, how=st.sampled_from(["nest", "prune"]))
    def rename(self, i, how):
        i %= len(self.model)
        if how == "nest":
            self.model[i] = nn.Sequential(self.model[i])
        elif isinstance(self.model[i], nn.Linear) and not prune.is_pruned(self.model[i]):
            with torch.no_grad():
                prune.identity(self.model[i], "weight")

    @rule(i=layer_indices, in_place=st.booleans())
    def grow(self, i, in_place):
        i %= len(self.model)
        param, oracle = self.params[i], self.oracles[i]
        oracle.grow(row := torch.randn(1, 2).double())
        larger = torch.cat([param.detach(), row])
        if in_place or [*dict(self.model[i].named_parameters())] != ["weight"]:
            param.data, param.grad = larger, None
        else:
            self.model[i] = linear_layer(len(larger))
            self.model[i].weight.data = larger
        self.new_optimizers()

    @rule(i=layer_indices)
    def replace_with_a_fresh_layer(self, i):
        i %= len(self.model)
        self.model[i] = linear_layer(len(self.params[i]))
        protected, self.oracles[i] = self.oracles[i].tasks, OracleWeight(self.model[i].weight)
        self.new_optimizers()
        if protected:
            with pytest.raises(ValueError, match="release"):
                self.optimizer.step()
            self.penalty.release(*self.penalty.lost)

    @rule()
    def replace_every_parameter(self):
        self.model.load_state_dict(copy.deepcopy(self.model.state_dict()), assign=True)
        self.new_optimizers()

    @rule(i=layer_indices)
    def release(self, i):
        i %= len(self.model)
        if self.oracles[i].tasks:
            self.penalty.release([*dict(self.model.named_parameters())][i])
            self.oracles[i].tasks = []

    @rule(order=st.randoms(use_true_random=False), round_trip=st.booleans())
    def save_and_load(self, order, round_trip):
        if round_trip:
            return self.optimizer.load_state_dict(self.optimizer.state_dict())
        saved, self.model = saved_and_loaded(self.optimizer.state_dict()), copy.deepcopy(self.model)
        self.penalty = lk.Penalty(self.model, 0.0)
        self.make_optimizer(order.sample(self.params, len(self.model)))
        self.optimizer.load_state_dict(saved)

    @invariant()
    def matches_the_oracle(self):
        torch.testing.assert_close(
            [p.data for p in self.params], [s.weight.data for s in self.oracles]
        )
        value = sum(torch.as_tensor(oracle.penalty()).item() for oracle in self.oracles)
        torch.testing.assert_close(self.penalty.value().item(), value)


TestPenaltyMachine = PenaltyMachine.TestCase
TestPenaltyMachine.settings = settings(REPEATABLE, max_examples=150, stateful_step_count=30)
