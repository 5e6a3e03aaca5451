"""Models whose evaluation mode could make an importance silently wrong."""

import copy

import pytest
import torch
from torch import nn

import lifelong_kernels as lk
from tests.support.architectures import Net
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
def test_a_weight_that_only_training_mode_uses_is_refused(method):
    model = Net(
        lambda m, x: m.body(x + m.noise if m.training else x), body=mlp(), noise=torch.ones(5)
    )
    with pytest.raises(ValueError, match=r"'noise'.*training mode only"):
        method(model, [batch(5)])


@pytest.mark.filterwarnings("ignore:.*autograd kernel")
def test_an_op_with_no_derivative_is_refused():
    library = torch.library.Library("inference_only", "DEF")
    library.define("double(Tensor x) -> Tensor")
    library.impl("double", lambda x: x.detach() * 2, "CPU")
    model = Net(lambda m, x: torch.ops.inference_only.double(m.body(x)), body=mlp())
    with pytest.raises(ValueError, match="no derivative"):
        lk.ewc(model, [batch(5)])


def test_an_output_that_depends_on_no_weight_is_refused():
    with pytest.raises(ValueError, match="does not depend on any"):
        lk.mas(Net(lambda m, x: x, idle=mlp()), [batch(5)])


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


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_scripted_model():
    model, data = nn.Sequential(mlp(), nn.Dropout()), batch(5)
    scripted = torch.jit.script(model)
    params = list(scripted.parameters())
    assert_importance_close(lk.ewc(scripted, [data] * 3), lk.ewc(model, [data]))
    assert scripted.training and all(
        a is b for a, b in zip(params, scripted.parameters(), strict=True)
    )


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
