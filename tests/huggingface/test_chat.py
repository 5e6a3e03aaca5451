"""`protect` with chat models and TRL's SFTTrainer: prompts, templates and raw old data."""

import pytest
import transformers as hf
from datasets import Dataset
from peft import LoraConfig
from tokenizers.processors import TemplateProcessing
from trl import SFTConfig, SFTTrainer

from lifelong_kernels.huggingface import protect
from tests.support.trainers import (
    ASSISTANT,
    END,
    FEW_TEXTS,
    TEMPLATE,
    USER,
    protected_trainer,
    seeded_llama,
    tokenizer,
    training_arguments,
)


def prompts_and_replies(trainer):
    batches = trainer.protection.budget.state_dict()["reference"]["batches"]
    pairs = (pair for b in batches for pair in zip(b["input_ids"], b["labels"], strict=True))
    return [
        (ids[: (labels >= 0).byte().argmax()].tolist(), labels[labels >= 0].tolist())
        for ids, labels in pairs
    ]


def chat(question, answer=None):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return turns if answer else turns[:1]


def sft_trainer(folder, peft=None, **changes):
    data = Dataset.from_list([{"messages": chat("a b", "c c c")}] * 16)
    settings = training_arguments(folder, SFTConfig, max_length=32, **changes)
    return SFTTrainer(
        seeded_llama(),
        settings,
        train_dataset=data,
        processing_class=tokenizer(TEMPLATE),
        peft_config=peft,
    )


@pytest.mark.parametrize(
    "peft", [None, LoraConfig(r=2, target_modules="all-linear")], ids=["full", "lora"]
)
@pytest.mark.finds_its_device
def test_a_chat_model_replies_to_turns_that_it_writes_itself(peft, tmp_path):
    trainer = sft_trainer(tmp_path, peft)
    penalty = protect(trainer, **FEW_TEXTS | {"samples": 32})
    trainer.train()
    prompts = {tuple(prompt) for prompt, _ in prompts_and_replies(trainer)}
    chats = {prompt for prompt in prompts if prompt[0] == USER}
    assert all(p[-2:] == (END, ASSISTANT) and min(p[1:-2]) > 4 for p in chats)
    assert len(chats) > 1 and penalty.value() > 0
    assert len(prompts - chats) > 1 and all(len(p) == 1 and p[0] > 4 for p in prompts - chats)


def test_plain_texts_start_with_varied_tokens_after_the_tokenizers_own_bos(tmp_path):
    adds_bos = tokenizer()
    adds_bos.backend_tokenizer.post_processor = TemplateProcessing(
        "<s> $A </s>", None, [("<s>", 1), ("</s>", 2)]
    )
    arguments = {"samples": 32}, {"processing_class": adds_bos}
    trainer, _ = protected_trainer(tmp_path, None, *arguments, max_steps=1)
    trainer.train()
    prompts = {tuple(prompt) for prompt, _ in prompts_and_replies(trainer)}
    assert (1,) in prompts and len(prompts) > 3
    assert all(len(p) == 2 and p[0] == 1 and p[1] > 4 for p in prompts - {(1,)})


@pytest.mark.parametrize(
    "prompt",
    ["d e", chat("d e"), [8, 9], [USER, 8, 9, END, ASSISTANT], "<user> d e </s> <assistant>"],
)
def test_a_prompt_gets_the_template_once(prompt, tmp_path):
    trainer = sft_trainer(tmp_path, max_steps=1)
    protect(trainer, prompts=[prompt], **FEW_TEXTS)
    trainer.train()
    assert {tuple(prompt) for prompt, _ in prompts_and_replies(trainer)} == {
        (USER, 8, 9, END, ASSISTANT)
    }


def test_a_chat_template_may_take_its_content_as_a_list_of_parts(tmp_path):
    parts = TEMPLATE.replace("{{ m.content }}", "{% for c in m.content %}{{ c.text }}{% endfor %}")
    trainer, _ = protected_trainer(
        tmp_path, None, {"prompts": ["d e"]}, {"processing_class": tokenizer(parts)}, max_steps=1
    )
    trainer.train()
    assert {tuple(prompt) for prompt, _ in prompts_and_replies(trainer)} == {
        (USER, 8, 9, END, ASSISTANT)
    }


def test_the_tokenizer_in_a_models_folder_decides_whether_it_is_a_chat_model(tmp_path):
    seeded_llama().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="counts as a base model"):
        protected_trainer(tmp_path, hf.AutoModelForCausalLM.from_pretrained(tmp_path))
    tokenizer(TEMPLATE).save_pretrained(tmp_path)
    trainer, _ = protected_trainer(
        tmp_path, hf.AutoModelForCausalLM.from_pretrained(tmp_path), max_steps=1
    )
    trainer.train()
    assert any(prompt[0] == USER for prompt, _ in prompts_and_replies(trainer))


@pytest.mark.parametrize("packing", [False, True])
def test_sft_prepares_raw_old_data(packing, tmp_path):
    trainer = sft_trainer(tmp_path, packing=packing)
    penalty = protect(trainer, Dataset.from_list([{"messages": chat("d", "e f")}] * 8))
    trainer.train()
    ids = trainer.protection.budget.state_dict()["reference"]["batches"][0]["input_ids"]
    assert ids[0, :7].tolist() == [USER, 8, END, ASSISTANT, 9, 10, END] and penalty.value() > 0
