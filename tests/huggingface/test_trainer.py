"""`protect`, with the real Trainer, Seq2SeqTrainer and SFTTrainer."""

import random
import subprocess
import sys

import pytest
import torch
import transformers as hf
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import lifelong_kernels as lk
from lifelong_kernels.huggingface import protect
from tests.support.lora import WORDS, with_lora
from tests.support.markov import markov_loss, markov_model, markov_texts
from tests.support.oracle import assert_same
from tests.support.trainers import (
    ASSISTANT,
    END,
    FEW_TEXTS,
    TEMPLATE,
    USER,
    logged,
    protected_trainer,
    seeded_llama,
    tokenizer,
    training_arguments,
    training_rows,
)
from tests.support.training import weights


def lora(**options):
    return with_lora(seeded_llama(), torch.float32, **options)


def optimizer_of(trainer):
    return trainer.optimizer.optimizer


def old_texts(trainer):
    batches = trainer.protection.budget.state_dict()["reference"]["batches"]
    pairs = (pair for b in batches for pair in zip(b["input_ids"], b["labels"], strict=True))
    return [
        (ids[: (labels >= 0).byte().argmax()].tolist(), labels[labels >= 0].tolist())
        for ids, labels in pairs
    ]


@pytest.mark.parametrize("model", [seeded_llama, lora])
def test_one_line_holds_the_default_budget(model, tmp_path):
    settings = {"max_steps": 200, "save_strategy": "no", "logging_steps": 50, "learning_rate": 3e-3}
    trainer, penalty = protected_trainer(
        tmp_path, model(), {"samples": 96, "tokens": 12}, **settings
    )
    other = lk.generated_batches(trainer.model, samples=128, tokens=12, batch_size=128)
    meter = lk.Budget(penalty, other, kl=None, forward=lk.causal_lm)
    assert not penalty.terms
    trainer.train()
    assert 0.075 < meter.measure() < 0.125
    assert trainer.state.log_history[-1]["protect/kl"] == trainer.protection.budget.measure()
    assert {hasattr(term, "parts") for term in penalty.terms.values()} == {model is lora}


def test_at_strength_zero_it_trains_as_trainer_does(tmp_path):
    settings = {
        "weight_decay": 0.3, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-4,
        "max_grad_norm": 0.05, "gradient_accumulation_steps": 2, "warmup_steps": 2,
        "lr_scheduler_type": "cosine", "neftune_noise_alpha": 1.0,
    }  # fmt: skip
    plain = hf.Trainer(
        seeded_llama(), training_arguments(tmp_path, **settings), train_dataset=training_rows()
    )
    plain.train()
    trainer, _ = protected_trainer(tmp_path, protection={"strength": 0.0}, **settings)
    trainer.train()
    assert type(optimizer_of(trainer)) is lk.AdamW
    torch.testing.assert_close(weights(trainer.model), weights(plain.model))
    assert logged(trainer, "strength") == [0] * 6 and logged(trainer, "kl")[-1] > 0


def test_callbacks_see_the_logs_and_a_strength_is_the_first(tmp_path):
    seen = []

    class Listener(hf.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.append(dict(logs))

    protection = {"budget": 0.01, "strength": 7.0}
    trainer, penalty = protected_trainer(tmp_path, None, protection, {"callbacks": [Listener()]})
    trainer.train()
    assert seen[0]["protect/strength"] == 7 != seen[1]["protect/strength"]
    assert seen[-1]["protect/penalty"] == penalty.value() > 0


CASES = {
    "plain": (seeded_llama, {}, {}),
    "lora": (lora, {}, {}),
    "8 bits": (lambda: seeded_llama().bfloat16(), {"compact": "8bit"}, {}),
    "autocast": (seeded_llama, {}, {"bf16": True, "gradient_accumulation_steps": 2}),
    "adafactor": (seeded_llama, {}, {"optim": "adafactor"}),
    "sgd": (seeded_llama, {"budget": 1e-3}, {"optim": "sgd", "learning_rate": 0.1}),
    "bitsandbytes": (seeded_llama, {}, {"optim": "adamw_8bit"}),
    "fixed": (seeded_llama, {"strength": 3.0}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_bit_for_bit_and_estimates_nothing(case, tmp_path, monkeypatch):
    model, protection, settings = CASES[case]
    whole, penalty = protected_trainer(tmp_path / "a", model(), protection, **settings)
    whole.train()
    assert isinstance(optimizer_of(whole), lk.AdamW) == ("optim" not in settings)
    monkeypatch.setattr("lifelong_kernels.huggingface.old_data.Source.batches", None)
    resumed, other = protected_trainer(tmp_path / "b", model(), protection, **settings)
    resumed.train(str(tmp_path / "a/checkpoint-3"))
    assert_same(weights(resumed.model), weights(whole.model))
    assert other.value() == penalty.value() > 0
    assert resumed.protection.budget.history == whole.protection.budget.history


def test_the_weights_alone_resume_with_the_first_anchor_and_budget(tmp_path):
    trainer, _ = protected_trainer(
        tmp_path, protection={"budget": 0.03}, save_only_model=True, max_steps=3
    )
    trainer.train()
    resumed, penalty = protected_trainer(tmp_path, save_only_model=True)
    resumed.train(resume_from_checkpoint=True)
    assert_same([term.anchor.cpu() for term in penalty.terms.values()], weights(seeded_llama()))
    assert resumed.protection.budget.kl == 0.03 and resumed.protection.budget.steps == 6


@pytest.mark.parametrize("name", ["penalty.safetensors", "budget.pt"])
def test_a_checkpoint_without_its_protection_is_refused(name, tmp_path):
    protected_trainer(tmp_path, max_steps=3)[0].train()
    (tmp_path / "checkpoint-3" / name).unlink()
    trainer, _ = protected_trainer(tmp_path)
    with pytest.raises(ValueError, match=f"has no {name}"):
        trainer.train(True)
    assert_same(weights(trainer.model.cpu()), weights(seeded_llama()))


def test_a_failed_resume_never_becomes_a_new_anchor(tmp_path):
    protected_trainer(tmp_path, max_steps=3)[0].train()
    (tmp_path / "checkpoint-3/penalty.safetensors").write_bytes(b"cut")
    trainer, _ = protected_trainer(tmp_path)
    with pytest.raises(ValueError, match="truncated"):
        trainer.train(True)
    with pytest.raises(ValueError, match="did not load"):
        trainer.train()


def test_a_second_train_keeps_the_anchor(tmp_path):
    trainer, penalty = protected_trainer(tmp_path)
    trainer.train(), trainer.train()
    assert penalty.tasks == 1 and trainer.protection.budget.steps == 12
    assert_same([term.anchor.cpu() for term in penalty.terms.values()], weights(seeded_llama()))


@pytest.mark.parametrize("moved", [False, True])
def test_a_loaded_penalty_is_anchored_where_its_round_starts(moved, tmp_path):
    trainer, penalty = protected_trainer(tmp_path)
    trainer.train()
    penalty.save(tmp_path / "published")
    model = trainer.model if moved else seeded_llama()
    start, (second, loaded) = weights(model.cpu()), protected_trainer(tmp_path, model)
    loaded.load(tmp_path / "published")
    second.train()
    assert_same([term.anchor.cpu() for term in loaded.terms.values()], start)
    assert loaded.tasks == 1 + moved
    for old, new in zip(penalty.terms.values(), loaded.terms.values(), strict=True):
        assert (
            (new.importance > old.importance).all()
            if moved
            else new.importance.equal(old.importance)
        )


@pytest.mark.parametrize("adapter", [False, True], ids=["full", "lora"])
def test_a_second_round_keeps_the_first_task_and_learns_its_own(adapter, tmp_path):
    model = with_lora(markov_model(), torch.float32, r=8) if adapter else markov_model()
    settings = {"max_steps": 120, "save_strategy": "no", "logging_steps": 120}
    settings |= {"per_device_train_batch_size": 16, "learning_rate": 1e-2 if adapter else 3e-3}
    losses = [[markov_loss(model, language) for language in range(3)]]
    for task in (1, 2):
        data = [{"input_ids": ids, "labels": ids} for ids in markov_texts(task, 512)]
        trainer = hf.Trainer(model, training_arguments(tmp_path, **settings), train_dataset=data)
        penalty = protect(trainer, budget=0.3, samples=96, tokens=16)
        if task == 2:
            penalty.load(tmp_path / "first")
        trainer.train()
        penalty.save(tmp_path / "first")
        losses.append([markov_loss(model, language) for language in range(3)])
    start, first, second = losses
    assert first[1] < start[1] - 1 and second[2] < first[2] - 1
    assert second[1] < first[1] + 0.25 * (start[1] - first[1])


SECRET = [21, 20, 22, 19, 21, 22, 20]


class NoisyRows(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        ids = torch.tensor([*SECRET, random.randrange(5, 9), int(torch.randint(5, 9, ()))])
        return {"input_ids": ids, "labels": ids}


def secret_rows():
    return [dict.fromkeys(["input_ids", "labels"], torch.tensor([*SECRET, n])) for n in range(12)]


USERS_DATA = {
    "a list": lambda: {"old_data": secret_rows()},
    "a generator": lambda: {"old_data": iter(secret_rows())},
    "augmented": lambda: {"old_data": NoisyRows()},
    "prompts": lambda: {"prompts": [SECRET, [5, *SECRET]]},
}


def holds_the_secret(folder):
    saved = torch.load(folder / "budget.pt", weights_only=True)
    leaves = torch.utils._pytree.tree_leaves(saved)
    numbers = [n for x in leaves for n in (x.flatten().tolist() if torch.is_tensor(x) else [x])]
    raw = torch.tensor(SECRET).numpy().tobytes()
    in_a_file = any(raw in file.read_bytes() for file in folder.iterdir())
    return in_a_file or str(SECRET)[1:-1] in str(numbers)


@pytest.mark.filterwarnings("error:the budget's batches")
@pytest.mark.parametrize("case", USERS_DATA)
def test_a_checkpoint_holds_no_data_of_the_users_and_resumes_bit_for_bit(case, tmp_path):
    whole, _ = protected_trainer(tmp_path / "a", protection=USERS_DATA[case]())
    whole.train()
    resumed, _ = protected_trainer(tmp_path / "b", protection=USERS_DATA[case]() | {"samples": 4})
    resumed.train(str(tmp_path / "a/checkpoint-3"))
    assert_same(weights(resumed.model), weights(whole.model))
    assert resumed.protection.budget.history == whole.protection.budget.history
    assert not any(map(holds_the_secret, tmp_path.glob("*/checkpoint-*")))


@pytest.mark.parametrize("case", ["a list", "prompts"])
@pytest.mark.parametrize("other", [{}, {"old_data": training_rows(12)}, {"prompts": [[5, 6]]}])
def test_a_resume_with_other_data_is_refused_before_the_weights_load(case, other, tmp_path):
    protected_trainer(tmp_path, protection=USERS_DATA[case](), max_steps=3)[0].train()
    trainer, _ = protected_trainer(tmp_path, protection=other)
    with pytest.raises(ValueError, match=f"same {next(iter(USERS_DATA[case]()))}"):
        trainer.train(True)
    assert_same(weights(trainer.model.cpu()), weights(seeded_llama()))


@pytest.mark.filterwarnings("error:the budget's batches")
@pytest.mark.parametrize("case", ["a list", "prompts"])
def test_a_checkpoint_in_format_3_resumes_and_later_ones_drop_the_data(case, tmp_path):
    def run(steps, checkpoint=None):
        trainer, _ = protected_trainer(tmp_path, protection=USERS_DATA[case](), max_steps=steps)
        trainer.train(checkpoint)
        return trainer.protection.budget

    torch.save(run(3).state_dict(), tmp_path / "checkpoint-3/budget.pt")
    assert holds_the_secret(tmp_path / "checkpoint-3")
    assert run(6, True).steps == 6 and not holds_the_secret(tmp_path / "checkpoint-6")
    assert run(9, True).steps == 9


def test_old_data_that_cannot_be_read_twice_alike_is_named_before_training(tmp_path):
    class Unseeded(NoisyRows):
        generator = random.Random(0)

        def __getitem__(self, index):
            ids = torch.tensor(self.generator.choices(range(5, 20), k=6))
            return {"input_ids": ids, "labels": ids}

    with pytest.warns(UserWarning, match="cannot be resumed"):
        protected_trainer(tmp_path, protection={"old_data": Unseeded()}, max_steps=1)[0].train()


def test_the_users_own_optimizer_is_kept(tmp_path):
    model = seeded_llama()
    own = torch.optim.RMSprop(model.parameters(), 1e-3)
    trainer, penalty = protected_trainer(tmp_path, model, trainer={"optimizers": (own, None)})
    trainer.train()
    assert optimizer_of(trainer) is own and own.penalty is penalty and penalty.value() > 0


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["lm_head"], "bias": "all"}, {"use_dora": True}]
)
def test_all_that_trains_beside_an_adapter_is_protected(options, tmp_path):
    trainer, penalty = protected_trainer(tmp_path, lora(**options))
    trained = [name for name, p in trainer.model.named_parameters() if p.requires_grad]
    trainer.train()
    assert trained == [name for name, p in trainer.model.named_parameters() if p.requires_grad]
    assert all(any(term in name for term in penalty.terms) for name in trained)


REFUSED = {
    "model_init": lambda f: protect(
        hf.Trainer(None, training_arguments(f), model_init=seeded_llama)
    ),
    "steps in hooks": lambda f: protected_trainer(f, optim="lomo"),
    "'galore_adamw_layerwise'": lambda f: protected_trainer(f, optim="galore_adamw_layerwise"),
    "a penalty already": lambda f: protect(protected_trainer(f)[0]),
    "above 0": lambda f: protected_trainer(f, protection={"budget": 0}),
    "pass old_data": lambda f: protected_trainer(f, resnet()),
    "not both": lambda f: protected_trainer(
        f, protection={"old_data": training_rows(), "prompts": [[1]]}
    ),
    "like train_dataset": lambda f: protected_trainer(
        f, protection={"old_data": {"train": training_rows()}}
    ),
    "no tokenizer": lambda f: protected_trainer(f, protection={"prompts": ["a b"]}),
    "leaves only 3": lambda f: protected_trainer(f, protection={"prompts": [[5], [5] * 2045]}),
    "no KL": lambda f: protected_trainer(
        f,
        hf.LlamaForSequenceClassification(
            hf.LlamaConfig(**seeded_llama().config.to_dict() | {"problem_type": "regression"})
        ),
    ),
    "kept apart": lambda f: protected_trainer(f, protection={"old_data": training_rows(1)})[
        0
    ].train(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message](tmp_path)


def resnet():
    torch.manual_seed(0)
    config = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3, layer_type="basic"
    )
    return hf.ResNetForImageClassification(config)


@pytest.mark.filterwarnings("ignore:the budget")
@pytest.mark.parametrize("hold", [True, False])
def test_running_statistics_are_held_unless_told_not_to(hold, tmp_path):
    images = [{"pixel_values": x + 1, "labels": 1} for x in torch.randn(16, 3, 8, 8)]
    for checkpoint in None, str(tmp_path / "checkpoint-3"):
        trainer = hf.Trainer(resnet(), training_arguments(tmp_path), train_dataset=images)
        penalty = protect(trainer, images, hold_statistics=hold)
        trainer.train(checkpoint)
        drifts = [row.drift for name, row in penalty.summary().items() if "running" in name]
        assert len(drifts) == 6 and any(drifts) != hold


def test_seq2seq(tmp_path):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
    )
    pairs = [
        {"input_ids": [5 + n] * (2 + n % 3), "labels": [6 + n] * (1 + n % 2), "id": "x"}
        for n in range(12)
    ]
    trainer = hf.Seq2SeqTrainer(
        model, training_arguments(tmp_path, hf.Seq2SeqTrainingArguments), train_dataset=pairs[:4],
        data_collator=hf.DataCollatorForSeq2Seq(tokenizer(), model),
    )  # fmt: skip
    penalty = protect(trainer, Dataset.from_list(pairs[4:]), budget=0.01)
    trainer.train()
    assert len(penalty.terms) == len([*model.parameters()]) and logged(trainer, "kl")[-1] > 0


def chat(question, answer=None):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return turns if answer else turns[:1]


def sft(folder, peft=None, **changes):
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
def test_a_chat_model_replies_to_turns_that_it_writes_itself(peft, tmp_path):
    trainer = sft(tmp_path, peft)
    penalty = protect(trainer, **FEW_TEXTS)
    trainer.train()
    prompts = [prompt for prompt, _ in old_texts(trainer)]
    assert all(p[0] == USER and p[-2:] == [END, ASSISTANT] and min(p[1:-2]) > 4 for p in prompts)
    assert len({*map(tuple, prompts)}) > 1 and penalty.value() > 0


@pytest.mark.parametrize(
    "prompt",
    ["d e", chat("d e"), [8, 9], [USER, 8, 9, END, ASSISTANT], "<user> d e </s> <assistant>"],
)
def test_a_prompt_gets_the_template_once(prompt, tmp_path):
    trainer = sft(tmp_path, max_steps=1)
    protect(trainer, prompts=[prompt], **FEW_TEXTS)
    trainer.train()
    assert {tuple(prompt) for prompt, _ in old_texts(trainer)} == {(USER, 8, 9, END, ASSISTANT)}


def test_a_template_may_want_its_content_in_parts(tmp_path):
    parts = TEMPLATE.replace("{{ m.content }}", "{% for c in m.content %}{{ c.text }}{% endfor %}")
    trainer, _ = protected_trainer(
        tmp_path, None, {"prompts": ["d e"]}, {"processing_class": tokenizer(parts)}, max_steps=1
    )
    trainer.train()
    assert {tuple(prompt) for prompt, _ in old_texts(trainer)} == {(USER, 8, 9, END, ASSISTANT)}


def test_the_tokenizer_beside_a_model_tells_whether_it_chats(tmp_path):
    seeded_llama().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="counts as a base model"):
        protected_trainer(tmp_path, hf.AutoModelForCausalLM.from_pretrained(tmp_path))
    tokenizer(TEMPLATE).save_pretrained(tmp_path)
    trainer, _ = protected_trainer(
        tmp_path, hf.AutoModelForCausalLM.from_pretrained(tmp_path), max_steps=1
    )
    trainer.train()
    assert all(prompt[0] == USER for prompt, _ in old_texts(trainer))


def test_a_loaded_penalty_that_covers_too_little_is_named(tmp_path):
    trainer, penalty = protected_trainer(tmp_path, protection={"strength": 1.0}, max_steps=1)
    penalty.consolidate({"lm_head.weight": torch.ones_like(trainer.model.lm_head.weight)})
    with pytest.warns(UserWarning, match="embed_tokens.weight' unprotected"):
        trainer.train()


@pytest.mark.parametrize("packing", [False, True])
def test_sft_prepares_raw_old_data(packing, tmp_path):
    trainer = sft(tmp_path, packing=packing)
    penalty = protect(trainer, Dataset.from_list([{"messages": chat("d", "e f")}] * 8))
    trainer.train()
    ids = trainer.protection.budget.state_dict()["reference"]["batches"][0]["input_ids"]
    assert ids[0, :7].tolist() == [USER, 8, END, ASSISTANT, 9, 10, END] and penalty.value() > 0


def test_transformers_stays_optional():
    code = (
        "import sys, lifelong_kernels; assert not {'transformers', 'peft', 'trl'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
