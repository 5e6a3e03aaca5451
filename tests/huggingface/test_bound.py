"""Under `protect`, no evaluation, checkpoint or final model exceeds the budget."""

import copy

import pytest
import torch
import transformers as hf

import lifelong_kernels as lk
from bench.common.markov import markov_model, markov_texts
from lifelong_kernels.huggingface import pacing, protect
from tests.support.trainers import protected_trainer, training_arguments
from tests.support.two_tasks import perturb, true_kl

pytestmark = pytest.mark.filterwarnings("ignore:the budget of .* is kept mostly by shrinking")


def markov_trainer(folder, model, **changes):
    """A Trainer for a new language, and a function that computes any model's KL on the old one."""
    rows = [{"input_ids": ids, "labels": ids} for ids in markov_texts(1, 256)]
    settings = {"per_device_train_batch_size": 32, "learning_rate": 2e-2, "save_strategy": "no"}
    arguments = training_arguments(folder, **settings | changes)
    trainer = hf.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:32])
    protect(trainer, samples=64, tokens=16)
    original = copy.deepcopy(model)

    @torch.no_grad()
    def kl_of(model):
        results = []
        for batch in trainer.protection.budget.state_dict()["reference"]["batches"]:
            (before, targets), (after, _) = (lk.causal_lm(m, batch) for m in (original, model))
            results.append(true_kl(before.cpu(), after.cpu())[targets.cpu() >= 0])
        return torch.cat(results).mean().item()

    return trainer, kl_of


@pytest.mark.finds_its_device
def test_every_evaluation_and_checkpoint_is_within_the_budget(tmp_path, monkeypatch):
    settings = {"max_steps": 22, "save_strategy": "steps", "save_steps": 7, "eval_steps": 5}
    trainer, kl_of = markov_trainer(
        tmp_path, markov_model(), eval_strategy="steps", lr_scheduler_type="constant", **settings
    )
    kls = []
    trainer.compute_metrics = lambda _: kls.append(kl_of(trainer.model)) or {}
    monkeypatch.setattr(pacing, "set_pace", lambda budget, _: setattr(budget, "every", 100))
    metrics = trainer.train().metrics
    kls += [kl_of(hf.LlamaForCausalLM.from_pretrained(f)) for f in tmp_path.glob("checkpoint-*")]
    assert len(kls) == 9 and 0.05 < max(kls) <= 0.1
    assert metrics["protect/kl"] == pytest.approx(kl_of(trainer.model), rel=1e-3)


def test_the_final_model_is_within_the_budget_and_so_is_one_that_is_changed_later(tmp_path):
    trainer, kl_of = markov_trainer(tmp_path, markov_model(), max_steps=50)
    trainer.train()
    assert 0.075 <= kl_of(trainer.model) <= 0.1
    for call in trainer.evaluate, trainer.predict:
        perturb(trainer.model, 0.1)
        call(trainer.eval_dataset)
        assert 0.075 <= kl_of(trainer.model) <= 0.1


def test_the_log_has_the_kl_of_the_best_model_when_that_is_loaded(tmp_path):
    settings = {
        "save_strategy": "steps",
        "eval_strategy": "steps",
        "save_steps": 2,
        "eval_steps": 2,
    }
    settings |= {"load_best_model_at_end": True, "greater_is_better": True, "learning_rate": 1e-3}
    trainer, kl_of = markov_trainer(tmp_path, markov_model(), max_steps=12, **settings)
    logged = trainer.train().metrics["protect/kl"]
    assert trainer.state.best_global_step == 2
    assert logged == trainer.state.log_history[-1]["protect/kl"]
    assert logged == pytest.approx(kl_of(trainer.model), rel=1e-2)


def test_weights_that_thaw_before_a_second_train_are_bounded(tmp_path):
    model = markov_model()
    model.lm_head.requires_grad_(False)
    trainer, kl_of = markov_trainer(tmp_path, model, max_steps=2)
    trainer.train()
    head = model.lm_head.requires_grad_(True).weight.clone()
    trainer.optimizer = trainer.lr_scheduler = None
    trainer.train()
    assert kl_of(model) <= 0.1 and not model.lm_head.weight.equal(head)


def test_a_model_that_a_callback_saves_is_within_the_budget(tmp_path, monkeypatch):
    class Saver(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            trainer.save_model(tmp_path / f"step {state.global_step}")

    monkeypatch.setattr(pacing, "set_pace", lambda budget, _: setattr(budget, "every", 100))
    trainer, kl_of = markov_trainer(tmp_path, markov_model(), max_steps=7)
    trainer.add_callback(Saver())
    trainer.train()
    assert max(kl_of(hf.LlamaForCausalLM.from_pretrained(f)) for f in tmp_path.glob("step*")) <= 0.1


def test_a_checkpoint_holds_each_reference_weight_once(tmp_path):
    trainer, _ = protected_trainer(tmp_path, max_steps=1, save_steps=1)
    trainer.train()
    saved = torch.load(tmp_path / "checkpoint-1/budget.pt")["weights"]
    names = [*dict(trainer.model.named_parameters())]
    assert [*saved["copies"]] == [name for name in names if "down_proj" in name]  # low-rank terms
    assert [*saved["anchored"]] == [name for name in names if "down_proj" not in name]


def test_a_damaged_budget_file_is_refused_before_the_weights_load(tmp_path):
    protected_trainer(tmp_path, max_steps=3)[0].train()
    content = bytearray((path := tmp_path / "checkpoint-3/budget.pt").read_bytes())
    content[200] ^= 4
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        protected_trainer(tmp_path)[0].train(True)


@pytest.mark.parametrize(
    ("step_tokens", "most_added"), [(512, 0.07), (2048, 0.03), (8192, 0.02), (2**20, 0.02)]
)
@pytest.mark.parametrize(("texts", "length"), [(2, 128), (16, 16), (1, 512)])
def test_the_pace_keeps_the_measured_tokens_a_small_share(step_tokens, most_added, texts, length):
    model = torch.nn.Embedding(4, 4)
    batches = [{"input_ids": ids} for ids in torch.randint(4, (32, length)).split(texts)]
    budget = lk.Budget(lk.Penalty(model, 1.0), batches, kl=None, forward=lk.causal_lm)
    pacing.set_pace(budget, step_tokens)
    probe = 32 * length / len(budget.state_dict()["probes"]["batches"])
    assert probe / budget.every <= most_added * 2 * step_tokens  # a LoRA step is two passes
    assert budget.every <= 8
