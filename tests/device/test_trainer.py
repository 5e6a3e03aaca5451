"""`protect` where the device matters. tests/huggingface has more that the stand-in runs."""

import pytest
import torch
from accelerate import dispatch_model
from torch.testing import assert_close

from lifelong_kernels.execution import trees
from tests.support.global_state import using
from tests.support.lora import with_lora
from tests.support.targets import two_devices
from tests.support.trainers import (
    logged,
    lora_llama,
    protected_trainer,
    seeded_llama,
    training_rows,
)
from tests.support.training import weights

OLD_DATA = {"written": None, "given": training_rows(12, seed=1)}
each_source = pytest.mark.parametrize("old_data", OLD_DATA.values(), ids=OLD_DATA)


@each_source
def test_a_users_forward_gets_batches_on_the_models_device(accelerator, old_data, tmp_path):
    seen = set()

    def forward(model, batch):
        seen.update(tensor.device.type for tensor in trees.leaves(batch))
        return model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]

    for checkpoint in None, str(tmp_path / "checkpoint-3"):
        protection = {"forward": forward, "old_data": old_data}
        protected_trainer(tmp_path, protection=protection)[0].train(checkpoint)
    assert seen == {accelerator}


@each_source
def test_the_default_device_changes_no_old_data(accelerator, old_data, tmp_path):
    def trainer():
        settings = {"train_sampling_strategy": "sequential", "max_steps": 3}
        return protected_trainer(tmp_path, lora_llama(), {"old_data": old_data}, **settings)[0]

    plain, under_default = trainer(), trainer()
    plain.train()
    with using("default device", torch.device(accelerator)):
        under_default.train()
    assert_close(logged(under_default, "kl"), logged(plain, "kl"))


@pytest.mark.parametrize("adapter", [False, True], ids=["full", "lora"])
def test_a_model_that_is_split_by_a_device_map(accelerator, adapter, tmp_path):
    first, second = map(str, two_devices(accelerator))
    if second == "cpu":
        pytest.skip("needs two GPUs")
    device_map = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), first)
    device_map |= dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), second)

    def trained(place, checkpoint=None):
        model = place(seeded_llama())
        model = with_lora(model, torch.float32) if adapter else model
        trainer, _ = protected_trainer(tmp_path, model, {"budget": 0.01})
        trainer.train(checkpoint)
        return weights(model)

    def split(model):
        return dispatch_model(model, device_map)

    expected, found = trained(lambda model: model), trained(split)
    assert {str(weight.device) for weight in found} == {first, second}
    assert_close(found, expected, check_device=False, atol=1e-4, rtol=0)
    assert_close(trained(split, str(tmp_path / "checkpoint-3")), found)
