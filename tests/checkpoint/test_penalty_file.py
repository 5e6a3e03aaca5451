"""The safetensors file of `penalty.save` and `penalty.load`."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import lifelong_kernels as lk
from tests.support.lora import curvature_of, llama, perturb, with_lora
from tests.support.oracle import assert_same
from tests.support.training import random_importance


def conv_net(dtype=torch.float32, width=40):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Linear(width, 6)
    return nn.Sequential(*layers).to(dtype).to(memory_format=torch.channels_last)


def penalty_with_two_tasks(model, **options):
    penalty = lk.Penalty(model, 0.7, **options)
    for _ in range(2):
        penalty.consolidate(random_importance(model))
        perturb(model)
    return penalty


def term_tensors(penalty):
    return [penalty.state_dict()[key] for key in ("importance", "anchor")]


@pytest.mark.filterwarnings("ignore:Complex modules")
@pytest.mark.parametrize("compact", [False, True, "8bit"])
@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex128],
    ids=str,
)
def test_every_storage_format_round_trips(device, dtype, compact, tmp_path):
    model = (nn.Linear(40, 3, dtype=dtype) if dtype.is_complex else conv_net(dtype)).to(device)
    penalty, loaded = (
        penalty_with_two_tasks(model, compact=compact),
        lk.Penalty(model, 0.0, compact=compact),
    )
    penalty.save(tmp_path / "a"), loaded.load(str(tmp_path / "a"))
    (tmp_path / "a").write_bytes(b"")  # the loaded tensors must not be memory-mapped from the file
    assert_same(term_tensors(loaded), term_tensors(penalty))
    assert (loaded.value(), loaded.tasks, loaded.summary()) == (
        penalty.value(),
        2,
        penalty.summary(),
    )


def test_the_file_loads_into_another_storage_format_and_is_plain_safetensors(tmp_path):
    model = conv_net()
    penalty, loaded = penalty_with_two_tasks(model, compact="8bit"), lk.Penalty(model, 0.0)
    penalty.save(tmp_path / "a"), loaded.load(tmp_path / "a")
    assert loaded.value().item() == pytest.approx(penalty.value().item())
    assert load_file(tmp_path / "a")["importance/2.weight/codes"].dtype == torch.uint8
    (tmp_path / "b").touch()
    assert os.stat(tmp_path / "a").st_mode == os.stat(tmp_path / "b").st_mode


def test_kronecker_terms_come_back_with_their_floors(tmp_path):
    model = with_lora(llama())
    penalty, loaded = lk.Penalty(model, 0.7), lk.Penalty(model, 0.0)
    for seed in range(2):
        penalty.consolidate(curvature_of(model, seed), floor=0.5)
        perturb(model)
    penalty.save(tmp_path / "a"), loaded.load(tmp_path / "a")
    assert loaded.value() == penalty.value() > 0


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "no saved penalty": lambda path: torch.save({}, path),
    "holds no penalty": lambda path: save_file({"weight": torch.ones(1)}, path),
    "damaged": lambda path: path.write_bytes(path.read_bytes()[:-8] + bytes(8)),
    "has shape": lambda path: penalty_with_two_tasks(conv_net(width=32)).save(path),
    "no parameter": lambda path: penalty_with_two_tasks(nn.Linear(2, 2)).save(path),
    "upgrade": lambda path: path.write_bytes(
        path.read_bytes().replace(b'format\\": 4', b'format\\": 5')
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_file_is_refused_with_nothing_changed(message, tmp_path):
    penalty = penalty_with_two_tasks(conv_net())
    penalty.save(tmp_path / "a")
    DAMAGE[message](tmp_path / "a")
    penalty.consolidate(1.0)
    value = penalty.value()
    with pytest.raises(ValueError, match=message):
        penalty.load(tmp_path / "a")
    assert (penalty.value(), penalty.tasks) == (value, 3)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    penalty = penalty_with_two_tasks(conv_net())
    penalty.save(tmp_path / "a")
    before = (tmp_path / "a").read_bytes()
    with pytest.raises(ValueError, match="empty"):
        lk.Penalty(conv_net(), 1.0).save(tmp_path / "a")
    monkeypatch.setattr(
        "lifelong_kernels.checkpoint.safetensors_file.save_file",
        lambda _, path, __: path.write_text("half") / 0,
    )
    with pytest.raises(ZeroDivisionError):
        penalty.save(tmp_path / "a")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
