"""A term stays with its parameter through model surgery, or the step is refused."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import lifelong_kernels as lk
from tests.support.global_state import using
from tests.support.oracle import assert_same
from tests.support.training import weights


def three_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))


def displaced_penalty(model, **options):
    """Moves every weight 1 away from its anchor, so the penalty's value counts the 55 weights."""
    penalty = lk.Penalty(model, 1.0, **options)
    penalty.consolidate(1.0)
    for param in model.parameters():
        param.data += 1
    assert penalty.value().item() == pytest.approx(55)
    return penalty


def step_displacements(model, penalty):
    """The distinct distances by which one step moves the weights of each trainable parameter.

    A protected weight that is 1 above its anchor moves by -0.5, and an unprotected one by 0.
    """
    before = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
    lk.SGD(model.parameters(), 0.25, penalty=penalty).step()
    moved = {name: model.get_parameter(name).detach() - old for name, old in before.items()}
    return {name: sorted({round(x, 4) for x in d.flatten().tolist()}) for name, d in moved.items()}


def test_terms_stay_with_their_layers_when_names_shift():
    model = three_layers()
    penalty = displaced_penalty(model)
    model.insert(0, copy.deepcopy(model[0]))
    assert [*step_displacements(model, penalty).values()] == [[0]] * 2 + [[-0.5]] * 6
    penalty.release("1.weight")
    assert [*penalty.summary()] == ["1.bias", "2.weight", "2.bias", "3.weight", "3.bias"]


def test_a_deleted_layer_is_released_by_its_old_name():
    model = three_layers()
    penalty = displaced_penalty(model)
    del model[0]
    assert penalty.lost == ["0.weight", "0.bias"]
    penalty.release(*penalty.lost)
    assert [*step_displacements(model, penalty).values()] == [[-0.5]] * 4


FOLLOWED_CHANGES = {
    "prune": lambda m: prune.l1_unstructured(m[0], "weight", 0.5),
    "prune and remove": lambda m: prune.remove(prune.identity(m[0], "weight"), "weight"),
    "parametrize": lambda m: parametrize.register_parametrization(m[0], "weight", nn.Identity()),
    "spectral_norm": lambda m: nn.utils.spectral_norm(m[0]),
    "compile a layer": lambda m: m.__setitem__(0, torch.compile(m[0])),
    "assign": lambda m: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True),
    "copy a layer": lambda m: m.__setitem__(1, copy.deepcopy(m[1])),
    "prune and assign": lambda m: (prune.identity(m[0], "weight"), FOLLOWED_CHANGES["assign"](m)),
    "new spectral_norm": lambda m: parametrizations.spectral_norm(m[0]),
    "truncate and copy": lambda m: (
        m.__delitem__(slice(3, None)),
        FOLLOWED_CHANGES["copy a layer"](m),
    ),
    "nest": lambda m: m.__setitem__(1, nn.Sequential(nn.Identity(), m[1])),
}


@pytest.mark.parametrize("change", FOLLOWED_CHANGES.values(), ids=FOLLOWED_CHANGES)
def test_a_renamed_or_replaced_parameter_stays_protected(change):
    model = three_layers()
    penalty = displaced_penalty(model)
    change(model)
    fresh = lk.Penalty(model, 0.0)
    fresh.load_state_dict(penalty.state_dict())
    assert fresh.value() == penalty.value()
    assert [*step_displacements(model, penalty).values()] == [[-0.5]] * 6


def test_the_step_survives_a_conversion_that_swaps_tensors():
    model = three_layers()
    optimizer = lk.SGD(model.parameters(), 0.25, 0.5, penalty=displaced_penalty(model))
    optimizer.step()
    with using("swapping parameters on conversion", True):
        model.double()
    optimizer.step()
    assert optimizer.penalty.value().item() == pytest.approx(0, abs=1e-9)


def tie(model):
    model[1].weight = model[0].weight


REFUSED_CHANGES = {
    "a fresh head": lambda m: m.__setitem__(2, nn.Linear(4, 3)),
    "a fresh, larger head": lambda m: m.__setitem__(2, nn.Linear(4, 5)),
    "a shrunk weight": lambda m: setattr(m[2].weight, "data", m[2].weight.data[:2]),
    "a weight that is split in two": lambda m: parametrizations.weight_norm(m[0]),
    "other coordinates": lambda m: parametrizations.orthogonal(m[0]),
    "a tie to other values": tie,
}


@pytest.mark.parametrize("surgery", REFUSED_CHANGES.values(), ids=REFUSED_CHANGES)
def test_a_change_that_orphans_a_term_is_refused_until_the_term_is_released(surgery):
    model = three_layers()
    penalty = displaced_penalty(model)
    surgery(model)
    before = weights(model)
    torch_optimizer = torch.optim.SGD(model.parameters(), 0.1)
    penalty.attach(torch_optimizer)
    fused_optimizer = lk.SGD(model.parameters(), 0.1, penalty=penalty)
    for call in (
        fused_optimizer.step,
        torch_optimizer.step,
        penalty.value,
        fused_optimizer.state_dict,
        penalty.summary,
    ):
        with pytest.raises(ValueError, match="release"):
            call()
    assert_same(weights(model), before)
    penalty.release(*penalty.lost)
    fused_optimizer.step()
    assert 0 < penalty.value() < 55


def test_a_head_that_was_grown_by_copying_keeps_its_rows_protected():
    model = three_layers()
    penalty, larger = displaced_penalty(model), nn.Linear(4, 5)
    larger.weight.data[:3], larger.bias.data[:3] = model[2].weight.data, model[2].bias.data
    model[2] = larger
    moved = step_displacements(model, penalty)
    assert moved["2.weight"] == moved["2.bias"] == [-0.5, 0]
    assert penalty.summary()["2.bias"].unprotected_share == pytest.approx(0.4)


def test_both_halves_of_a_broken_tie_stay_protected():
    model = three_layers()
    tie(model)
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1.0)
    model[0].weight.data += 1
    model[1].weight = nn.Parameter(model[0].weight.detach().clone())
    moved = step_displacements(model, penalty)
    assert moved["0.weight"] == moved["1.weight"] == [-0.5]


def test_the_copy_that_peft_trains_inherits_the_term():
    model = three_layers()
    penalty = displaced_penalty(model)
    wrapped = get_peft_model(model, LoraConfig(target_modules=["0"], r=4, modules_to_save=["2"]))
    assert penalty.value().item() == pytest.approx(55)
    moved = step_displacements(model, penalty)
    assert {name for name, steps in moved.items() if steps == [-0.5]} == {
        "2.modules_to_save.default.weight",
        "2.modules_to_save.default.bias",
    }
    penalty.consolidate(
        {n: torch.ones_like(p) for n, p in wrapped.named_parameters() if "lora" in n}
    )
    assert "0.lora_A.default.weight" in penalty.terms


def test_a_peft_copy_with_other_values_is_refused():
    model = three_layers()
    penalty = displaced_penalty(model)
    get_peft_model(model, LoraConfig(target_modules=["0"], modules_to_save=["2"]))
    model[2].modules_to_save.default.reset_parameters()
    assert penalty.lost == ["2.weight", "2.bias"]


def test_every_user_of_a_tied_weight_that_peft_copies_is_protected():
    model = three_layers()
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
    model = three_layers()
    nn.init.constant_(model[0].bias, -1)
    penalty = displaced_penalty(model)
    model[0] = nn.Sequential(
        model[0].requires_grad_(False), copy.deepcopy(model[0]), nn.LayerNorm(4)
    )
    assert [*penalty.terms][:3] == ["0.0.weight", "0.0.bias", "1.weight"]


@pytest.mark.parametrize("copied", [False, True])
def test_the_old_head_may_stay_on_as_a_teacher(copied):
    model = nn.ModuleDict({"head": nn.Linear(10, 5)})
    nn.init.constant_(model.head.bias, -1)
    penalty, head = displaced_penalty(model), copy.deepcopy(model.head)
    if not copied:
        nn.init.normal_(head.weight)
    model["teacher"], model["head"] = model.head.requires_grad_(False), head
    assert [*step_displacements(model, penalty).values()] == [[-0.5 * copied]] * 2
    penalty.release("head.weight", "head.bias")
    assert [*penalty.terms] == ["teacher.weight", "teacher.bias"]


def test_every_term_can_be_released_when_names_collide():
    model = three_layers()
    penalty = displaced_penalty(model)
    for _ in range(2):
        del model[0]
        assert penalty.lost
    assert len(penalty.lost) == 4
    penalty.release(*penalty.terms)
    assert not penalty.terms


def test_a_scripted_model_is_protected():
    model = torch.jit.script(three_layers())
    penalty = displaced_penalty(model)
    lk.SGD(model.parameters(), 0.25, penalty=penalty).step()
    assert penalty.value().item() == pytest.approx(55 / 4)


def test_a_new_adapter_after_a_merge_is_refused():
    config = LoraConfig(target_modules=["0"], r=2)
    wrapped = get_peft_model(three_layers(), config)
    penalty = lk.Penalty(wrapped, 1.0)
    penalty.consolidate(1.0)
    again = get_peft_model(wrapped.merge_and_unload(), config)
    with pytest.raises(ValueError, match="release"):
        lk.AdamW(again.parameters(), penalty=penalty).step()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_penalty_follows_its_own_model(clone):
    model = three_layers()
    penalty = displaced_penalty(model)
    copied_model, copied_penalty = clone((model, penalty))
    copied_model.insert(0, nn.Identity())
    assert [*step_displacements(copied_model, copied_penalty).values()] == [[-0.5]] * 6
    assert penalty.value().item() == pytest.approx(55)


def test_reading_the_penalty_of_a_cast_model_does_not_cast_the_anchors():
    model = three_layers().double()
    penalty = displaced_penalty(model)
    saved, start = copy.deepcopy(penalty.state_dict()["anchor"]), copy.deepcopy(model.state_dict())
    model.half()
    assert penalty.value().item() == pytest.approx(55, rel=0.01)
    penalty.summary(), penalty.state_dict()
    model.double().load_state_dict(start)
    assert_same(penalty.state_dict()["anchor"], saved)
    assert penalty.value().item() == pytest.approx(55, rel=1e-12)
