"""A model that lies on two devices, or whose forward pass moves weights, equals one on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accelerate import cpu_offload
from torch import nn
from torch.testing import assert_close

import lifelong_kernels as lk
from tests.support.importance_oracle import each_estimator
from tests.support.lora import WORDS, dense_matrices, texts_of, with_lora
from tests.support.oracle import assert_same
from tests.support.targets import two_devices
from tests.support.training import OPTIMIZERS, attached_optimizer, weights

WIDTH, LENGTH = 8, 5


class Model(nn.Module):
    """A language model whose forward pass takes its activations to each layer's device."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(16, WIDTH)
        self.first, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.second, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, ids, attention_mask=None):
        places = torch.arange(ids.shape[1], device=self.places.weight.device)
        x = self.words(ids) + self.places(places).to(ids.device)
        for layer in self.first, self.norm, self.second:
            x = self.run(layer, x).tanh()
        return self.run(self.head, x)

    def run(self, layer, x):
        return layer(x.to(layer.weight.device))

    def place(self, first, second):
        for layer in self.to(first).places, self.norm, self.second, self.head:
            layer.to(second)


class TiedAcrossDevices(Model):
    """The embedding is the output layer too, so the forward pass copies it to the second device."""

    def run(self, layer, x):
        if layer is not self.head:
            return super().run(layer, x)
        return F.linear(x, self.words.weight.to(x.device), layer.bias)


class Offloaded(Model):
    """Two layers stay on the CPU, and each pass copies their weights to the device."""

    def run(self, layer, x):
        copies = {name: param.to(x.device) for name, param in layer.named_parameters()}
        return torch.func.functional_call(layer, copies, x)

    def place(self, first, _):
        self.to(first).second.cpu(), self.norm.cpu()


class Migrating(Model):
    """Each layer moves to its input's device for good, as a lazily placed one does."""

    def run(self, layer, x):
        return layer.to(x.device)(x)


class HeadFirst(Model):
    """The first parameter is not on the device that takes the input."""

    def __init__(self):
        super().__init__()
        self._modules = dict(reversed(self._modules.items()))

    def get_input_embeddings(self):
        return self.words


each_model = pytest.mark.parametrize(
    "kind", [Model, TiedAcrossDevices, Offloaded, Migrating, HeadFirst]
)


def on_cpu_and_split(kind, accelerator, adapt=lambda model: model):
    model = adapt(kind().double())
    split = copy.deepcopy(model)
    getattr(split, "get_base_model", lambda: split)().place(*two_devices(accelerator))
    return model, split


def texts(seed=0):
    ids = torch.randint(WORDS, (4, LENGTH), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(LENGTH) < torch.tensor([5, 3, 4, 5])[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask}


def with_adapters(model):
    return with_lora(model, target_modules=["first", "second"], init_lora_weights=False)


@each_estimator
@each_model
@pytest.mark.parametrize("batch_size", [1, 4], ids=["general path", "fast path"])
def test_an_estimate(accelerator, kind, method, batch_size, general_path_params):
    model, split = on_cpu_and_split(kind, accelerator)
    before, batches = weights(split), texts()["input_ids"].split(batch_size)
    found = method(split, batches, forward=lk.causal_lm)
    assert batch_size == 1 or not general_path_params
    assert_close(found, method(model, batches, forward=lk.causal_lm), check_device=False)
    assert all(found[name].device == param.device for name, param in split.named_parameters())
    assert_same(weights(split), before)


@each_model
def test_kronecker_factors(accelerator, kind):
    found, expected = (
        dense_matrices(lk.kronecker(model, [texts(), texts(1)], forward=lk.causal_lm))
        for model in on_cpu_and_split(kind, accelerator, with_adapters)
    )
    assert_close(found, expected, check_device=False)


@each_model
def test_generated_texts(accelerator, kind):
    options = {"samples": 5, "tokens": 4, "prompts": [[1], [2, 3]]}
    found, expected = (
        texts_of(lk.generated_batches(m, **options, generator=torch.Generator().manual_seed(0)))
        for m in on_cpu_and_split(kind, accelerator)
    )
    assert found == expected


def test_an_input_that_is_on_one_of_the_models_accelerators_stays_there(accelerator):
    class TwoTowers(nn.ModuleList):
        def forward(self, left, right):
            return self[0](left) + self[1](right).to(left.device)

    first, second = two_devices(accelerator)
    if second.type == "cpu":
        pytest.skip("needs two GPUs")
    model = TwoTowers([nn.Linear(3, 2), nn.Linear(3, 2)])
    left, right = torch.randn(2, 4, 3)
    expected = lk.mas(model, [{"left": left, "right": right}])
    model[0].to(first), model[1].to(second)
    found = lk.mas(model, [{"left": left, "right": right.to(second)}])
    assert_close(found, expected, check_device=False)


def test_frozen_layers_that_accelerate_has_offloaded(accelerator):
    """Their weights are on the meta device, except while they run."""
    model = Model().double().requires_grad_(False)
    model.run = lambda layer, x: layer(x)
    model.head.requires_grad_()
    batches, options = [texts()], {"forward": lk.causal_lm}
    expected = lk.ewc(model, batches, **options)
    for layer in model.to(accelerator).words, model.first:
        cpu_offload(layer, torch.device(accelerator))
    assert_close(lk.ewc(model, batches, **options), expected, check_device=False)
    assert lk.generated_batches(model, samples=2, tokens=2, prompts=[[1]])
    assert model.words.weight.is_meta and model.first.weight.is_meta


def train_on_two_tasks(model, make_optimizer, path):
    """Two tasks, with the penalty, the optimizer and the budget saved and loaded in between."""
    penalty, options = lk.Penalty(model, 0.5), {"forward": lk.causal_lm}
    optimizer = make_optimizer(model, penalty)
    budget = lk.Budget(penalty, [texts(9)], kl=0.01, every=1, **options)
    for task in range(2):
        estimate = lk.kronecker if hasattr(model, "peft_config") else lk.ewc
        penalty.consolidate(estimate(model, [texts(task)], **options), floor=0.05)
        for seed in range(3):
            logits, targets = lk.causal_lm(model, texts(seed))
            F.cross_entropy(logits.mT, targets.to(logits.device)).backward()
            optimizer.step(), optimizer.zero_grad(), budget.step()
        penalty.save(path), penalty.load(path)
        torch.save([optimizer.state_dict(), budget.state_dict()], path)
        for owner, state in zip((optimizer, budget), torch.load(path, "cpu"), strict=True):
            owner.load_state_dict(state)
    return [weights(model), penalty.value(), budget.history, dict(penalty.summary())]


@pytest.mark.parametrize("adapt", [lambda model: model, with_adapters], ids=["full", "lora"])
@pytest.mark.parametrize("name", [*OPTIMIZERS, "attached"])
def test_training_with_checkpoints_and_a_budget(accelerator, name, adapt, tmp_path):
    def make_optimizer(model, penalty):
        if name == "attached":
            return attached_optimizer(torch.optim.AdamW, model, penalty, lr=0.01)
        kind, _, settings = OPTIMIZERS[name]
        return kind(model.parameters(), **settings, penalty=penalty, max_grad_norm=0.5)

    found, expected = (
        train_on_two_tasks(model, make_optimizer, tmp_path / "saved")
        for model in on_cpu_and_split(Model, accelerator, adapt)
    )
    assert_close(found, expected, rtol=1e-4, atol=1e-7, check_device=False)
