"""EWC and MAS on real architectures, against a float64 loop over samples."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F

import lifelong_kernels as lk
from lifelong_kernels.importance.per_sample import factors
from tests.support import architectures
from tests.support.importance_oracle import (
    assert_importance_close,
    reference_importance,
    single_samples,
)


def by_loop(model, batch, method):
    model = copy.deepcopy(model).to("cpu", torch.float64).eval()
    for param in model.parameters():
        param.data = param.data.contiguous()
    params = {name: p for name, p in model.named_parameters() if p.requires_grad}
    sums = {name: torch.zeros_like(p) for name, p in params.items()}
    for n in range(architectures.SAMPLES):
        sample = {
            k: (v.double() if v.is_floating_point() else v)[n : n + 1] for k, v in batch.items()
        }
        if "labels" in sample:
            targets, output = sample.pop("labels"), model(**sample)
            output = getattr(output, "logits", output)
        else:  # a language model, on the sample with no padding at all
            ids = sample["input_ids"][0]
            ids = ids[sample.get("attention_mask", torch.ones_like(ids[None]))[0].bool()]
            targets, output = ids[1:], model(ids[None]).logits[0, :-1]
        model.zero_grad()
        loss = F.cross_entropy(output, targets, reduction="sum")
        (loss if method is lk.ewc else output.square().sum()).backward()
        for name, param in params.items():
            if param.grad is not None:
                sums[name] += param.grad.abs() ** (2 if method is lk.ewc else 1)
    return {name: total / architectures.SAMPLES for name, total in sums.items()}


@pytest.mark.parametrize("method", [lk.ewc, lk.mas], ids=["ewc", "mas"])
@pytest.mark.parametrize("build", architectures.ALL)
def test_equals_the_loop(device, build, method, general_path_params):
    model, batch, forward, general = build()
    model.to(device, torch.float64)
    actual = method(model, [batch, batch], forward=forward)
    # Some of these models take a softmax or a norm in float32 whatever their dtype.
    assert_importance_close(actual, by_loop(model, batch, method), 1e-5)
    slow = {name for name, param in model.named_parameters() if param in general_path_params}
    assert slow <= {name for name in actual if general and re.search(general, name)}


@pytest.mark.parametrize("build", [architectures.gpt2, architectures.convolutions])
def test_tiles_smaller_than_the_weights(build, monkeypatch):
    monkeypatch.setitem(factors._TILE, "cpu", 50)
    model, batch, forward, _ = build()
    assert_importance_close(
        lk.ewc(model.double(), [batch], forward=forward), by_loop(model, batch, lk.ewc), 1e-9
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "autocast"])
@pytest.mark.parametrize("build", [architectures.llama, architectures.gpt2, architectures.vit])
def test_lower_precision_stays_on_the_fast_path(device, build, precision, general_path_params):
    model, batch, forward, _ = build()
    model.to(device, getattr(torch, precision.replace("autocast", "float32")))
    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        actual = lk.ewc(model, [batch], forward=forward)
    assert {total.dtype for total in actual.values()} == {torch.float32}
    assert_importance_close(
        actual, by_loop(model, batch, lk.ewc), 5e-3 if precision == "float32" else 0.1
    )
    assert not general_path_params


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "not reentrant"])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("build", [architectures.mixtral, architectures.qwen_moe])
def test_routed_experts_take_the_fast_path(
    device, build, implementation, checkpointing, general_path_params
):
    model, batch, forward, _ = build(implementation)
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    actual = lk.ewc(model.to(device), [batch], forward=forward)
    model.set_experts_implementation("eager")  # as grouped_mm has no float64
    assert_importance_close(actual, by_loop(model, batch, lk.ewc), 1e-3)
    assert not general_path_params


@pytest.mark.parametrize("method", [lk.ewc, lk.mas, lk.scp], ids=["ewc", "mas", "scp"])
def test_hugging_face_checkpointing_stays_on_and_dropout_off(method, general_path_params):
    model, batch, forward, _ = architectures.gpt2()
    expected, calls = method(model.double(), [batch], forward=forward), []
    model.activation_checkpointing_enable()
    block = model.transformer.h[0]
    block.ln_1.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    assert_importance_close(method(model, [batch], forward=forward), expected, 1e-9)
    assert (
        sum(calls) == 2 * (architectures.VOCABULARY if method is lk.scp else 1)
        and not general_path_params
    )
    assert block.gradient_checkpointing and block.training and "forward" not in vars(block)
    assert model.config.use_cache


def test_qlora_takes_the_fast_path(general_path_params):
    import bitsandbytes as bnb

    def function(m, x):
        h = m.up(m.down(x))
        return m.head((m.base(h) + h).mean(1))

    sizes = {"down": (64, 2), "up": (2, 64), "head": (64, architectures.CLASSES)}
    base = bnb.nn.Linear4bit(64, 64, False, torch.float32, quant_type="nf4").to("cpu")
    model = architectures.Net(
        function, base=base, **{k: torch.nn.Linear(*n) for k, n in sizes.items()}
    )
    batch = architectures.features(3, 64)
    samples = single_samples((batch["x"], batch["labels"]))
    expected = reference_importance(lk.ewc, model, samples, training=True)
    assert_importance_close(lk.ewc(model.eval(), [batch]), expected, 1e-3)
    assert not general_path_params
    assert_importance_close(
        reference_importance(lk.ewc, model, samples, training=True), expected
    )  # it can still train
