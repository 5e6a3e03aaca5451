"""Checkpoints of a protected Trainer: resuming from them, and keeping user data out of them."""

import random

import pytest
import torch

import lifelong_kernels as lk
from tests.support.oracle import assert_same
from tests.support.trainers import (
    assert_anchored_at,
    lora_llama,
    optimizer_of,
    protected_trainer,
    seeded_llama,
    training_rows,
)
from tests.support.training import weights

RESUME_CASES = {
    "plain": (seeded_llama, {}, {}),
    "lora": (lora_llama, {}, {}),
    "8 bits": (lambda: seeded_llama().bfloat16(), {"compact": "8bit"}, {}),
    "autocast": (seeded_llama, {}, {"bf16": True, "gradient_accumulation_steps": 2}),
    "adafactor": (seeded_llama, {}, {"optim": "adafactor"}),
    "sgd": (seeded_llama, {"budget": 1e-3}, {"optim": "sgd", "learning_rate": 0.1}),
    "bitsandbytes": (seeded_llama, {}, {"optim": "adamw_8bit"}),
    "fixed": (seeded_llama, {"strength": 3.0}, {}),
}
SLOW = {"bitsandbytes": pytest.mark.not_on_stand_in("its fallback for unknown devices is slow")}


@pytest.mark.finds_its_device
@pytest.mark.parametrize("case", [pytest.param(c, marks=SLOW.get(c, ())) for c in RESUME_CASES])
def test_a_resume_is_bit_for_bit_and_estimates_nothing(case, tmp_path, monkeypatch):
    model, protection, settings = RESUME_CASES[case]
    uninterrupted, penalty = protected_trainer(tmp_path / "a", model(), protection, **settings)
    uninterrupted.train()
    assert isinstance(optimizer_of(uninterrupted), lk.AdamW) == ("optim" not in settings)
    monkeypatch.setattr("lifelong_kernels.huggingface.old_data.OldData.batches", None)
    resumed, resumed_penalty = protected_trainer(tmp_path / "b", model(), protection, **settings)
    resumed.train(str(tmp_path / "a/checkpoint-3"))
    assert_same(weights(resumed.model), weights(uninterrupted.model))
    assert resumed_penalty.value() == penalty.value() > 0
    assert resumed.protection.budget.history == uninterrupted.protection.budget.history


def test_a_model_only_checkpoint_resumes_with_the_original_anchor_and_budget(tmp_path):
    trainer, _ = protected_trainer(
        tmp_path, protection={"budget": 0.03}, save_only_model=True, max_steps=3
    )
    trainer.train()
    resumed, penalty = protected_trainer(tmp_path, save_only_model=True)
    resumed.train(resume_from_checkpoint=True)
    assert_anchored_at(penalty, weights(seeded_llama()))
    assert resumed.protection.budget.kl == 0.03 and resumed.protection.budget.steps == 6


@pytest.mark.parametrize("resumes", [False, True])
def test_terms_that_were_made_under_a_budget_get_a_floor_without_one(resumes, tmp_path):
    protected_trainer(tmp_path, max_steps=3)[0].train()
    trainer, penalty = protected_trainer(tmp_path, protection={"strength": 1.0})
    if not resumes:
        penalty.load(tmp_path / "checkpoint-3/penalty.safetensors")
    trainer.train(resumes)
    assert not any(row.unprotected_share for row in penalty.summary().values())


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
@pytest.mark.finds_its_device
def test_a_checkpoint_holds_no_user_data_and_resumes_bit_for_bit(case, tmp_path):
    uninterrupted, _ = protected_trainer(tmp_path / "a", protection=USERS_DATA[case]())
    uninterrupted.train()
    resumed, _ = protected_trainer(tmp_path / "b", protection=USERS_DATA[case]() | {"samples": 4})
    resumed.train(str(tmp_path / "a/checkpoint-3"))
    assert_same(weights(resumed.model), weights(uninterrupted.model))
    assert resumed.protection.budget.history == uninterrupted.protection.budget.history
    assert not any(map(holds_the_secret, tmp_path.glob("*/checkpoint-*")))


@pytest.mark.parametrize("case", ["a list", "prompts"])
@pytest.mark.parametrize("other_data", [{}, {"old_data": training_rows(12)}, {"prompts": [[5, 6]]}])
def test_a_resume_with_other_data_is_refused_before_the_weights_load(case, other_data, tmp_path):
    protected_trainer(tmp_path, protection=USERS_DATA[case](), max_steps=3)[0].train()
    trainer, _ = protected_trainer(tmp_path, protection=other_data)
    with pytest.raises(ValueError, match=f"same {next(iter(USERS_DATA[case]()))}"):
        trainer.train(True)
    assert_same(weights(trainer.model.cpu()), weights(seeded_llama()))


@pytest.mark.filterwarnings("error:the budget's batches")
@pytest.mark.parametrize("case", ["a list", "prompts"])
def test_a_checkpoint_that_holds_its_batches_resumes_and_later_ones_drop_the_data(case, tmp_path):
    def run(steps, checkpoint=None):
        trainer, _ = protected_trainer(tmp_path, protection=USERS_DATA[case](), max_steps=steps)
        trainer.train(checkpoint)
        return trainer.protection.budget

    torch.save(run(3).state_dict(), tmp_path / "checkpoint-3/budget.pt")
    assert holds_the_secret(tmp_path / "checkpoint-3")
    assert run(6, True).steps == 6 and not holds_the_secret(tmp_path / "checkpoint-6")
    assert run(9, True).steps == 9


def test_old_data_that_differs_on_each_read_resumes_from_a_file_beside_the_checkpoints(tmp_path):
    class Unseeded(NoisyRows):
        generator = random.Random(0)

        def __getitem__(self, index):
            ids = torch.tensor(self.generator.choices(range(5, 20), k=6))
            return {"input_ids": ids, "labels": ids}

    def trainer_in(folder):
        return protected_trainer(tmp_path / folder, protection={"old_data": Unseeded()})[0]

    uninterrupted, resumed = trainer_in("a"), trainer_in("b")
    with pytest.warns(UserWarning, match="_budget_batches_"):
        uninterrupted.train()
    assert "batches" not in torch.load(tmp_path / "a/checkpoint-3/budget.pt")["reference"]
    resumed.train(str(tmp_path / "a/checkpoint-3"))
    assert_same(weights(resumed.model), weights(uninterrupted.model))
    (file,) = (tmp_path / "b").glob("_*")  # the resumed run has its own copy
    file.unlink()
    with pytest.raises(ValueError, match=file.name):
        trainer_in("b").train(True)


def test_a_checkpoint_with_batches_that_resumes_without_old_data_passes_no_data_on(tmp_path):
    first, _ = protected_trainer(tmp_path, protection=USERS_DATA["a list"](), max_steps=3)
    first.train()
    torch.save(first.protection.budget.state_dict(), tmp_path / "checkpoint-3/budget.pt")
    with pytest.warns(UserWarning, match="_budget_batches_"):
        protected_trainer(tmp_path)[0].train(True)
    assert not holds_the_secret(tmp_path / "checkpoint-6")
    last, _ = protected_trainer(tmp_path, max_steps=9)
    last.train(True)
    assert last.protection.budget.steps == 9
