"""Kronecker terms in a Penalty, compared with the dense formula `trace(D.T G D C)` in the loss.

`D` is the change of a LoRA layer's weight. `C` is the covariance of the layer's inputs, and `G`
that of its output gradients.
"""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.testing import assert_close

import lifelong_kernels as lk
from tests.support.checkpoints import dcp_resume, dcp_save, saved_and_loaded
from tests.support.lora import (
    DensePenaltyInLoss,
    assert_matches_dense_penalty,
    curvature_of,
    dense_matrices,
    gpt2,
    llama,
    lora_layers,
    perturb,
    train_on_texts,
    weight_delta,
    with_lora,
)
from tests.support.oracle import assert_same
from tests.support.training import attached_optimizer, weights

LORA_OPTIONS = {
    "plain": {},
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"v_proj": 3},
        "alpha_pattern": {"up_proj": 7},
    },
    "not zero": {"init_lora_weights": False},
    "pissa": {"init_lora_weights": "pissa"},
}


def penalty_and_oracle(model, strength=0.01):
    penalty, in_loss = lk.Penalty(model, strength), DensePenaltyInLoss(model, strength)
    for each in (penalty, in_loss):
        each.consolidate(curvature_of(model))
    return penalty, in_loss


@pytest.mark.parametrize("options", LORA_OPTIONS.values(), ids=LORA_OPTIONS)
def test_value_and_gradient_over_several_tasks(device, options):
    model = with_lora(llama(), **options).to(device)
    penalty, in_loss = penalty_and_oracle(model)
    assert penalty.value() == 0
    for task, decay in enumerate((1.0, 0.5), 1):
        perturb(model)
        assert_matches_dense_penalty(model, penalty, in_loss)
        for each in (penalty, in_loss):
            each.consolidate(curvature_of(model, task, rank=2 + task), decay=decay)
    perturb(model)
    assert_matches_dense_penalty(model, penalty, in_loss)


def test_float32_is_accurate_near_a_nonzero_anchor():
    model = with_lora(gpt2(), torch.float32, init_lora_weights=False)
    penalty, reference_model = penalty_and_oracle(model, 1e6)[0], copy.deepcopy(model).double()
    in_loss = DensePenaltyInLoss(reference_model, 1e6)
    in_loss.consolidate(curvature_of(model))
    perturb(model, size=1e-4)
    reference_model.load_state_dict(model.state_dict())
    with torch.autocast("cpu"):
        assert_close(penalty.value(), in_loss(), rtol=2e-3, atol=0)
        penalty.add_to_grads()
    in_loss().backward()
    for param, reference_param in zip(
        model.parameters(), reference_model.parameters(), strict=True
    ):
        assert (
            param.grad is None
            or (param.grad - reference_param.grad).norm() < 5e-3 * reference_param.grad.norm()
        )


def test_the_term_follows_whichever_adapters_are_active():
    model = with_lora(llama(), init_lora_weights=False)
    penalty, in_loss = penalty_and_oracle(model)
    model.add_adapter("b", LoraConfig(r=5, target_modules=["q_proj", "down_proj"]))
    for active in (["default", "b"], ["b"]):
        model.double().base_model.set_adapter(active)
        perturb(model)
        assert_matches_dense_penalty(model, penalty, in_loss)
    model.float().add_adapter(
        "c", LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa")
    )
    with pytest.raises(ValueError, match="rewrote the base weight"):
        penalty.value()
    penalty.consolidate(curvature_of(model), decay=0.0)
    assert penalty.value() == 0


def test_a_factor_may_be_shared_between_layers():
    model = with_lora(llama())
    first, second, *_ = lora_layers(model).values()
    second.lora_A.default.weight = first.lora_A.default.weight
    penalty, in_loss = penalty_and_oracle(model)
    perturb(model)
    assert_matches_dense_penalty(model, penalty, in_loss)


OPTIMIZERS = {
    "SGD": (lk.SGD, torch.optim.SGD, {"lr": 1e-3, "momentum": 0.9, "nesterov": True}),
    "AdamW": (lk.AdamW, torch.optim.AdamW, {"lr": 0.01, "eps": 1e-4}),
    "attached SGD": (torch.optim.SGD, torch.optim.SGD, {"lr": 1e-3}),
    "attached RMSprop": (torch.optim.RMSprop, torch.optim.RMSprop, {"lr": 1e-3, "eps": 1e-4}),
}


@pytest.mark.parametrize(("ours", "theirs", "settings"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_training_equals_the_penalty_in_the_loss(device, ours, theirs, settings):
    """The penalty also has diagonal terms: on a LoRA factor, and on a layer that trains in full."""
    model = with_lora(gpt2(), modules_to_save=["ln_f"]).to(device)
    reference_model = copy.deepcopy(model)
    names = [n for n, p in model.named_parameters() if p.requires_grad]
    diagonal = {
        n: torch.rand(model.get_parameter(n).shape).double().to(device)
        for n in (names[0], names[-1])
    }
    anchors = {name: reference_model.get_parameter(name).detach().clone() for name in diagonal}
    penalty, in_loss = lk.Penalty(model, 0.02), DensePenaltyInLoss(reference_model, 0.02)
    curvature = curvature_of(model, skip="ln_f")
    penalty.consolidate(curvature | diagonal), in_loss.consolidate(curvature)

    def extra():
        gaps = (
            (b, reference_model.get_parameter(name) - anchors[name]) for name, b in diagonal.items()
        )
        return in_loss() + 0.02 * sum((b * gap**2).sum() for b, gap in gaps)

    perturb(model, reference_model, size=0.02)
    train_on_texts(model, attached_optimizer(ours, model, penalty, **settings), range(4))
    train_on_texts(
        reference_model, theirs(reference_model.parameters(), **settings), range(4), extra
    )
    assert_close(
        [weights(model), penalty.value()], [weights(reference_model), extra()], rtol=1e-6, atol=1e-6
    )


@pytest.mark.parametrize("strength", [1e2, 1e6, 1e12, 1e30])
@pytest.mark.parametrize("start", ["plain", "not zero"])
@pytest.mark.parametrize("kind", [lk.SGD, lk.AdamW])
def test_training_does_not_diverge_at_any_strength(kind, start, strength):
    model = with_lora(gpt2(), torch.float32, **LORA_OPTIONS[start])
    penalty, _ = penalty_and_oracle(model, strength)
    perturb(model, size=0.5)
    before = penalty.value()
    options = {"lr": 0.1, "momentum": 0.9, "nesterov": True} if kind is lk.SGD else {"lr": 0.03}
    train_on_texts(model, kind(model.parameters(), **options, penalty=penalty), range(40))
    assert penalty.value() < 0.2 * before and max(w.abs().max() for w in weights(model)) < 5


def test_a_torch_sgd_that_would_diverge_is_refused():
    model = with_lora(gpt2())
    with pytest.raises(RuntimeError, match=r"lk\.SGD"):
        train_on_texts(
            model,
            attached_optimizer(torch.optim.SGD, model, penalty_and_oracle(model, 1e6)[0], lr=0.1),
            [0],
        )


def test_online_consolidation_sums_output_factors_and_averages_input_factors():
    model = with_lora(gpt2())
    penalty, tasks = lk.Penalty(model, 1.0), []
    for seed in range(2):
        perturb(model)
        tasks.append(curvature_of(model, seed, rank=99))
        penalty.consolidate(tasks[-1], decay=0.5, online=True)
    assert penalty.value() == 0
    for name, term in penalty.state_dict()["kronecker"].items():
        ((c1, g1), (c2, g2)), (part,) = (
            (dense_matrices(task)[name] for task in tasks),
            term["parts"],
        )
        share = g2.trace() / (0.5 * g1.trace() + g2.trace())
        assert_close(dense_matrices({name: part})[name], (c1.lerp(c2, share), 0.5 * g1 + g2))


def test_a_saved_curvature_serves_a_new_adapter_after_a_merge():
    model = with_lora(llama())
    saved, penalty = saved_and_loaded(curvature_of(model)), penalty_and_oracle(model)[0]
    perturb(model)
    model = get_peft_model(model.merge_and_unload(), LoraConfig(r=5, target_modules="all-linear"))
    with pytest.raises(ValueError, match="release"):
        penalty.value()
    penalty.release(*penalty.lost)
    in_loss = DensePenaltyInLoss(model.double(), penalty.strength)
    penalty.consolidate(saved), in_loss.consolidate(saved)
    perturb(model)
    assert_matches_dense_penalty(model, penalty, in_loss)


def test_summary_and_release():
    model = with_lora(gpt2())
    penalty, _ = penalty_and_oracle(model)
    perturb(model)
    summary, (name, layer) = penalty.summary(), next(iter(lora_layers(model).items()))
    assert summary.keys() == lora_layers(model).keys()
    assert sum(row.importance_share for row in summary.values()) == pytest.approx(1)
    assert summary[name].drift == pytest.approx(weight_delta(layer).square().mean().sqrt().item())
    penalty.release(name)
    penalty.add_to_grads()
    assert layer.lora_B.default.weight.grad is None


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("how", ["file", "penalty only", "sharded", "full", "copy"])
@pytest.mark.parametrize("kind", [lk.AdamW, torch.optim.AdamW])
def test_every_kind_of_checkpoint_resumes_bit_for_bit(kind, how, steps, tmp_path):
    model = with_lora(gpt2(), torch.float32)
    penalty, _ = penalty_and_oracle(model)
    perturb(model)
    penalty.consolidate(curvature_of(model, 1))
    optimizer = attached_optimizer(kind, model, penalty)
    train_on_texts(model, optimizer, range(steps)), model.zero_grad()
    resumed_model = copy.deepcopy(model)
    resumed_optimizer = attached_optimizer(kind, resumed_model, lk.Penalty(resumed_model, 0.0))
    if how == "sharded":
        dcp_save(model, optimizer, tmp_path), dcp_resume(resumed_model, resumed_optimizer, tmp_path)
    elif how == "full":
        options = StateDictOptions(full_state_dict=True)
        saved = get_optimizer_state_dict(model, optimizer, options=options)
        set_optimizer_state_dict(
            resumed_model, resumed_optimizer, saved_and_loaded(saved), options=options
        )
    else:
        resumed_optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    if how == "penalty only":
        resumed_optimizer.penalty.release(*resumed_optimizer.penalty.terms)
        resumed_optimizer.penalty.load_state_dict(saved_and_loaded(penalty.state_dict()))
    if how == "copy" and kind is lk.AdamW:
        resumed_model, resumed_optimizer = copy.deepcopy((model, optimizer))
    (
        train_on_texts(model, optimizer, [5, 6]),
        train_on_texts(resumed_model, resumed_optimizer, [5, 6]),
    )
    assert_same(
        [weights(resumed_model), resumed_optimizer.penalty.value()],
        [weights(model), penalty.value()],
    )


DAMAGE = {
    "no layer of the model": lambda c, name: c.update(elsewhere=c[name]),
    "carries no adapter": lambda c, name: c.update(lm_head=c[name]),
    "incomplete": lambda c, name: c[name].pop("outputs"),
    "for a width of": lambda c, name: c[name].update(inputs=torch.ones(2, 3)),
    "NaN": lambda c, name: c[name]["inputs"].fill_(torch.nan),
    "negative diagonal": lambda c, name: c[name]["input_diagonal"].fill_(-1),
    "float16": lambda c, name: c[name].update(outputs=c[name]["outputs"].half()),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_curvature_changes_nothing(message):
    model = with_lora(gpt2())
    penalty, curvature = penalty_and_oracle(model)[0], curvature_of(model)
    perturb(model)
    value = penalty.value()
    DAMAGE[message](curvature, [*curvature][-1])
    with pytest.raises(ValueError, match=message):
        penalty.consolidate(curvature, decay=0.5)
    assert penalty.value() == value and penalty.tasks == 1
