"""`lk.kronecker` on weights that train in full, against factors that are formed in full."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers import T5Config, T5ForConditionalGeneration

import lifelong_kernels as lk
from tests.support import architectures
from tests.support.lora import gpt2, llama, text_batch, text_log_likelihoods, with_lora

WHOLE = {"rank": 1000}
CLOSE = {"rtol": 1e-5, "atol": 1e-9, "check_device": False}


def comparable(entry):
    """Directions are unique only up to sign, so they give way to the matrix that they span."""
    if not isinstance(entry, dict) or "directions" not in entry:
        return entry
    return entry | {"directions": entry["directions"].mT @ entry["directions"]}


def layer_factors(model, log_likelihoods, damping=0.0):
    """Each layer's entry, from module hooks. `log_likelihoods` lazily runs one sample each."""
    layers = {
        n: m for n, m in model.named_modules() if getattr(m, "weight", torch.ones(1)).dim() > 1
    }
    seen, sums, samples = {}, {}, 0
    for name, layer in layers.items():
        layer.register_forward_hook(lambda _, x, y, n=name: seen.update({n: (x[0], y)}))
    for value in log_likelihoods:
        samples += 1
        for name, grad in zip(
            seen, torch.autograd.grad(value, [y for _, y in seen.values()]), strict=True
        ):
            layer, x = layers[name], seen[name][0].detach()
            if isinstance(layer, nn.Embedding):
                x = F.one_hot(x, layer.num_embeddings).double()
            if isinstance(layer, nn.Conv2d):
                x = F.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT
                grad = grad.movedim(1, -1)
            x, g = x.flatten(0, -2), grad.flatten(0, -2)
            new = x.T @ x, g.T @ g, len(x)
            sums[name] = [a + b for a, b in zip(sums.get(name, (0, 0, 0)), new, strict=True)]
    parts, names = {}, {param: name for name, param in model.named_parameters()}
    for name, (c, g, rows) in reversed(sums.items()):  # a head comes before its embedding
        layer, c, g = layers[name], c / rows, g / samples
        matrix, diagonal = (g, c.diag()) if isinstance(layer, nn.Embedding) else (c, g.diag())
        key = "column_importance" if type(layer).__name__ == "Conv1D" else "row_importance"
        entry = parts.setdefault(names[layer.weight], {"directions": [], key: []})
        entry["directions"].append(matrix), entry[key].append(diagonal + damping * diagonal.mean())
    return {name: {k: torch.stack(v) for k, v in entry.items()} for name, entry in parts.items()}


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_language_models_layers_get_their_factors_and_its_vectors_the_fisher(
    device, make, checkpointing, general_path_params
):
    model, batch = make().double(), text_batch()
    batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    twin = copy.deepcopy(model)
    expected = layer_factors(twin, text_log_likelihoods(twin, text_batch()), damping=0.3)
    if checkpointing:
        model.gradient_checkpointing_enable()
    found = lk.kronecker(model.to(device), [batch], forward=lk.causal_lm, damping=0.3, **WHOLE)
    expected = lk.ewc(model, [batch], forward=lk.causal_lm) | expected
    assert_close(
        {name: comparable(entry) for name, entry in found.items()},
        expected,
        **CLOSE | {"atol": 1e-6},
    )
    assert not general_path_params


def test_convolutions_get_the_factors_of_their_patches(device):
    first = nn.Conv2d(2, 4, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2))
    model = nn.Sequential(
        first, nn.Tanh(), nn.Conv2d(4, 4, 2, groups=4), nn.Flatten(), nn.Linear(48, 3)
    )
    twin, x, y = (
        copy.deepcopy(model.double()),
        torch.randn(6, 2, 5, 5).double(),
        torch.arange(6) % 3,
    )
    expected = layer_factors(twin, (twin(x[[n]]).log_softmax(1)[0, y[n]] for n in range(6)))
    found = lk.kronecker(model.to(device), [(x, y)], **WHOLE)
    assert_close(comparable(found["0.weight"]), expected["0.weight"], **CLOSE)
    assert_close(found["2.weight"], lk.ewc(model, [(x, y)])["2.weight"])


@pytest.mark.parametrize("make", architectures.ALL)
def test_every_parameter_is_covered_and_batches_do_not_matter(make):
    model, batch, forward, *_ = make()
    if make is architectures.bert:  # its class is read from position 0, which must be real
        batch["attention_mask"][1] = 1
    runs = [batch], [_sample(batch, n) for n in range(architectures.SAMPLES)]
    together, alone = (lk.kronecker(model, each, forward=forward, **WHOLE) for each in runs)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(together)
    assert not lk.budget.causes.unprotected_names(penalty)
    for name, entry in together.items():
        if not isinstance(entry, dict) or "directions" in entry:
            assert_close(comparable(entry), comparable(alone[name]), rtol=1e-3, atol=1e-5)


def _sample(batch, n):
    return torch.utils._pytree.tree_map(lambda tensor: tensor[n : n + 1], batch)


class Experts(nn.Module):
    """Each sample goes through two of three experts, in one of three ways."""

    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.way, self.stack = way, nn.Parameter(torch.randn(3, 5, 4).double())
        if way == "modules":
            self.layers = nn.ModuleList(nn.Linear(5, 4, bias=False) for _ in range(3))
            for layer, weight in zip(self.layers, self.stack.data, strict=True):
                layer.weight.data = weight.T.clone()
            del self.stack

    def forward(self, x):
        if self.way == "bmm":
            return (torch.stack([x, x.sin(), x]) @ self.stack)[:2].sum(0)
        if self.way == "select":
            return x @ self.stack[0] + x.sin() @ self.stack[1]
        return self.layers[0](x) + self.layers[1](x.sin())


@pytest.mark.parametrize("way", ["select", "bmm"])
def test_each_stacked_expert_is_a_layer(way):
    batches, options = [torch.randn(7, 5).double()], {"labels": "expected", "damping": 0.3}
    layers = lk.kronecker(Experts("modules"), batches, **options)
    entry = comparable(lk.kronecker(Experts(way), batches, **options)["stack"])
    for expert in range(2):
        expected = [*comparable(layers[f"layers.{expert}.weight"]).values()]
        assert_close([tensor[:, expert] for tensor in entry.values()], expected)
    assert entry["column_importance"][0, 2].min() > 0  # the unused expert has the damping
    assert entry["directions"][0, 2].any()


def test_grouped_experts_equal_a_loop_over_experts():
    found = []
    for implementation in "eager", "grouped_mm":
        torch.manual_seed(0)
        model, batch, forward, *_ = architectures.mixtral(implementation)
        curvature = lk.kronecker(model.float(), [batch], forward=forward, **WHOLE)
        found.append({n: comparable(e) for n, e in curvature.items() if "experts" in n})
    assert all(entry["directions"].dim() == 4 for entry in found[0].values())
    assert_close(*found, rtol=1e-3, atol=1e-5)


def test_no_weight_gradient_is_formed():
    shapes = set()

    class Results(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not op.is_view:
                shapes.add(tuple(sorted(result.shape)))
            return result

    model = nn.Sequential(nn.Embedding(31, 41), nn.Linear(41, 43), nn.Tanh(), nn.Linear(43, 47))
    with Results():
        lk.kronecker(model, [torch.arange(6)], labels="sampled", rank=2)
    assert (6, 43) in shapes and not shapes & {(31, 41), (41, 43), (43, 47)}


def test_the_top_directions_are_those_of_the_inputs():
    model, x = nn.Linear(60, 3), torch.randn(400, 60) * 0.7 ** torch.arange(60)
    top = lk.kronecker(model, x.split(64), labels="sampled", rank=4)["weight"]["directions"][0]
    values, vectors = torch.linalg.eigh(x.T @ x / 400)
    assert_close(top.T @ top, vectors[:, -4:] * values[-4:] @ vectors[:, -4:].T, atol=1e-3, rtol=0)


def test_lora_keeps_its_term_beside_the_others_and_skip_leaves_modules_out():
    model = with_lora(llama(), target_modules=["q_proj"], modules_to_save=["lm_head", "norm"])
    found = lk.kronecker(model, [text_batch()], forward=lk.causal_lm, skip=["layers.0"])
    kinds = {
        name.split("model.")[-1]: next(iter(e)) if isinstance(e, dict) else "diagonal"
        for name, e in found.items()
    }
    assert kinds.pop("layers.1.self_attn.q_proj") == "inputs"
    assert kinds.pop("lm_head.modules_to_save.default.weight") == "directions"
    assert {*kinds.values()} == {"diagonal"} and not any("layers.0" in name for name in kinds)
    with pytest.raises(ValueError, match="every trainable parameter"):
        lk.kronecker(nn.Sequential(nn.Linear(2, 2)), [torch.ones(1, 2)], skip="0")


def test_a_weight_with_another_use_on_any_batch_gets_the_diagonal():
    def function(m, x):
        return m.layer(x) + (m.layer.weight.sum(1) if x.min() > 0 else 0)

    model, batches = (
        architectures.Net(function, layer=nn.Linear(3, 2)),
        [-torch.ones(1, 3), torch.ones(1, 3)],
    )
    options = {"labels": "expected"}
    assert_close(lk.kronecker(model, batches, **options), lk.ewc(model, batches, **options))


def test_so_does_a_weight_that_a_reentrant_checkpoint_uses_too():
    def function(m, x):
        return checkpoint(m.layer, m.layer(x).tanh(), use_reentrant=True)

    model, batches = architectures.Net(function, layer=nn.Linear(3, 3)), [torch.randn(4, 3)]
    options = {"labels": "expected"}
    assert_close(lk.kronecker(model, batches, **options), lk.ewc(model, batches, **options))


def test_a_tied_weight_is_skipped_only_with_all_its_modules():
    estimate = partial(lk.kronecker, gpt2(), [text_batch()], forward=lk.causal_lm)
    assert "transformer.wte.weight" in estimate(skip="lm_head")
    assert "transformer.wte.weight" not in estimate(skip=["lm_head", "wte"])


def test_padding_does_not_count_in_relative_positions():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=9, decoder_start_token_id=0, **sizes))
    ids, found = torch.randint(1, 9, (1, 4)), []
    for padding in 0, 3:
        inputs, labels = F.pad(ids, (0, padding)), F.pad(ids, (0, padding), value=-100)
        batch = {"input_ids": inputs, "attention_mask": (inputs > 0).long(), "labels": labels}
        curvature = lk.kronecker(model.double(), [batch])
        found.append({n: comparable(e) for n, e in curvature.items() if "relative" in n})
    assert len(found[0]) == 2
    assert_close(*found, **CLOSE)


def test_rows_under_the_least_width_get_the_diagonal():
    found = lk.kronecker(gpt2(), [text_batch()], forward=lk.causal_lm, min_width=32)
    low_rank = [name for name, entry in found.items() if isinstance(entry, dict)]
    assert low_rank == [f"transformer.h.{n}.mlp.c_proj.weight" for n in range(2)]
