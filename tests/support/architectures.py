"""Real architectures at toy size, each with a batch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import lifelong_kernels as lk

SAMPLES, TOKENS, VOCABULARY, CLASSES = 4, 8, 23, 5
SMALL = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


class Case(NamedTuple):
    model: nn.Module
    batch: dict
    forward: object = None
    general: str = ""  # a pattern for the names of the parameters that may take the general path


def labels():
    return torch.randint(CLASSES, (SAMPLES,))


def text():
    """One text is padded on the right, one on the left, and the others not at all."""
    ids = torch.randint(1, VOCABULARY, (SAMPLES, TOKENS))
    mask = torch.ones_like(ids)
    mask[0, 5:] = mask[1, :3] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def images():
    return {"pixel_values": torch.randn(SAMPLES, 3, 12, 12), "labels": labels()}


def features(*shape):
    return {"x": torch.randn(SAMPLES, *shape), "labels": labels()}


def gpt2_model():
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16, "vocab_size": VOCABULARY}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def llama_model():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, vocab_size=VOCABULARY, pad_token_id=0))


def resnet():
    config = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], num_labels=CLASSES
    )
    model = hf.ResNetForImageClassification(config)
    model(torch.randn(8, 3, 12, 12))  # running statistics that are not 0 and 1
    return Case(model, images())


def vit():
    config = hf.ViTConfig(**SMALL, image_size=12, patch_size=4, num_labels=CLASSES)
    return Case(hf.ViTForImageClassification(config), images())


def gpt2():
    return Case(gpt2_model(), text(), lk.causal_lm)


def gpt2_without_a_mask():
    return Case(gpt2_model(), {"input_ids": text()["input_ids"]}, lk.causal_lm)


def llama():
    return Case(llama_model(), text(), lk.causal_lm)


def gemma():
    config = hf.GemmaConfig(**SMALL, vocab_size=VOCABULARY, num_key_value_heads=1, head_dim=8)
    return Case(hf.GemmaForCausalLM(config), text(), lk.causal_lm)


def bert():
    config = hf.BertConfig(**SMALL, vocab_size=VOCABULARY, num_labels=CLASSES)
    return Case(hf.BertForSequenceClassification(config), {**text(), "labels": labels()})


def roberta():
    """RoBERTa numbers positions from the padding token's id onwards."""
    config = hf.RobertaConfig(**SMALL, vocab_size=VOCABULARY, is_decoder=True, pad_token_id=0)
    return Case(hf.RobertaForCausalLM(config), text(), lk.causal_lm)


def mixtral(implementation="eager"):
    experts = {"num_local_experts": 3, "experts_implementation": implementation}
    config = hf.MixtralConfig(**SMALL, **experts, num_key_value_heads=2, vocab_size=VOCABULARY)
    return Case(hf.MixtralForCausalLM(config), text(), lk.causal_lm)


def qwen_moe(implementation="eager"):
    """The model has so many experts that some get one row, and some none."""
    experts = {
        "num_experts": 24,
        "num_experts_per_tok": 2,
        "experts_implementation": implementation,
    }
    widths = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    config = hf.Qwen2MoeConfig(
        **SMALL, **experts, **widths, num_key_value_heads=2, vocab_size=VOCABULARY
    )
    return Case(hf.Qwen2MoeForCausalLM(config), text(), lk.causal_lm)


def lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return Case(peft.get_peft_model(llama_model(), config), text(), lk.causal_lm)


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.function(self, x)


def lstm():
    parts = {"rnn": nn.LSTM(3, 6, 2, dropout=0.5), "head": nn.Linear(6, CLASSES)}
    model = Net(lambda m, x: m.head(m.rnn(x.transpose(0, 1))[0][-1]), **parts)
    return Case(model, features(SAMPLES, 3), general=".")


def time_first():
    """With as many time steps as samples, no shape shows which dimension is the batch."""
    parts = {"layer": nn.TransformerEncoderLayer(6, 2, 8), "head": nn.Linear(6, CLASSES)}
    return Case(
        Net(lambda m, x: m.head(m.layer(x.transpose(0, 1)).mean(0)), **parts), features(SAMPLES, 6)
    )


def convolutions():
    body = nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=2, padding=2, dilation=2),
        nn.ReLU(inplace=True),
        nn.GroupNorm(2, 4),
        nn.Conv2d(4, 8, (1, 2), groups=2, padding=1, padding_mode="reflect"),
        nn.ConvTranspose2d(8, 4, 2, stride=2, output_padding=1, groups=2),
        nn.Unflatten(1, (2, 2)),
        nn.Conv3d(2, 3, 2),
        nn.Flatten(2),
        nn.Conv1d(3, CLASSES, 3),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
    )
    return Case(Net(lambda m, x: m.body(x), body=body), features(3, 7, 7))


def tied_and_functional():
    def function(m, x):
        h = m.a(m.a(x + m.positions[:, 1:4]).tanh()) * m.gain * m.scalar
        h = m.norm(h @ m.a.weight + F.linear(h, m.flat.view(6, 6), m.a.bias))
        return m.head(h.mean(1)) * m.odd.exp()

    parts = {"a": nn.Linear(6, 6), "head": nn.Linear(6, CLASSES), "unused": nn.Linear(2, 2)}
    shapes = {
        "positions": (1, 5, 6),
        "gain": (3, 1),
        "scalar": (),
        "flat": (36,),
        "odd": (CLASSES,),
    }
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    return Case(
        Net(function, norm=nn.RMSNorm(6), **parts, **tensors), features(3, 6), general="odd"
    )


def partly_covered():
    def function(m, x):
        h = m.a(x) / m.a.weight.norm(dim=1) + m.idle(x[:0]).sum()
        return m.head(h @ m.b.T @ m.b.transpose(-1, -2))

    parts = {"a": nn.Linear(6, 6), "idle": nn.Linear(6, 2), "head": nn.Linear(6, CLASSES)}
    return Case(
        Net(function, b=torch.randn(6, 6) / 3, **parts), features(6), general="^a.weight|idle"
    )


def instance_norm():
    body = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.InstanceNorm2d(4, affine=True), nn.Conv2d(4, CLASSES, 3)
    )
    model = Net(lambda m, x: m.body(x).mean((2, 3)), body=body)
    return Case(model.to(memory_format=torch.channels_last), features(2, 8, 8), general="body.1")


def routed_rows():
    """The rows divide evenly among the samples, but in an order that the data decides."""

    def function(m, x):
        rows = x.flatten(0, 1)
        order = rows[:, 0].argsort()
        return m.head(m.expert(rows[order])[order.argsort()].view(len(x), -1, 6).tanh().sum(1))

    model = Net(function, expert=nn.Linear(6, 6), head=nn.Linear(6, CLASSES))
    return Case(model, features(3, 6))


def shared_rows():
    """A layer that runs on as many prototypes as there are samples."""
    parts = {"prototypes": torch.randn(SAMPLES, 6), "layer": nn.Linear(6, 6)}
    return Case(
        Net(lambda m, x: F.pad(x @ m.layer(m.prototypes).T, (0, 1)), **parts),
        features(6),
        general=".",
    )


def checkpointed(reentrant=False):
    def function(m, x):
        return m.head(checkpoint(m.block, m.block[0](x), use_reentrant=reentrant).mean(1))

    block = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 6))
    model = Net(function, block=block, head=nn.Linear(6, CLASSES))
    return Case(model, features(3, 6), general="." if reentrant else "")


def reentrant():
    return checkpointed(reentrant=True)


class HiddenUse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach().requires_grad_(), layer
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        ctx.x.grad = None
        with torch.enable_grad():
            ctx.layer(ctx.x).backward(grad)
        return ctx.x.grad, None


def python_function():
    def function(m, x):
        return m.head(HiddenUse.apply(HiddenUse.apply(m.both(x), m.both), m.hidden))

    parts = {"both": nn.Linear(6, 6), "hidden": nn.Linear(6, 6), "head": nn.Linear(6, CLASSES)}
    return Case(Net(function, **parts), features(6), general=".")


ALL = [
    *(resnet, vit, gpt2, gpt2_without_a_mask, llama, gemma, bert, mixtral, qwen_moe, lora, lstm),
    *(time_first, convolutions, tied_and_functional, routed_rows, shared_rows),
    *(roberta, partly_covered, instance_norm, checkpointed, reentrant, python_function),
]
