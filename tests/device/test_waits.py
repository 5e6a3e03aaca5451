"""How often the host waits for the device. Each wait leaves a GPU idle until more work comes."""

from collections import Counter
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn

import lifelong_kernels as lk
from tests.support import architectures
from tests.support.lora import curvature_of, llama, perturb, with_lora
from tests.support.low_rank import protected_weights, set_gradients
from tests.support.targets import two_devices
from tests.support.training import attached_optimizer, loss_of, mlp
from tests.support.transfers import own_waits, transfers

OPTIMIZERS = {
    "SGD": lambda m, p: lk.SGD(m.parameters(), 0.01, 0.9, penalty=p),
    "AdamW": lambda m, p: lk.AdamW(m.parameters(), penalty=p),
    "clipped": lambda m, p: lk.AdamW(m.parameters(), penalty=p, max_grad_norm=0.1),
    "compact": lambda m, p: lk.AdamW(m.parameters(), penalty=p, compact=True),
    "8 bits": lambda m, p: lk.AdamW(m.parameters(), penalty=p, compact="8bit"),
    "tensor lr": lambda m, p: lk.AdamW(m.parameters(), torch.tensor(0.01).to(m.device), penalty=p),
    "attached": partial(attached_optimizer, torch.optim.AdamW),
}


def protected_lora(devices, terms):
    """A model whose last block is on the last of `devices`, with its penalty and gradients."""
    model = with_lora(llama(), torch.float32).to(devices[0])
    penalty = lk.Penalty(model, 0.01)
    for seed in range(2):
        kronecker = curvature_of(model, seed) if "kronecker" in terms else {}
        named = model.named_parameters() if "diagonal" in terms else ()
        diagonal = {name: torch.ones_like(param) for name, param in named if param.requires_grad}
        penalty.consolidate(kronecker | diagonal, floor=0.05)
        perturb(model)
    model.get_base_model().model.layers[-1].to(devices[-1])
    for param in model.parameters():
        param.grad = torch.randn_like(param) if param.requires_grad else None
    return model, penalty


@pytest.mark.parametrize("terms", ["diagonal", "kronecker", "kronecker and diagonal"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_step_neither_waits_nor_copies_from_the_host(accelerator, kind, terms):
    model, penalty = protected_lora([accelerator], terms)
    optimizer = OPTIMIZERS[kind](model, penalty)
    optimizer.step()  # makes the state

    def step():
        penalty.strength *= 2
        optimizer.step(), penalty.value()

    assert transfers(step) == []


@pytest.mark.parametrize("strength", [0.01, 1e6])
@pytest.mark.parametrize("kind", [*OPTIMIZERS, "attached SGD"])
def test_nor_does_a_step_with_low_rank_terms(accelerator, kind, strength):
    model, penalty, _, _ = protected_weights(torch.bfloat16, accelerator, strength, tasks=2)
    model.device = model.linear.device
    make = OPTIMIZERS.get(kind, partial(attached_optimizer, torch.optim.SGD, lr=1e-9))
    optimizer = make(model, penalty)
    set_gradients(0, model), optimizer.step()
    assert transfers(lambda: (optimizer.step(), penalty.value())) == []


def test_nor_does_a_step_over_two_devices_under_a_loss_scaler(accelerator):
    devices = two_devices(accelerator)
    if devices[1].type == "cpu":
        pytest.skip("needs two GPUs")
    model, penalty = protected_lora(devices, "kronecker and diagonal")
    optimizer = OPTIMIZERS["clipped"](model, penalty)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 0.0], device=accelerator)
    optimizer.step()
    assert transfers(lambda: (optimizer.step(), penalty.value())) == []


def test_nor_does_a_step_in_backward(accelerator):
    model = mlp(device=accelerator)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1.0)
    optimizer = OPTIMIZERS["AdamW"](model, penalty)
    with optimizer.step_in_backward():
        loss_of(model, 0).backward(), optimizer.step()
        loss = loss_of(model, 1)
        assert transfers(lambda: (loss.backward(), optimizer.step())) == []


@pytest.mark.parametrize(("terms", "count"), [("diagonal", 0), ("kronecker", 1)])
def test_torchs_sgd_waits_only_to_check_that_kronecker_terms_are_stable(accelerator, terms, count):
    """Their curvature changes at each step, and only the host can raise an error."""
    model, penalty = protected_lora([accelerator], terms)
    optimizer = attached_optimizer(torch.optim.SGD, model, penalty, lr=1e-6)
    optimizer.step()
    assert len(transfers(optimizer.step)) == count


def language_model(layers, kind=hf.LlamaConfig, **options):
    sizes = {"num_hidden_layers": layers, "vocab_size": architectures.VOCABULARY}
    config = kind(**architectures.SMALL | sizes, num_key_value_heads=2, **options)
    return hf.AutoModelForCausalLM.from_config(config), architectures.text(), lk.causal_lm


def experts(layers):
    options = {"num_local_experts": 3, "experts_implementation": "grouped_mm"}
    return language_model(layers, hf.MixtralConfig, **options)


def experts_with_an_opaque_batch(layers):
    model, batch, _ = experts(layers)
    return model, batch["input_ids"], lambda model, ids: lk.causal_lm(model, ids)


def lora(layers):
    model, batch, forward = language_model(layers)
    return with_lora(model, torch.float32), batch, forward


def convolutions(layers):
    blocks = (m for _ in range(layers) for m in (nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU()))
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(12, architectures.CLASSES))
    return model, (torch.randn(architectures.SAMPLES, 3, 2, 2), architectures.labels()), None


def an_embedding_in_each_layer(layers):
    tables = nn.ModuleList(nn.Embedding(9, architectures.CLASSES) for _ in range(layers))
    model = architectures.Net(lambda m, x: sum(t(x) for t in m.tables).mean(1), tables=tables)
    return model, (torch.randint(9, (architectures.SAMPLES, 6)), architectures.labels()), None


def custom_function(layers):
    """Such a model takes the general path."""
    model, batch, _ = convolutions(layers)
    model[-1].register_full_backward_hook(lambda *_: None)
    return model, batch, None


def budget(model, batches, forward):
    lk.Budget(lk.Penalty(model, 1.0), batches, kl=None, forward=forward).measure()


CASES = [
    (lk.ewc, language_model),
    (partial(lk.ewc, labels="sampled"), lora),
    (lk.ewc, convolutions),
    (lk.ewc, an_embedding_in_each_layer),
    (lk.ewc, custom_function),
    (lk.ewc, experts),
    (lk.ewc, experts_with_an_opaque_batch),
    (lk.mas, language_model),
    (partial(lk.scp, slices=2), language_model),
    (partial(lk.kronecker, rank=2), lora),
    (partial(lk.kronecker, rank=2), language_model),
    (partial(lk.kronecker, rank=2), convolutions),
    (budget, language_model),
]


@pytest.mark.parametrize(
    ("estimate", "build"), CASES, ids=lambda case: getattr(case, "func", case).__name__
)
def test_the_waits_for_a_batch_do_not_grow_with_the_layers(accelerator, estimate, build):
    def waits_for_a_batch(layers):
        torch.manual_seed(0)
        model, batch, forward = build(layers)
        model.to(accelerator)
        fewer, more = (
            Counter(own_waits(partial(estimate, model, [batch] * count, forward=forward)))
            for count in (2, 3)
        )
        return more - fewer

    shallow, deep = waits_for_a_batch(1), waits_for_a_batch(3)
    assert shallow
    assert deep - shallow == {}
