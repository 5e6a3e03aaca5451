"""Small LoRA models, and the Kronecker penalty with every matrix formed in full."""

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import lifelong_kernels as lk

WORDS = 23


def llama(width=16, inner=None):
    config = LlamaConfig(
        vocab_size=WORDS, hidden_size=width, intermediate_size=inner or width + 8,
        num_hidden_layers=2, num_attention_heads=2, initializer_range=0.3, bos_token_id=1,
        eos_token_id=2,
    )  # fmt: skip
    return LlamaForCausalLM(config)


def gpt2():
    config = GPT2Config(
        vocab_size=WORDS, n_embd=8, n_layer=2, n_head=2, n_positions=32, initializer_range=0.3,
        bos_token_id=None, eos_token_id=2,
    )  # fmt: skip
    return GPT2LMHeadModel(config)


def with_lora(base, dtype=torch.float64, **options):
    config = LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": "all-linear", **options})
    return get_peft_model(base, config).to(dtype)


def lora_mlp_with_batch_norm():
    """The model of the fixtures for format 3."""
    layers = nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3)
    return with_lora(nn.Sequential(*layers), target_modules=["0"], modules_to_save=["2"])


def text_batch(count=5, length=6, seed=0):
    """Random texts that are padded on the left, each with a prompt that has no labels."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, WORDS, (count, length), generator=generator)
    padding = torch.arange(count)[:, None] % 3
    mask = (torch.arange(length) >= padding).long()
    labels = ids.masked_fill(torch.arange(length) < padding + 2, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def lora_layers(model):
    named = model.named_modules()
    return {n.removeprefix("base_model.model."): m for n, m in named if isinstance(m, LoraLayer)}


def dense_factors(model, log_likelihoods):
    """Each LoRA layer's covariances of inputs and of output gradients, as full matrices.

    `log_likelihoods` must be lazy, and run one sample with no padding for each value.
    """
    layers, seen, sums, samples = lora_layers(model), {}, {}, 0
    hooks = [
        layer.register_forward_hook(lambda _, x, y, n=name: seen.update({n: (x[0], y)}))
        for name, layer in layers.items()
    ]
    for value in log_likelihoods:
        samples += 1
        for name, grad in zip(
            seen, torch.autograd.grad(value, [y for _, y in seen.values()]), strict=True
        ):
            x, g = (t.detach().double().reshape(-1, t.shape[-1]) for t in (seen[name][0], grad))
            new = x.T @ x, g.T @ g, len(x)
            sums[name] = [a + b for a, b in zip(sums.get(name, (0, 0, 0)), new, strict=True)]
    for hook in hooks:
        hook.remove()
    return {name: (c / rows, g / samples) for name, (c, g, rows) in sums.items()}


def text_log_likelihoods(model, batch):
    model.eval()
    for ids, mask, labels in zip(*batch.values(), strict=True):
        ids, labels = ids[mask == 1].to(model.device), labels[mask == 1].to(model.device)
        yield -nn.functional.cross_entropy(
            model(ids[None]).logits[0, :-1], labels[1:], reduction="sum"
        )


def dense_matrices(curvature):
    """Each layer's pair of full matrices, from the low-rank factors that `lk.kronecker` returns."""

    def matrix(top, rest):
        return top.double().T @ top.double() + rest.double().diag()

    return {
        name: (matrix(f["inputs"], f["input_diagonal"]), matrix(f["outputs"], f["output_diagonal"]))
        for name, f in curvature.items()
    }


def weight_delta(layer):
    """What a LoRA layer's active adapters add to its weight."""
    active = [key for key in layer.active_adapters if key in layer.lora_A]
    return sum(layer.scaling[k] * layer.lora_B[k].weight @ layer.lora_A[k].weight for k in active)


class DensePenaltyInLoss:
    """The Kronecker penalty from full matrices. It keeps every task, and runs under autograd."""

    def __init__(self, model, strength):
        self.layers, self.strength, self.tasks = lora_layers(model), strength, []

    def consolidate(self, curvature, decay=1.0):
        self.tasks = [(layer, c, g * decay, anchor) for layer, c, g, anchor in self.tasks]
        for name, (c, g) in dense_matrices(curvature).items():
            self.tasks.append((self.layers[name], c, g, weight_delta(self.layers[name]).detach()))

    def __call__(self):
        gaps = (
            ((weight_delta(layer) - anchor).double(), c, g) for layer, c, g, anchor in self.tasks
        )
        return self.strength * sum((d.T @ g @ d @ c).trace() for d, c, g in gaps)


def curvature_of(model, seed=0, **options):
    return lk.kronecker(
        model, [text_batch(seed=seed)], forward=lk.causal_lm, **{"rank": 3, **options}
    )


@torch.no_grad()
def perturb(*models, size=0.1):
    """Adds the same noise to the trainable parameters of each of `models`."""
    for params in zip(*(model.parameters() for model in models), strict=True):
        if params[0].requires_grad:
            step = size * torch.randn(params[0].shape)
            for param in params:
                param.add_(step.to(param))


def train_on_texts(model, optimizer, seeds, extra=lambda: 0):
    model.eval()
    for seed in seeds:
        optimizer.zero_grad()
        ids = text_batch(2, seed=seed)["input_ids"].to(model.device)
        loss = nn.functional.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:])
        (loss + extra()).backward()
        optimizer.step()


def texts_of(batches):
    """The tokens and labels of every text, without padding, in sorted order."""
    rows = [row for batch in batches for row in zip(*batch.values(), strict=True)]
    return sorted(
        (ids[mask == 1].tolist(), labels[mask == 1].tolist()) for ids, mask, labels in rows
    )


def assert_matches_dense_penalty(model, penalty, in_loss, **tolerances):
    trained = [param for param in model.parameters() if param.requires_grad]
    model.zero_grad()
    penalty.add_to_grads()
    assert_close(
        [p.grad for p in trained], [*torch.autograd.grad(in_loss(), trained)], **tolerances
    )
    assert_close(penalty.value(), in_loss(), **tolerances)
