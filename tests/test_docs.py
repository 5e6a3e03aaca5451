"""The code in the docs runs, and the recipes do what they say with the real clients."""

import copy
import re
import runpy
import sys

import pytest
import torch
from transformers import Trainer

from tests.support.architectures import VOCABULARY, llama_model
from tests.support.environment import ROOT
from tests.support.oracle import assert_same
from tests.support.trainers import seeded_llama, training_arguments, training_rows
from tests.support.training import weights

PAGES = [ROOT / "README.md", *sorted({*ROOT.glob("docs/*.md")} - {ROOT / "docs/recipes.md"})]


def python_blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if python_blocks(p.read_text())], ids=lambda p: p.name
)
def test_the_code_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {
        "model": seeded_llama(),
        "new_data": training_rows(),
        "folder": "out",
        "checkpoint": None,
    }
    names["trainer"] = Trainer(
        seeded_llama(), training_arguments("trainer"), train_dataset=training_rows()
    )
    for block in python_blocks(page.read_text()):
        exec(block, names)
    assert "lk" in names or names["penalty"].value() > 0


def run_recipe(heading, model, **names):
    ids = torch.randint(1, VOCABULARY, (64, 6), generator=torch.Generator().manual_seed(0))
    batches = [{"input_ids": part, "labels": part} for part in ids.split(16)]
    names |= {
        "model": copy.deepcopy(model),
        "old_batches": batches[:1],
        "new_batches": torch.utils.data.DataLoader(batches[1:], batch_size=None),
        "new_data": [{"input_ids": row, "labels": row} for row in ids],
        "tasks": [batches[:2], batches[2:]],
    }
    (code,) = python_blocks(
        (ROOT / "docs/recipes.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    )
    exec(code, names)
    return names


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("heading", "halfway"),
    [("Trainer with a penalty of your own", "checkpoint-2"), ("Lightning", "epoch=0.ckpt")],
)
def test_a_trainer_resumes_bit_for_bit(heading, halfway, dtype, tmp_path):
    model = llama_model().to(dtype)
    uninterrupted = run_recipe(heading, model, folder=str(tmp_path / "a"), checkpoint=None)
    saved = str(tmp_path / "a" / halfway)
    resumed = run_recipe(heading, model, folder=str(tmp_path / "b"), checkpoint=saved)
    values = [
        (run.get("penalty") or run["task"].penalty).value() for run in (uninterrupted, resumed)
    ]
    assert values[0] == values[1] > 0
    assert_same(weights(resumed["model"]), weights(uninterrupted["model"]))


def test_a_trainer_resumed_from_the_weights_alone_is_still_protected(tmp_path):
    model = llama_model()
    uninterrupted = run_recipe(
        "Trainer with a penalty of your own", model, folder=str(tmp_path), checkpoint=None
    )
    for name in ("optimizer.pt", "scheduler.pt"):  # which save_only_model leaves out
        (tmp_path / "checkpoint-2" / name).unlink()
    saved = str(tmp_path / "checkpoint-2")
    resumed = run_recipe(
        "Trainer with a penalty of your own", model, folder=str(tmp_path), checkpoint=saved
    )
    assert_same(*(run["penalty"].state_dict()["anchor"] for run in (uninterrupted, resumed)))
    assert resumed["trainer"].optimizer.optimizer.penalty.value() > 0
    assert resumed["trainer"].optimizer.defaults["lr"] == 1e-3


def test_lora_protects_the_base_model_and_each_task():
    run = run_recipe("PEFT LoRA", llama_model())
    layers = {name.rpartition(".")[2] for name in run["penalty"].summary()}
    assert layers == {"q_proj", "v_proj"} and run["penalty"].value() > 0
    assert {len(term.parts) for term in run["penalty"].terms.values()} == {3}


def test_mixed_precision():
    run = run_recipe("Mixed precision and clipping", llama_model())
    assert 0 < run["optimizer"].grad_norm < 100 and run["penalty"].value() > 0


def test_the_digits_example_forgets_less_with_each_method(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--plot", str(tmp_path / "plot.png")])
    runpy.run_path(str(ROOT / "examples/permuted_digits.py"), run_name="__main__")
    unprotected, *kept = map(float, re.findall(r"([\d.]+)%\n", capsys.readouterr().out))
    assert len(kept) == 3 and min(kept) > unprotected + 10
    assert (tmp_path / "plot.png").stat().st_size
