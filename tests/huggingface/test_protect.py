"""`protect`, with the real Trainer and Seq2SeqTrainer."""

import subprocess
import sys

import pytest
import torch
import transformers as hf
from datasets import Dataset

import lifelong_kernels as lk
from bench.common.markov import markov_loss, markov_model, markov_texts
from lifelong_kernels.huggingface import protect
from tests.support.lora import WORDS, with_lora
from tests.support.oracle import assert_same
from tests.support.trainers import (
    assert_anchored_at,
    logged,
    lora_llama,
    optimizer_of,
    protected_trainer,
    seeded_llama,
    tokenizer,
    training_arguments,
    training_rows,
)
from tests.support.training import weights


@pytest.mark.parametrize("model", [seeded_llama, lora_llama])
def test_protect_with_defaults_holds_the_kl_near_the_default_budget(model, tmp_path):
    settings = {"max_steps": 200, "save_strategy": "no", "logging_steps": 50, "learning_rate": 3e-3}
    trainer, penalty = protected_trainer(
        tmp_path, model(), {"samples": 96, "tokens": 12}, **settings
    )
    unseen_texts = lk.generated_batches(trainer.model, samples=128, tokens=12, batch_size=128)
    meter = lk.Budget(penalty, unseen_texts, kl=None, forward=lk.causal_lm)
    assert not penalty.terms
    trainer.train()
    assert 0.075 < meter.measure() < 0.125
    assert trainer.state.log_history[-1]["protect/kl"] == trainer.protection.budget.measure()
    kinds = {type(term).__name__ for term in penalty.terms.values()}
    assert kinds == ({"KroneckerTerm"} if model is lora_llama else {"LowRankTerm", "DiagonalTerm"})


@pytest.mark.parametrize("options", [{"budget": 0.1}, {"strength": 1.0}], ids=str)
def test_low_rank_terms_get_a_floor_only_without_a_budget(options, tmp_path):
    trainer, penalty = protected_trainer(tmp_path, protection=options, max_steps=1)
    trainer.train()
    state = penalty.state_dict()
    floored = [name in state["importance"] for name in state["low_rank"]]
    assert floored == ["strength" in options] * 2
    assert all(each.min() > 0 for each in state["importance"].values())


@pytest.mark.finds_its_device
def test_at_strength_zero_training_equals_an_unprotected_trainers(tmp_path):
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


def test_callbacks_see_the_logs_and_a_given_strength_is_the_initial_one(tmp_path):
    seen = []

    class Listener(hf.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.append(dict(logs))

    protection = {"budget": 0.01, "strength": 7.0}
    trainer, penalty = protected_trainer(tmp_path, None, protection, {"callbacks": [Listener()]})
    trainer.train()
    assert seen[0]["protect/strength"] == 7 != seen[1]["protect/strength"]
    assert seen[-1]["protect/penalty"] == penalty.value() > 0


def test_a_second_train_keeps_the_anchor(tmp_path):
    trainer, penalty = protected_trainer(tmp_path)
    trainer.train(), trainer.train()
    assert penalty.tasks == 1 and trainer.protection.budget.steps == 12
    assert_anchored_at(penalty, weights(seeded_llama()))


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.finds_its_device
def test_a_loaded_penalty_is_anchored_where_its_round_starts(moved, tmp_path):
    trainer, penalty = protected_trainer(tmp_path)
    trainer.train()
    penalty.save(tmp_path / "published")
    model = trainer.model if moved else seeded_llama()
    start, (second, loaded) = weights(model.cpu()), protected_trainer(tmp_path, model)
    loaded.load(tmp_path / "published")
    second.train()
    assert_anchored_at(loaded, start)
    assert loaded.tasks == 1 + moved
    for old, new in zip(penalty.terms.values(), loaded.terms.values(), strict=True):
        before, after = (
            t.importance * t.directions.square().sum() if hasattr(t, "directions") else t.importance
            for t in (old, new)
        )
        assert (after > before).all() if moved else after.equal(before)


@pytest.mark.parametrize("adapter", [False, True], ids=["full", "lora"])
def test_a_second_round_keeps_the_first_task_and_learns_the_second(adapter, tmp_path):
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


def test_an_optimizer_given_to_the_trainer_is_kept(tmp_path):
    model = seeded_llama()
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-3)
    trainer, penalty = protected_trainer(tmp_path, model, trainer={"optimizers": (optimizer, None)})
    trainer.train()
    assert (
        optimizer_of(trainer) is optimizer and optimizer.penalty is penalty and penalty.value() > 0
    )


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["lm_head"], "bias": "all"}, {"use_dora": True}]
)
@pytest.mark.finds_its_device
def test_every_trainable_parameter_of_a_peft_model_is_protected(options, tmp_path):
    trainer, penalty = protected_trainer(tmp_path, lora_llama(**options))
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
    "likelihood must be": lambda f: protected_trainer(f, protection={"likelihood": "normal"}),
    "kept apart": lambda f: protected_trainer(f, protection={"old_data": training_rows(1)})[
        0
    ].train(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_unsupported_setups_are_refused_with_the_reason(message, tmp_path):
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
@pytest.mark.finds_its_device
def test_running_statistics_are_held_unless_told_not_to(hold, tmp_path):
    images = [{"pixel_values": x + 1, "labels": 1} for x in torch.randn(16, 3, 8, 8)]
    for checkpoint in None, str(tmp_path / "checkpoint-3"):
        trainer = hf.Trainer(resnet(), training_arguments(tmp_path), train_dataset=images)
        penalty = protect(trainer, images, hold_statistics=hold)
        trainer.train(checkpoint)
        drifts = [row.drift for name, row in penalty.summary().items() if "running" in name]
        assert len(drifts) == 6 and any(drifts) != hold


@pytest.mark.filterwarnings("ignore:the budget")
def test_a_loaded_penalty_brings_back_no_older_running_statistics(tmp_path):
    images = [{"pixel_values": x + 1, "labels": 1} for x in torch.randn(16, 3, 8, 8)]
    published, model = lk.Penalty(resnet(), 1.0), resnet()
    published.consolidate(1.0), published.hold_statistics(), published.save(tmp_path / "file")
    model.train()(torch.randn(8, 3, 8, 8) + 3)  # moves the statistics, and no weight
    before = [buffer.clone() for buffer in model.buffers()]
    trainer = hf.Trainer(model, training_arguments(tmp_path), train_dataset=images)
    protect(trainer, images).load(tmp_path / "file")
    trainer.train()
    assert_same([*model.cpu().buffers()], before)


@pytest.mark.finds_its_device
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


def test_a_penalty_that_leaves_trained_weights_unprotected_warns(tmp_path):
    trainer, penalty = protected_trainer(tmp_path, protection={"strength": 1.0}, max_steps=1)
    penalty.consolidate({"lm_head.weight": torch.ones_like(trainer.model.lm_head.weight)})
    with pytest.warns(UserWarning, match="embed_tokens.weight' unprotected"):
        trainer.train()


def test_transformers_stays_optional():
    code = (
        "import sys, lifelong_kernels; assert not {'transformers', 'peft', 'trl'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
