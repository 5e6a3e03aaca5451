"""The guarantee: after `budget.enforce()`, the KL on the budget's batches is at most the budget."""

import copy
import gc
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import BitsAndBytesConfig

import lifelong_kernels as lk
from bench.common.markov import markov_model, markov_texts
from lifelong_kernels.huggingface import curvature
from tests.support.oracle import assert_same
from tests.support.search import REPEATABLE
from tests.support.training import weights
from tests.support.two_tasks import (
    HELD_OUT,
    attached_factory,
    perturb,
    pretrained_with_penalty,
    task_batch,
    train_on_task,
    true_kl,
)

pytestmark = pytest.mark.filterwarnings("ignore:the budget of .* is kept mostly by shrinking")

OLD_INPUTS = torch.cat([x for x, _ in HELD_OUT])
LINEAR = {"target_modules": ["q_proj", "v_proj", "up_proj"]}
ADAPTERS = {
    "none": None,
    "LoRA": peft.LoraConfig(r=4, **LINEAR),
    "LoRA and a head": peft.LoraConfig(r=4, modules_to_save=["lm_head"], **LINEAR),
    "LoRA on the embedding": peft.LoraConfig(r=4, target_modules=["embed_tokens"]),
    "PiSSA": peft.LoraConfig(r=4, init_lora_weights="pissa", **LINEAR),
    "DoRA": peft.LoraConfig(r=4, use_dora=True, **LINEAR),
    "LoHa": peft.LoHaConfig(r=4, **LINEAR),
    "LoKr": peft.LoKrConfig(r=4, **LINEAR),
    "OFT": peft.OFTConfig(oft_block_size=8, **LINEAR),
    "VeRA": peft.VeraConfig(r=4, **LINEAR),
    "IA3": peft.IA3Config(feedforward_modules=["up_proj"], **LINEAR),
    "prompt tuning": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}
OPTIMIZERS = {
    "lk.AdamW": lambda params, rate, p: lk.AdamW(params, rate, penalty=p, compact=p.compact),
    "lk.SGD": lambda params, rate, p: lk.SGD(params, 10 * rate, 0.9, penalty=p, compact=p.compact),
    "torch SGD": lambda params, rate, p: attached_factory(torch.optim.SGD, lr=10 * rate)(params, p),
    "RMSprop": lambda params, rate, p: attached_factory(torch.optim.RMSprop, lr=rate)(params, p),
    "no penalty": lambda params, rate, _: torch.optim.Adam(params, rate),
}
RUNS = st.fixed_dictionaries(
    {
        "optimizer": st.sampled_from([*OPTIMIZERS]),
        "rate": st.sampled_from([1e-3, 1e-2, 1e-1]),
        "decays": st.booleans(),
        "steps": st.integers(1, 12),
        "dtype": st.sampled_from([torch.float32, torch.bfloat16]),
        "compact": st.sampled_from([False, True, "8bit"]),
        "strength": st.sampled_from([0.0, 1e-6, 1.0, 1e6]),
        "kl": st.sampled_from([0.003, 0.1]),
        "every": st.sampled_from([None, 5, 100]),
        "drops_a_term": st.booleans(),
    }
)


@pytest.mark.parametrize("adapter", ADAPTERS)
@settings(REPEATABLE, max_examples=6)
@given(run=RUNS)
def test_any_run_ends_within_the_budget_and_keeps_most_of_it_if_it_shrinks(adapter, run):
    torch.manual_seed(0)
    model, old = markov_model(), markov_texts(0, 24, seed=5)
    if ADAPTERS[adapter]:
        model = peft.get_peft_model(model, copy.deepcopy(ADAPTERS[adapter]))
    penalty = lk.Penalty(model.to(run["dtype"]), run["strength"], compact=run["compact"])
    curvature.consolidate(penalty, [old[16:]], forward=lk.causal_lm)
    if run["drops_a_term"] and len(penalty.terms) > 1:
        penalty.release(next(reversed(penalty.terms)))
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = OPTIMIZERS[run["optimizer"]](params, run["rate"], penalty)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 1 - run["decays"], run["steps"])

    @torch.no_grad()
    def logits():
        return torch.cat([lk.causal_lm(model.eval(), ids)[0][:, :-1] for ids in old[:16].split(8)])

    before, options = logits(), {"kl": run["kl"], "every": run["every"], "forward": lk.causal_lm}
    budget = lk.Budget(penalty, old[:16].split(8), **options)
    for ids in markov_texts(1, 8 * run["steps"]).split(8):
        model.train()(input_ids=ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad(), schedule.step(), budget.step()
    unshrunk, kl = budget.measure(), budget.enforce()
    assert kl == pytest.approx(true_kl(before, logits()).mean().item(), rel=1e-3, abs=1e-6)
    assert kl == unshrunk if unshrunk <= run["kl"] else kl / run["kl"] >= 0.75
    assert all(row.kl <= run["kl"] for row in budget.history) and kl <= run["kl"]


def kl_from(model):
    """A function that computes the KL from the model's predictions now, without any Budget."""

    @torch.no_grad()
    def logits():
        like = next(model.parameters())
        return copy.deepcopy(model).eval()(OLD_INPUTS.to(like))

    before = logits()
    return lambda: true_kl(before, logits()).mean().item()


def test_shrinking_scales_the_change_of_every_weight_and_statistic_alike(device):
    model, penalty = pretrained_with_penalty(norm=nn.BatchNorm1d)
    penalty.release("3.bias")
    model.to(device)

    def values():
        return [t.double() for t in model.state_dict().values() if t.is_floating_point()]

    start, kl, budget = values(), kl_from(model), lk.Budget(penalty, HELD_OUT, kl=0.01)
    perturb(model, 0.1), model(OLD_INPUTS.to(device) + 2)
    trained = values()
    assert 0.008 <= budget.enforce() == pytest.approx(kl(), rel=1e-3) and kl() <= 0.01
    factor = (values()[0] - start[0]).norm() / (trained[0] - start[0]).norm()
    expected = [a + factor * (b - a) for a, b in zip(start, trained, strict=True)]
    torch.testing.assert_close(values(), expected, atol=1e-6, rtol=1e-5)
    assert factor < 0.5 and budget.shrinks == 1


def test_a_model_within_the_budget_or_with_none_is_left_alone():
    model, penalty = pretrained_with_penalty()
    loose, none = (lk.Budget(penalty, HELD_OUT, kl=kl) for kl in (100.0, None))
    perturb(model, 0.1)
    before = weights(model)
    assert loose.enforce() == none.enforce() == none.measure() > 0.01
    assert_same(weights(model), before)
    assert none.state_dict()["weights"] is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_change_of_one_unit_in_the_last_place_shrinks_in_proportion(dtype, device):
    model = nn.Linear(4096, 4, bias=False).to(device, dtype)
    nn.init.constant_(model.weight, 1.0)
    x = torch.rand(8, 4096) / 4096
    penalty = lk.Penalty(model, 1.0)

    def forward(model, x):
        return 1000 * F.linear(x.to(device), model.weight.float())

    budget = lk.Budget(penalty, [x], kl=1.0, forward=forward)
    model.weight.data[0] += torch.finfo(dtype).eps
    budget.kl = budget.measure() / 2
    assert 0.8 * budget.kl <= budget.enforce() <= budget.kl
    assert 0.3 < (model.weight[0] > 1).float().mean() < 0.9


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.old = pretrained_with_penalty()[0][:3], nn.Linear(32, 5)
        self.new = nn.Sequential(nn.BatchNorm1d(32), nn.Linear(32, 5))

    def forward(self, x):
        return self.old(features := self.body(x)), self.new(features)


@pytest.mark.parametrize("kl", [0.01, None], ids=["at once", "set later"])
@pytest.mark.parametrize("hides_the_body", [False, True])
def test_a_new_head_that_the_measured_output_does_not_depend_on_stays_free(kl, hides_the_body):
    def forward(model, batch):
        return model.old(model.body(batch[0]).detach()) if hides_the_body else model(batch[0])[0]

    penalty = lk.Penalty(model := TwoHeads(), 1)
    penalty.consolidate(1.0)
    budget = lk.Budget(penalty, HELD_OUT, kl=kl, forward=forward)
    perturb(model, 0.2), model(OLD_INPUTS)
    head, budget.kl = copy.deepcopy(model.new.state_dict()), 0.01
    assert budget.enforce() <= 0.01 and budget.shrinks == 1
    assert_same(model.new.state_dict(), head)


@pytest.mark.parametrize(
    "hide",
    [
        lambda layer, x: layer(x).detach(),
        lambda layer, x: F.one_hot(layer(x).argmax(1), 5).float(),
        lambda layer, x: torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True),
    ],
    ids=["detach", "argmax", "reentrant checkpoint"],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_weight_that_autograd_does_not_see_is_shrunk_too(hide):
    model = TwoHeads()

    def forward(model, batch):
        return hide(model.old, model.body(batch[0]))

    budget = lk.Budget(lk.Penalty(model, 1), HELD_OUT, kl=0.01, forward=forward)
    perturb(model.old, 0.5)
    assert budget.measure() > 0.01 >= budget.enforce() > 0


def test_a_use_that_neither_autograd_nor_noise_shows_is_shrunk_as_a_last_resort():
    def forward(model, batch):
        return model.old(model.body(batch[0])) * (1 + (model.new[1].bias.sum() < -50))

    model = TwoHeads()
    budget = lk.Budget(lk.Penalty(model, 1), HELD_OUT, kl=1e-4, forward=forward)
    model.new[1].bias.data.fill_(-100)
    assert budget.measure() > 1e-4 >= budget.enforce()


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("saved", [False, True])
def test_a_weight_that_thaws_is_copied_before_its_first_step(in_backward, saved):
    model, penalty = pretrained_with_penalty()
    penalty.release("3.weight", "3.bias")
    optimizer = lk.AdamW(model.parameters(), 0.5, penalty=penalty)
    if in_backward:
        optimizer.step_in_backward()
    model[3].requires_grad_(False)
    kl, budget = kl_from(model), lk.Budget(penalty, HELD_OUT, kl=0.001)
    if saved:
        budget.load_state_dict(budget.state_dict())
    model[3].requires_grad_(True)
    train_on_task(model, optimizer, range(1))
    model[3].requires_grad_(False)
    assert kl() > 1 and budget.enforce() == pytest.approx(kl(), rel=1e-2) and kl() <= 0.001


def test_a_dropped_budget_frees_its_copies_and_leaves_no_hook():
    model, penalty = pretrained_with_penalty()
    model[3].requires_grad_(False)
    copies = weakref.ref(lk.Budget(penalty, HELD_OUT, kl=0.1)._bound.weights)
    gc.collect()
    assert copies() is None and not any(param._backward_hooks for param in model.parameters())


def change_a_frozen_weight(model):
    model[0].bias.data.mul_(4)


def change_a_setting(model):
    model[2] = nn.Tanh()


@pytest.mark.parametrize(
    ("change", "cause"),
    [(change_a_frozen_weight, "frozen weight '0.bias'"), (change_a_setting, "other than training")],
)
def test_a_budget_that_cannot_hold_raises_with_the_cause_and_loses_no_training(change, cause):
    model, penalty = pretrained_with_penalty()
    model[0].bias.requires_grad_(False)
    budget = lk.Budget(penalty, HELD_OUT, kl=0.01)
    train_on_task(model, lk.AdamW(model.parameters(), 2e-3, penalty=penalty), range(10), budget)
    change(model)
    before = weights(model)
    for call in budget.enforce, budget.step:
        with pytest.raises(RuntimeError, match=cause):
            call()
        assert_same(weights(model), before)


def test_a_weight_that_is_nan_is_named():
    model, penalty = pretrained_with_penalty()
    budget = lk.Budget(penalty, HELD_OUT, kl=0.01)
    model[3].bias.data[0] = torch.nan
    for call in budget.enforce, budget.step:
        with pytest.raises(FloatingPointError, match=r"'3\.bias'"):
            call()


def test_an_interrupted_shrinking_leaves_the_trained_weights():
    model, penalty = pretrained_with_penalty()
    countdown = [*range(100)]

    def forward(model, batch):
        countdown.pop()
        return model(batch[0])

    budget = lk.Budget(penalty, HELD_OUT[:1], kl=0.01, forward=forward)
    perturb(model, 0.3)
    before, countdown = weights(model), [0]
    with pytest.raises(IndexError):
        budget.enforce()
    assert_same(weights(model), before)


@pytest.mark.parametrize("loads", [False, True])
def test_anchors_serve_as_the_reference_until_the_penalty_changes_them(loads):
    model, penalty = pretrained_with_penalty()
    kl, budget = kl_from(model), lk.Budget(penalty, HELD_OUT, kl=0.01)
    penalty.load_state_dict(penalty.state_dict())
    assert not budget.state_dict()["weights"]["copies"]
    perturb(model, 0.3)
    (changed := lk.Penalty(model, 1.0) if loads else penalty).consolidate(1.0, online=True)
    penalty.load_state_dict(changed.state_dict())
    assert budget.enforce() == pytest.approx(kl(), rel=1e-3) and 0.008 <= kl() <= 0.01


def test_an_adapter_that_is_added_later_counts_from_zero():
    model, penalty = pretrained_with_penalty()
    kl, budget = kl_from(model), lk.Budget(penalty, HELD_OUT, kl=0.01)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["0", "3"]), model)
    train_on_task(model, torch.optim.Adam(model.parameters(), 0.3), range(2))
    assert kl() > 0.1 and budget.enforce() <= 0.01 and 0.008 <= kl() <= 0.01


def test_a_deep_copy_goes_on_as_the_original_does():
    model, penalty = pretrained_with_penalty()
    model[0].bias.requires_grad_(False)
    budget = lk.Budget(penalty, HELD_OUT, kl=0.01)
    perturb(model[3], 0.3)
    copied = copy.deepcopy(budget)
    assert copied.enforce() == budget.enforce() and copied.penalty.model is not model
    assert_same(weights(copied.penalty.model), weights(model))


@pytest.mark.parametrize("kind", ["tied", "4-bit"])
def test_tied_weights_and_a_quantized_base(kind, tmp_path):
    model, old = markov_model(), markov_texts(0, 16).split(8)
    if kind == "tied":
        model.lm_head.weight = model.model.embed_tokens.weight
    else:
        model.save_pretrained(tmp_path)
        options = {
            "quantization_config": BitsAndBytesConfig(load_in_4bit=True),
            "device_map": "cpu",
        }
        model = type(model).from_pretrained(tmp_path, **options)
        model = peft.get_peft_model(model, copy.deepcopy(ADAPTERS["LoRA"]))
    budget = lk.Budget(lk.Penalty(model, 1.0), old, kl=0.01, forward=lk.causal_lm)
    for param in filter(lambda param: param.requires_grad, model.parameters()):
        param.data += 0.3 * torch.randn_like(param)
    assert budget.measure() > 0.01 >= budget.enforce() >= 0.008


def test_the_classes_that_a_head_gains_stay_free():
    model, penalty = pretrained_with_penalty()
    budget = lk.Budget(penalty, HELD_OUT, kl=0.01, forward=lambda m, b: m(b[0])[:, :5])
    for param in model[3].parameters():
        param.data = torch.cat([param.data, torch.ones_like(param[:2])])
    perturb(model, 0.3)
    gained = model[3].weight[5:].clone()
    assert budget.enforce() <= 0.01 and budget.shrinks and model[3].weight[5:].equal(gained)


def test_a_budget_that_is_set_later_shrinks_toward_the_anchors():
    model, penalty = pretrained_with_penalty(norm=nn.BatchNorm1d)
    kl, budget = kl_from(model), lk.Budget(penalty, HELD_OUT, kl=None)
    perturb(model, 0.3), model(task_batch(1, 64, 0)[0])
    budget.kl = 0.01
    assert budget.enforce() == pytest.approx(kl(), rel=1e-3) and 0.008 <= kl() <= 0.01


def test_a_budget_that_is_set_later_raises_if_weights_with_no_anchor_exceed_it_already():
    model, penalty = pretrained_with_penalty()
    penalty.release("3.weight")
    budget = lk.Budget(penalty, HELD_OUT, kl=None)
    perturb(model, 0.3)
    budget.kl = 0.01
    with pytest.raises(RuntimeError, match=r"not kept.*'3\.weight'"):
        budget.enforce()


@pytest.mark.parametrize("new_adapter", [True, False])
def test_a_budget_that_is_set_later_shrinks_lora_toward_its_kronecker_anchor(new_adapter):
    config = peft.LoraConfig(r=4, init_lora_weights=new_adapter, **LINEAR)
    model, old = peft.get_peft_model(markov_model(), config), markov_texts(0, 16).split(8)
    penalty = lk.Penalty(model, 1.0)
    curvature.consolidate(penalty, old, forward=lk.causal_lm)
    budget = lk.Budget(penalty, old, kl=None, forward=lk.causal_lm)
    for param in filter(lambda param: param.requires_grad, model.parameters()):
        param.data += torch.randn_like(param)
    downs = [param for name, param in model.named_parameters() if "lora_A" in name]
    before, budget.kl = [down.clone() for down in downs], 0.01
    assert 0.008 <= budget.enforce() <= 0.01
    assert all(map(torch.equal, downs, before)) == new_adapter
