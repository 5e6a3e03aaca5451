"""Models with random weights and random data, for the benchmarks that need a forward pass."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for a, b in ((3, 32), (32, 64), (64, 128), (128, 128)):
        layers += [nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))


def resnet18() -> nn.Module:
    import torchvision

    return torchvision.models.resnet18(num_classes=10)


class Logits(nn.Module):
    """A Hugging Face language model as a function from token ids to logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids, use_cache=False).logits


def gpt2(layers: int) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return Logits(GPT2LMHeadModel(GPT2Config(n_layer=layers)))


_DECODER: dict[str, Any] = {
    "vocab_size": 8000,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
}


def llama() -> Logits:
    from transformers import LlamaConfig, LlamaForCausalLM

    return Logits(LlamaForCausalLM(LlamaConfig(**_DECODER, intermediate_size=1376)))


def llama_with_lora() -> nn.Module:
    from peft import LoraConfig, get_peft_model

    # Random factors, as after training. With PEFT's default of B = 0, A's gradient would be zero.
    config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return Logits(get_peft_model(llama().model, config))


def mixtral() -> nn.Module:
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        **_DECODER, intermediate_size=688, num_local_experts=8, num_experts_per_tok=2
    )
    return Logits(MixtralForCausalLM(config))


def random_images(*shape: int) -> Batch:
    return torch.randn(shape), torch.randint(10, shape[:1])


def random_tokens(vocabulary: int, samples: int, length: int) -> Batch:
    """Returns token ids, and the next token of each as its target."""
    ids = torch.randint(vocabulary, (samples, length + 1))
    return ids[:, :-1].clone(), ids[:, 1:].clone()


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="sum")
