"""EWC and MAS on real architectures, against a float64 loop over samples."""

import copy
import re

import architectures
import pytest
import torch
import torch.nn.functional as F

import lifelong_kernels as lk
from lifelong_kernels.importance import factors, loop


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


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    floor = max(total.max() for total in expected.values()) * 1e-9
    for name, total in expected.items():
        error = (actual[name].cpu() - total).abs().max()
        assert error <= tolerance * (total.max() + floor / tolerance**0.5), name


@pytest.fixture
def looped(monkeypatch):
    """The parameters that took the general path."""
    seen, add = set(), loop.add
    monkeypatch.setattr(loop, "add", lambda sums, *rest: (seen.update(sums), add(sums, *rest)))
    return seen


@pytest.mark.parametrize("method", [lk.ewc, lk.mas], ids=["ewc", "mas"])
@pytest.mark.parametrize("build", architectures.ALL)
def test_equals_the_loop(device, build, method, looped):
    model, batch, forward, general = build()
    model.to(device, torch.float64)
    actual = method(model, [batch, batch], forward=forward)
    # Some of these models take a softmax or a norm in float32 whatever their dtype.
    assert_close(actual, by_loop(model, batch, method), 1e-5)
    slow = {name for name, param in model.named_parameters() if param in looped}
    assert slow <= {name for name in actual if general and re.search(general, name)}


@pytest.mark.parametrize("build", [architectures.gpt2, architectures.convolutions])
def test_tiles_smaller_than_the_weights(build, monkeypatch):
    monkeypatch.setitem(factors._TILE, "cpu", 50)
    model, batch, forward, _ = build()
    assert_close(
        lk.ewc(model.double(), [batch], forward=forward), by_loop(model, batch, lk.ewc), 1e-9
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "autocast"])
@pytest.mark.parametrize("build", [architectures.llama, architectures.gpt2, architectures.vit])
def test_lower_precision_stays_on_the_fast_path(device, build, precision, looped):
    model, batch, forward, _ = build()
    model.to(device, getattr(torch, precision.replace("autocast", "float32")))
    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        actual = lk.ewc(model, [batch], forward=forward)
    assert {total.dtype for total in actual.values()} == {torch.float32}
    assert_close(actual, by_loop(model, batch, lk.ewc), 5e-3 if precision == "float32" else 0.1)
    assert not looped
