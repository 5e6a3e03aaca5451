"""Models with random weights and random data, for the benchmarks that need a forward pass."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for a, b in ((3, 32), (32, 64), (64, 128), (128, 128)):
        layers += [nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))


def _resnet18() -> nn.Module:
    from torchvision.models import resnet18

    return resnet18(num_classes=10)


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


def _llama() -> Logits:
    from transformers import LlamaConfig, LlamaForCausalLM

    return Logits(LlamaForCausalLM(LlamaConfig(**_DECODER, intermediate_size=1376)))


def _lora() -> nn.Module:
    from peft import LoraConfig, get_peft_model

    # As after training. PEFT's own start has B = 0, which leaves A without a gradient.
    config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return Logits(get_peft_model(_llama().model, config))


def _mixtral() -> nn.Module:
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        **_DECODER, intermediate_size=688, num_local_experts=8, num_experts_per_tok=2
    )
    return Logits(MixtralForCausalLM(config))


def _images(*shape: int) -> Batch:
    return torch.randn(shape), torch.randint(10, shape[:1])


def tokens(vocabulary: int, samples: int, length: int) -> Batch:
    ids = torch.randint(vocabulary, (samples, length + 1))
    return ids[:, :-1].clone(), ids[:, 1:].clone()


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="sum")


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    batch: Callable[[], Batch]
    batches: int


WORKLOADS = {
    "mlp": Workload(lambda: mlp(784, 1024, 512, 256, 10), lambda: _images(128, 784), 32),
    "cnn": Workload(_cnn, lambda: _images(128, 3, 32, 32), 8),
    "resnet18": Workload(_resnet18, lambda: _images(32, 3, 96, 96), 8),
    "gpt2": Workload(lambda: gpt2(6), lambda: tokens(50257, 8, 64), 4),
    "llama": Workload(_llama, lambda: tokens(8000, 16, 64), 8),
    "lora": Workload(_lora, lambda: tokens(8000, 16, 64), 8),
    "mixtral": Workload(_mixtral, lambda: tokens(8000, 16, 64), 4),
}
