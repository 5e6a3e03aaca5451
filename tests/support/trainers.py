"""Tiny models, tokenizers and data for the real Trainers."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments, training_args

from lifelong_kernels.huggingface import protect
from tests.support.lora import WORDS, llama, with_lora
from tests.support.targets import ACCELERATORS, ON_STAND_IN

if ON_STAND_IN:
    training_args.is_torch_bf16_gpu_available = lambda: True

FEW_TEXTS = {"samples": 12, "tokens": 6}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
USER, ASSISTANT, END = 3, 4, 2


def tokenizer(template=None):
    special = ["<pad>", "<s>", "</s>", "<user>", "<assistant>"]
    words = [*special, *"abcdefghijklmnopqrstuvwxyz"[: WORDS - len(special)]]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "a"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>",
        extra_special_tokens=special[3:], chat_template=template,
    )  # fmt: skip


def seeded_llama():
    """Its `down_proj` weights are wide enough for `protect` to give them low-rank terms."""
    torch.manual_seed(0)
    return llama(inner=72)


def training_rows(count=32, seed=0):
    """The rows use only four words, so that a tiny model can learn them and forget the others."""
    ids = torch.randint(5, 9, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in ids]


def training_arguments(folder, kind=TrainingArguments, **changes):
    settings = {
        "max_steps": 6, "save_steps": 3, "logging_steps": 1, "learning_rate": 1e-2, "bf16": False,
        "per_device_train_batch_size": 4, "disable_tqdm": True, "dataloader_pin_memory": False,
        "use_cpu": not ACCELERATORS,
    }  # fmt: skip
    return kind(str(folder), **settings | changes)


def protected_trainer(folder, model=None, protection=(), trainer=(), **changes):
    """A Trainer, and the Penalty that `protect` returned for it.

    `protection` holds arguments for `protect`, `trainer` for Trainer, and `changes` for
    TrainingArguments.
    """
    built = Trainer(
        model or seeded_llama(),
        training_arguments(folder, **changes),
        train_dataset=training_rows(),
        **dict(trainer),
    )
    return built, protect(built, **FEW_TEXTS | dict(protection))


def assert_anchored_at(penalty, values):
    """Gives the penalty's model these weights, as low-rank terms keep only a digest of them."""
    for param, value in zip(penalty.model.parameters(), values, strict=True):
        param.data.copy_(value)
    assert penalty.is_at_anchor() and penalty.value() == 0


def logged(trainer, key):
    """The values of `protect/KEY` that the Trainer logged at its training steps."""
    return [row[f"protect/{key}"] for row in trainer.state.log_history if "loss" in row]


def lora_llama(**options):
    torch.manual_seed(0)
    return with_lora(llama(), torch.float32, **options)


def optimizer_of(trainer):
    """The optimizer inside accelerate's wrapper."""
    return trainer.optimizer.optimizer
