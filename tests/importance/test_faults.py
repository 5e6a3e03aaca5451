"""Models whose evaluation mode, side effects or loaders could make an importance silently wrong."""

import copy
from collections import UserDict
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import lifelong_kernels as lk
from lifelong_kernels._compat import autograd
from lifelong_kernels.distributed import ranks
from lifelong_kernels.execution.randomness import RandomState
from lifelong_kernels.importance import batch_cache
from tests.support.architectures import VOCABULARY, Net, llama, llama_model
from tests.support.importance_oracle import (
    assert_importance_close,
    each_estimator,
    reference_importance,
    single_samples,
)
from tests.support.oracle import assert_same
from tests.support.training import mlp


def batch(*shape, samples=4):
    return torch.randn(samples, *shape).double(), torch.randint(3, (samples,))


def encoder():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True), 2)

    def function(m, x):
        return m.head(m.layers(x, src_key_padding_mask=x[..., 0] == 0)[:, 0])

    data = batch(5, 6)
    data[0][0, 3:] = data[0][2, 1:] = 0
    return Net(function, layers=layers, head=nn.Linear(6, 3)).double(), data


@each_estimator
@pytest.mark.parametrize("targets", [["linear1", "linear2"], ["self_attn"]])
def test_lora_on_a_transformer_encoder(method, targets):
    import peft

    model, data = encoder()
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(model, config).double()
    expected = reference_importance(method, model, single_samples(data), training=True)
    before = copy.deepcopy(model.state_dict())
    assert all(total.any() for total in expected.values())
    assert_importance_close(method(model.eval(), [data]), expected)
    assert_same(model.state_dict(), before)


@each_estimator
def test_a_transformer_encoder_with_its_first_layer_frozen(method):
    model, data = encoder()
    model.layers.layers[0].requires_grad_(False)
    assert_importance_close(
        method(model, [data]),
        reference_importance(method, model, single_samples(data), training=True),
    )
    assert torch.backends.mha.get_fastpath_enabled()


class Merging(nn.Linear):
    """As loralib's layers do, it folds its adapter into the weight in `eval()`."""

    def __init__(self):
        super().__init__(5, 3)
        self.weight.requires_grad_(False)
        self.delta, self.merged = nn.Parameter(torch.randn(3, 5)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.delta.T)


@each_estimator
def test_an_adapter_that_merges_itself(method):
    model, data = Merging().double(), batch(5)
    assert_importance_close(
        method(model, [data]),
        reference_importance(method, model, single_samples(data), training=True),
    )
    before = copy.deepcopy(model.eval().state_dict())
    with pytest.raises(ValueError, match=r"'delta'.*model\.train\(\)"):
        method(model, [data])
    assert_same(model.state_dict(), before)
    assert model.merged and not model.training


@each_estimator
def test_a_weight_that_only_training_mode_uses(method):
    model = Net(
        lambda m, x: m.body(x + m.noise if m.training else x), body=mlp(), noise=torch.ones(5)
    )
    with pytest.raises(ValueError, match=r"'noise'.*training mode only"):
        method(model, [batch(5)])


@pytest.mark.filterwarnings("ignore:.*autograd kernel")
def test_an_op_with_no_derivative():
    library = torch.library.Library("inference_only", "DEF")
    library.define("double(Tensor x) -> Tensor")
    library.impl("double", lambda x: x.detach() * 2, "CPU")
    model = Net(lambda m, x: torch.ops.inference_only.double(m.body(x)), body=mlp())
    with pytest.raises(ValueError, match="no derivative"):
        lk.ewc(model, [batch(5)])


def test_an_output_that_depends_on_no_weight():
    with pytest.raises(ValueError, match="does not depend on any"):
        lk.mas(Net(lambda m, x: x, idle=mlp()), [batch(5)])


@each_estimator
def test_batch_norm_with_no_running_statistics(method):
    norm = nn.BatchNorm1d(2, track_running_stats=False)
    model, data = nn.Sequential(norm, nn.Flatten(), nn.Linear(6, 3)).double(), batch(2, 3)
    for frozen in (False, True):
        norm.requires_grad_(not frozen)
        assert_importance_close(
            method(model, [data]), reference_importance(method, model, single_samples(data))
        )
        # With one value for each channel, a sample cannot be run alone.
        with pytest.raises(ValueError, match="interact"):
            method(nn.Sequential(norm, nn.Linear(2, 3)).double(), [batch(2)])


@each_estimator
def test_samples_that_interact_under_autocast(method):
    def function(m, x):
        h = m.a(x)
        return m.b(h - 0.01 * h.mean(0))  # less than bfloat16's rounding

    model, (x, y) = Net(function, a=nn.Linear(5, 4), b=nn.Linear(4, 3)), batch(5)
    with torch.autocast("cpu"):
        assert_importance_close(
            method(model, [(x, y)]), method(model, single_samples((x, y))), 1e-6
        )
        with pytest.raises(ValueError, match="interact"):  # in a batch that no one could cut
            method(model, [0], forward=lambda m, _: (m(x.float()), y))


@each_estimator
def test_rows_that_are_in_order_in_the_first_batch_only(method):
    def function(m, x):
        order = x[:, 0].argsort()
        return m.body(x[order])[order.argsort()]

    model, batches = Net(function, body=mlp()), [batch(5, samples=3) for _ in range(2)]
    batches[0][0][:, 0], batches[1][0][:, 0] = torch.tensor([[0, 1, 2], [2, 0, 1]])
    assert_importance_close(
        method(model, batches), reference_importance(method, model, single_samples(*batches))
    )


class Positioned(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.table, self.body, self.scale = nn.Embedding(4, 5), mlp(), scale
        nn.init.zeros_(self.table.weight)

    def forward(self, x, positions):
        return self.body(x + self.scale * self.table(positions).sinh()).mean(1)


@each_estimator
@pytest.mark.parametrize("forward", [None, lambda m, b: (m(b["x"], b["positions"]), b["labels"])])
def test_shared_positions_as_many_as_the_samples(method, forward):
    model, (x, y), positions = Positioned(2.0).double(), batch(4, 5), torch.arange(4)
    expected = reference_importance(
        method, model, single_samples((x, y)), lambda m, s: (m(s[0], positions), s[1])
    )
    data = {"x": x, "positions": positions, "labels": y}
    assert_importance_close(method(model, [data], forward=forward), expected)


def test_a_model_that_cannot_run_one_sample():
    model = Net(
        lambda m, x: m.body(x).squeeze() * m.gain.exp(), body=mlp(), gain=torch.ones(3).double()
    )
    data = batch(5)
    expected = reference_importance(
        lk.ewc, model, single_samples(data), lambda m, s: (m(s[0])[None], s[1])
    )
    assert_importance_close(lk.ewc(model, [data]), expected)


def test_a_random_forward_draws_the_same_in_every_pass():
    model = Net(lambda m, x: m.body(x) * m.gain.exp(), body=mlp(), gain=torch.ones(3).double())
    x, y = batch(5)
    torch.manual_seed(1)
    actual = lk.ewc(model, [x], forward=lambda m, x: (m(x + torch.randn_like(x)), y[: len(x)]))
    torch.manual_seed(1)
    assert_importance_close(
        actual, reference_importance(lk.ewc, model, single_samples((x + torch.randn_like(x), y)))
    )


@each_estimator
@pytest.mark.parametrize("gain", [torch.clone, torch.exp], ids=["fast", "general"])
@pytest.mark.parametrize("how", ["default", "opaque", "split"])
def test_a_forward_that_writes_to_its_batch(method, gain, how, monkeypatch):
    def forward(model, data):
        labels = data.pop("labels")
        return model(**data), labels

    monkeypatch.setattr(import_module("lifelong_kernels.importance.scp"), "EPOCH_BYTES", 1)
    parts = {"body": mlp(), "gain": torch.ones(3).double()}
    model, (x, y) = Net(lambda m, x: m.body(x.mul_(0.5)) * gain(m.gain), **parts), batch(5)
    expected = reference_importance(
        method, model, single_samples((x, y)), lambda m, s: (m(s[0].clone()), s[1])
    )
    options = {} if how == "default" else {"forward": forward, "split": how == "split"}
    for batches in (list, iter):
        data = UserDict(x=x.clone(), labels=y)
        assert_importance_close(method(model, batches([data]), **options), expected)
        assert_same(dict(data), {"x": x, "labels": y})


@pytest.mark.parametrize("lowest", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_masked_class_hides_no_interaction(lowest):
    def function(m, x):
        return F.pad(m.body(x - x.mean(0) / 2), (0, 1), value=lowest)

    model, data = Net(function, body=mlp()), batch(5)
    assert_importance_close(
        lk.ewc(model, [data]), reference_importance(lk.ewc, model, single_samples(data))
    )


def test_a_sample_that_is_nan_alone_does_not_vouch_for_its_batch():
    model = Net(lambda m, x: m.body(x / x.std(0)), body=mlp())
    with pytest.raises(ValueError, match="interact"):
        lk.ewc(model, [batch(5)], forward=lambda m, b: (m(b[0]), b[1]))


def test_a_write_to_a_later_batch_alone_is_refused():
    model = Net(lambda m, x: m.body(x.div_(255) if x.max() > 99 else x), body=mlp())
    x, y = batch(5)
    with pytest.raises(ValueError, match="clone its input"):
        lk.ewc(model, [(x, y), (x + 200, y)])


def test_rounding_is_not_taken_for_interaction():
    def log_prob(model, x):
        """Near zero, and with an error that depends on the batch's size, as kernels' errors do."""
        return (model(x) - model(x).detach())[:, 0] - 1e-7 * len(x)

    model, x = mlp(), batch(5)[0]
    expected = reference_importance(
        lk.ewc, model, single_samples((x, x)), log_prob=lambda rows, _: rows[0, 0]
    )
    assert_importance_close(lk.ewc(model, [x], log_prob=log_prob), expected)


def test_a_gradient_taken_inside_the_model():
    def force(m, x):
        with torch.enable_grad():
            energy = m.body((x := x.clone().requires_grad_())[:, 1:]).square().sum()
            return torch.autograd.grad(energy, x, create_graph=True)[0]

    model, data = Net(force, body=mlp()), batch(6)
    assert_importance_close(
        lk.ewc(model, [data]), reference_importance(lk.ewc, model, single_samples(data))
    )


class Scribbler(nn.Module):
    """Writes to everything that it can reach, on the way forward and on the way back."""

    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(9, 5, max_norm=1.0), nn.Linear(5, 3)
        self.scale = nn.Parameter(torch.tensor(3.0))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("large", torch.zeros(1 << 17))
        self.register_buffer("replaced", torch.zeros(2))
        self.register_buffer("returned", torch.zeros(1 << 17))
        self.seen, self.count, self.settings = [], 0, SimpleNamespace(packed=False)

    def forward(self, ids):
        self.layer.weight.data.mul_(0.5)
        self.scale.data = self.scale.data.clamp(max=2)
        self.calls += 1
        self.large.add_(1)
        self.replaced, self.count, self.new = self.replaced + 1, self.count + 1, None
        self.seen.append(len(ids))
        self.settings.packed = True
        output = self.layer(self.table(ids).sum(1)) * self.scale * self.calls * self.count
        if output.requires_grad:
            output.register_hook(lambda grad: grad + 0 * self.returned.add_(1)[0])
        return output


@each_estimator
@pytest.mark.parametrize("fails", [False, True])
def test_whatever_a_pass_writes_is_undone(method, fails):
    model, data = Scribbler().double(), (torch.randint(9, (4, 2)), torch.randint(3, (4,)))
    before, tensors = copy.deepcopy(model), [*model.parameters(), *model.buffers()]
    if fails:
        with pytest.raises(IndexError):
            method(model, [data, (data[0] + 9, data[1])])
    else:
        assert_importance_close(
            method(model, [data, data]), reference_importance(method, before, single_samples(data))
        )
    assert_same(model.state_dict(), before.state_dict())
    assert (model.seen, model.count, model.settings.packed) == ([], 0, False) and not hasattr(
        model, "new"
    )
    assert all(
        a is b for a, b in zip(tensors, [*model.parameters(), *model.buffers()], strict=True)
    )


@each_estimator
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_calibrated_fake_quantizer(method):
    from torch.ao.quantization import FakeQuantize

    model, (x, y) = nn.Sequential(nn.Linear(5, 4), FakeQuantize(), nn.Linear(4, 3)), batch(5)
    model(torch.randn(8, 5) / 2)
    before = copy.deepcopy(model.state_dict())
    assert_importance_close(
        method(model, [(x, y)]),
        reference_importance(method, model, single_samples((x.float(), y))),
        1e-5,
    )
    assert_same(model.state_dict(), before)


@each_estimator
def test_lazy_modules_stay_lazy(method):
    model, data = Net(lambda m, x: m.body(x), body=mlp(), idle=nn.LazyLinear(3)), batch(5)
    assert method(model, [data]).keys() == {f"body.{n}" for n, _ in model.body.named_parameters()}
    lazy = nn.Sequential(mlp(), nn.LazyLinear(3, dtype=torch.float64))
    with pytest.raises(ValueError, match="run the model once"):
        method(lazy, [data])
    assert lazy[1].has_uninitialized_params() and lazy(data[0]).shape == (4, 3)
    loaded = nn.Sequential(mlp(), nn.LazyLinear(3, dtype=torch.float64))
    loaded.load_state_dict(lazy.state_dict())
    assert_same(method(loaded, [data]), method(lazy, [data]))
    assert type(loaded[1]) is nn.LazyLinear and loaded(data[0]).shape == (4, 3)


def test_no_gradient_is_left_on_a_stranger():
    other, (x, y) = nn.Linear(5, 5).double(), batch(5)
    reentrant = torch.utils.checkpoint.checkpoint
    forward = lambda m, x: (reentrant(m, other(x), use_reentrant=True), y[: len(x)])  # noqa: E731
    lk.ewc(mlp(), [x.requires_grad_()], forward=forward)
    assert x.grad is None and other.weight.grad is None


def test_an_output_that_the_user_keeps_is_not_overwritten():
    model, kept, data = mlp(), [], batch(5)
    model.register_forward_hook(lambda module, args, output: kept.append(output.detach()))
    lk.ewc(model, [data])
    assert_same(kept[-1], model(data[0]).detach())


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_scripted_model():
    model, data = nn.Sequential(mlp(), nn.Dropout()), batch(5)
    scripted = torch.jit.script(model)
    params = list(scripted.parameters())
    assert_importance_close(lk.ewc(scripted, [data] * 3), lk.ewc(model, [data]))
    assert scripted.training and all(
        a is b for a, b in zip(params, scripted.parameters(), strict=True)
    )


class Recorded(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.eye(12).double()[index]


@pytest.mark.parametrize("options", [{"max_samples": 4}, {}])
def test_scp_takes_one_set_from_persistent_workers(options, monkeypatch):
    monkeypatch.setattr(import_module("lifelong_kernels.importance.scp"), "EPOCH_BYTES", 1)
    monkeypatch.setattr(batch_cache, "MEMORY_BYTES", 1)
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(Recorded(), 5, shuffle=True, drop_last=True, **workers)
    importance = lk.scp(nn.Linear(12, 3).double(), loader, **options)["weight"]
    assert importance[0].count_nonzero() == options.get("max_samples", 10)
    assert_same(importance[1:], importance[:2])  # a row for each pass


# What only a GPU does, as far as a mock can show it.


def test_noise_in_the_backward_pass_keeps_a_model_on_the_fast_path(monkeypatch, looped):
    """As that of attention's atomics."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Noisy(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            results = op(*args, **kwargs or {})
            if "attention" in str(op) and "backward" in str(op):
                Noisy.calls += 1
                return tuple(grad * (1 + 0.05 * torch.randn_like(grad)) for grad in results)
            return results

    model, data, forward, _ = llama()
    with Noisy():
        lk.ewc(model, [data], forward=forward)
    assert Noisy.calls == 2 and not looped


@pytest.mark.parametrize("setting", ["default", "older", "newer"])
def test_convolutions_do_not_use_tf32(setting, monkeypatch):
    cudnn, seen = torch.backends.cudnn, []
    monkeypatch.setattr(cudnn, "allow_tf32", setting != "older")
    if setting == "newer":
        cudnn.rnn.fp32_precision = "ieee"

    def precisions():
        return cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision

    before = precisions()
    lk.mas(
        mlp(),
        [batch(5)],
        forward=lambda m, b: (seen.append((cudnn.allow_tf32, *precisions())), m(b[0]))[1],
    )
    assert set(seen) == {(False, "ieee", "ieee")} and precisions() == before
    assert setting == "newer" or cudnn.allow_tf32 == (setting == "default")


def test_a_replay_rewinds_the_generator_of_each_device(monkeypatch):
    card, states = torch.device("cuda", 1), {}
    fake = SimpleNamespace(
        get_rng_state=states.__getitem__,
        set_rng_state=lambda new, device: states.update({device: new}),
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: fake)
    states[card] = "first pass"
    randomness = RandomState(frozenset({card, torch.device("cpu")}))
    states[card] = "later"
    with randomness.replayed():
        assert states[card] == "first pass"
    assert states[card] == "later"


def test_only_contiguous_tensors_on_the_gpu_reach_nccl(monkeypatch):
    from torch._subclasses import FakeTensorMode

    sent = []
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "get_rank", lambda group: 0)
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, *_: sent.append(tensor))
    monkeypatch.setattr(ranks.Ranks, "barrier", lambda self: None)  # a fake tensor has no value
    offloaded = ranks.Ranks(mlp(), group="nccl")
    with FakeTensorMode():
        offloaded.reduce(torch.zeros(()), torch.zeros(3, 4).T, torch.zeros(3, 4, device="cuda").T)
    assert len(sent) == 3 and all(tensor.is_cuda and tensor.is_contiguous() for tensor in sent)


def test_a_checkpointed_layer_is_recomputed_once():
    calls = []
    model = Net(
        lambda m, x: torch.utils.checkpoint.checkpoint(m.body, x, use_reentrant=False), body=mlp()
    )
    model.body[0].register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    lk.ewc(model, [batch(5)])
    assert sum(calls) == 2


def test_only_a_tensor_that_nothing_shares_owns_its_memory():
    x = torch.ones(3, requires_grad=True)
    result = x.exp()  # which saves its result
    assert autograd.owns_its_memory(F.relu(x.detach())) and not autograd.owns_its_memory(
        result.detach()
    )


def test_a_hole_in_the_mask_does_not_start_a_text():
    model, ids = llama_model().double(), torch.randint(1, VOCABULARY, (1, 6))
    mask = torch.tensor([[1, 1, 0, 1, 1, 1]])
    holed = lk.ewc(model, [{"input_ids": ids, "attention_mask": mask}], forward=lk.causal_lm)
    assert_importance_close(holed, lk.ewc(model, [ids[mask == 1][None]], forward=lk.causal_lm))


class ReadsItsPadding(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)

    def forward(self, ids, attention_mask):
        return self.head(self.words(ids) / ids.shape[1])


def test_the_most_padded_row_shows_whether_padding_matters():
    model, ids = ReadsItsPadding().double(), torch.randint(5, (4, 8))
    mask = (torch.arange(8) < torch.tensor([[8], [4], [5], [8]])).long()
    whole = [{"input_ids": ids, "attention_mask": mask}]
    rows = zip(ids, mask, strict=True)
    alone = [{"input_ids": i[None, m == 1], "attention_mask": m[None, m == 1]} for i, m in rows]
    assert_importance_close(*(lk.ewc(model, own, forward=lk.causal_lm) for own in (whole, alone)))


@pytest.mark.parametrize("options", [{"padding": "valid"}, {"stride": (2,)}], ids=str)
def test_one_number_for_all_of_a_convolutions_dimensions(options):
    model, x = nn.Sequential(nn.Conv2d(2, 16, 3, **options), nn.Flatten()), torch.randn(3, 2, 7, 7)
    torch.testing.assert_close(lk.mas(model, [x]), lk.mas(model, x.split(1)), rtol=1e-4, atol=1e-4)


def test_batch_norm_in_front_of_a_layer_of_zeros():
    norm = nn.BatchNorm1d(4, affine=False, track_running_stats=False)
    model = Net(
        lambda m, x: m.a(x.mean(-1)) + m.b(m.norm(x).flatten(1)),
        a=nn.Linear(4, 3),
        b=nn.Linear(20, 3),
        norm=norm,
    ).double()
    nn.init.zeros_(model.b.weight)
    x, y = batch(4, 5)
    assert_importance_close(
        lk.ewc(model, [(x, y)]), lk.ewc(model, zip(x.split(1), y.split(1), strict=True))
    )


def test_mas_ignores_numeric_targets_whatever_their_shape():
    model, x = nn.Linear(4, 3).double(), torch.randn(5, 3, 4).double()
    assert_importance_close(lk.mas(model, [(x, torch.randn(5, 3))]), lk.mas(model, [x]))
