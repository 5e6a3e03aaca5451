"""A term stays with its parameter through model surgery, or the step is refused."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import lifelong_kernels as lk
from tests.support.oracle import assert_same
from tests.support.training import weights


def stack():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))


def anchored(model, **options):
    """Every weight is 1 away from its anchor, so the value is the number of protected weights."""
    penalty = lk.Penalty(model, 1.0, **options)
    penalty.consolidate(1.0)
    for param in model.parameters():
        param.data += 1
    assert penalty.value().item() == pytest.approx(55)
    return penalty


def pulls(model, penalty):
    """How far one step moves each trainable parameter: -0.5 where the anchor is 1 behind."""
    before = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
    lk.SGD(model.parameters(), 0.25, penalty=penalty).step()
    moved = {name: model.get_parameter(name).detach() - old for name, old in before.items()}
    return {name: sorted({round(x, 4) for x in d.flatten().tolist()}) for name, d in moved.items()}


def test_terms_stay_with_their_layers_when_names_shift():
    model = stack()
    penalty = anchored(model)
    model.insert(0, copy.deepcopy(model[0]))
    assert [*pulls(model, penalty).values()] == [[0]] * 2 + [[-0.5]] * 6
    penalty.release("1.weight")
    assert [*penalty.summary()] == ["1.bias", "2.weight", "2.bias", "3.weight", "3.bias"]


def test_a_deleted_layer_is_released_by_its_old_name():
    model = stack()
    penalty = anchored(model)
    del model[0]
    assert penalty.lost == ["0.weight", "0.bias"]
    penalty.release(*penalty.lost)
    assert [*pulls(model, penalty).values()] == [[-0.5]] * 4


UTILITIES = {
    "prune": lambda m: prune.l1_unstructured(m[0], "weight", 0.5),
    "prune and remove": lambda m: prune.remove(prune.identity(m[0], "weight"), "weight"),
    "parametrize": lambda m: parametrize.register_parametrization(m[0], "weight", nn.Identity()),
    "spectral_norm": lambda m: nn.utils.spectral_norm(m[0]),
    "compile a layer": lambda m: m.__setitem__(0, torch.compile(m[0])),
    "assign": lambda m: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True),
    "copy a layer": lambda m: m.__setitem__(1, copy.deepcopy(m[1])),
    "prune and assign": lambda m: (prune.identity(m[0], "weight"), UTILITIES["assign"](m)),
    "new spectral_norm": lambda m: parametrizations.spectral_norm(m[0]),
    "truncate and copy": lambda m: (m.__delitem__(slice(3, None)), UTILITIES["copy a layer"](m)),
    "nest": lambda m: m.__setitem__(1, nn.Sequential(nn.Identity(), m[1])),
}


@pytest.mark.parametrize("utility", UTILITIES.values(), ids=UTILITIES)
def test_a_renamed_or_replaced_parameter_stays_protected(utility):
    model = stack()
    penalty = anchored(model)
    utility(model)
    fresh = lk.Penalty(model, 0.0)
    fresh.load_state_dict(penalty.state_dict())
    assert fresh.value() == penalty.value()
    assert [*pulls(model, penalty).values()] == [[-0.5]] * 6


def test_swapping_tensors_in_module_to_keeps_the_step():
    model = stack()
    optimizer = lk.SGD(model.parameters(), 0.25, 0.5, penalty=anchored(model))
    optimizer.step()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    optimizer.step()
    assert optimizer.penalty.value().item() == pytest.approx(0, abs=1e-9)


def tie(model):
    model[1].weight = model[0].weight


SURGERY = {
    "a fresh head": lambda m: m.__setitem__(2, nn.Linear(4, 3)),
    "a fresh, larger head": lambda m: m.__setitem__(2, nn.Linear(4, 5)),
    "a shrunk weight": lambda m: setattr(m[2].weight, "data", m[2].weight.data[:2]),
    "a weight that is split in two": lambda m: parametrizations.weight_norm(m[0]),
    "other coordinates": lambda m: parametrizations.orthogonal(m[0]),
    "a tie to other values": tie,
}


@pytest.mark.parametrize("surgery", SURGERY.values(), ids=SURGERY)
def test_what_cannot_be_followed_is_refused_until_released(surgery):
    model = stack()
    penalty = anchored(model)
    surgery(model)
    before = weights(model)
    stock = torch.optim.SGD(model.parameters(), 0.1)
    penalty.attach(stock)
    ours = lk.SGD(model.parameters(), 0.1, penalty=penalty)
    for call in (ours.step, stock.step, penalty.value, ours.state_dict, penalty.summary):
        with pytest.raises(ValueError, match="release"):
            call()
    assert_same(weights(model), before)
    penalty.release(*penalty.lost)
    ours.step()
    assert 0 < penalty.value() < 55


def test_a_head_that_was_grown_by_copying_keeps_its_rows_protected():
    model = stack()
    penalty, larger = anchored(model), nn.Linear(4, 5)
    larger.weight.data[:3], larger.bias.data[:3] = model[2].weight.data, model[2].bias.data
    model[2] = larger
    moved = pulls(model, penalty)
    assert moved["2.weight"] == moved["2.bias"] == [-0.5, 0]
    assert penalty.summary()["2.bias"].unprotected_share == pytest.approx(0.4)


def test_both_halves_of_a_broken_tie_stay_protected():
    model = stack()
    tie(model)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1.0)
    model[0].weight.data += 1
    model[1].weight = nn.Parameter(model[0].weight.detach().clone())
    moved = pulls(model, penalty)
    assert moved["0.weight"] == moved["1.weight"] == [-0.5]


def test_the_copy_that_peft_trains_inherits_the_term():
    model = stack()
    penalty = anchored(model)
    wrapped = get_peft_model(model, LoraConfig(target_modules=["0"], r=4, modules_to_save=["2"]))
    assert penalty.value().item() == pytest.approx(55)
    moved = pulls(model, penalty)
    assert {name for name, own in moved.items() if own == [-0.5]} == {
        "2.modules_to_save.default.weight",
        "2.modules_to_save.default.bias",
    }
    penalty.consolidate(
        {n: torch.ones_like(p) for n, p in wrapped.named_parameters() if "lora" in n}
    )
    assert "0.lora_A.default.weight" in penalty.terms


def test_a_peft_copy_with_other_values_is_refused():
    model = stack()
    penalty = anchored(model)
    get_peft_model(model, LoraConfig(target_modules=["0"], modules_to_save=["2"]))
    model[2].modules_to_save.default.reset_parameters()
    assert penalty.lost == ["2.weight", "2.bias"]


def test_every_user_of_a_tied_weight_that_peft_copies_is_protected():
    model = stack()
    tie(model)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1.0)
    wrapped = get_peft_model(model, LoraConfig(target_modules=["2"], modules_to_save=["1"]))
    penalty.value()
    wrapped.add_adapter("b", LoraConfig(target_modules=["2"], modules_to_save=["1"]))
    assert {name for name in penalty.terms if name.endswith("weight")} == {
        *("0.weight", "2.base_layer.weight"),
        *("1.modules_to_save.default.weight", "1.modules_to_save.b.weight"),
    }


def test_a_frozen_layer_keeps_its_term_beside_new_ones_that_look_like_it():
    model = stack()
    nn.init.constant_(model[0].bias, -1)
    penalty = anchored(model)
    model[0] = nn.Sequential(
        model[0].requires_grad_(False), copy.deepcopy(model[0]), nn.LayerNorm(4)
    )
    assert [*penalty.terms][:3] == ["0.0.weight", "0.0.bias", "1.weight"]


@pytest.mark.parametrize("copied", [False, True])
def test_the_old_head_may_stay_on_as_a_teacher(copied):
    model = nn.ModuleDict({"head": nn.Linear(10, 5)})
    nn.init.constant_(model.head.bias, -1)
    penalty, head = anchored(model), copy.deepcopy(model.head)
    if not copied:
        nn.init.normal_(head.weight)
    model["teacher"], model["head"] = model.head.requires_grad_(False), head
    assert [*pulls(model, penalty).values()] == [[-0.5 * copied]] * 2
    penalty.release("head.weight", "head.bias")
    assert [*penalty.terms] == ["teacher.weight", "teacher.bias"]


def test_every_term_can_be_released_when_names_collide():
    model = stack()
    penalty = anchored(model)
    for _ in range(2):
        del model[0]
        assert penalty.lost
    assert len(penalty.lost) == 4
    penalty.release(*penalty.terms)
    assert not penalty.terms


def test_a_scripted_model_is_protected():
    model = torch.jit.script(stack())
    penalty = anchored(model)
    lk.SGD(model.parameters(), 0.25, penalty=penalty).step()
    assert penalty.value().item() == pytest.approx(55 / 4)


def test_a_new_adapter_after_a_merge_is_refused():
    config = LoraConfig(target_modules=["0"], r=2)
    wrapped = get_peft_model(stack(), config)
    penalty = lk.Penalty(wrapped, 1.0)
    penalty.consolidate(1.0)
    again = get_peft_model(wrapped.merge_and_unload(), config)
    with pytest.raises(ValueError, match="release"):
        lk.AdamW(again.parameters(), penalty=penalty).step()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_penalty_follows_its_own_model(clone):
    model = stack()
    penalty = anchored(model)
    twin, other = clone((model, penalty))
    twin.insert(0, nn.Identity())
    assert [*pulls(twin, other).values()] == [[-0.5]] * 6
    assert penalty.value().item() == pytest.approx(55)


def test_reading_changes_nothing():
    model = stack().double()
    penalty = anchored(model)
    saved, start = copy.deepcopy(penalty.state_dict()["anchor"]), copy.deepcopy(model.state_dict())
    model.half()
    assert penalty.value().item() == pytest.approx(55, rel=0.01)
    penalty.summary(), penalty.state_dict()
    model.double().load_state_dict(start)
    assert_same(penalty.state_dict()["anchor"], saved)
    assert penalty.value().item() == pytest.approx(55, rel=1e-12)
